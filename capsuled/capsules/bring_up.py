"""From a new capsule's record to a sandbox that is ready for its queue, step by step."""

import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio

from capsule_client.wire.capsules import Start
from capsule_client.wire.errors import Denied, NotFound, StartFailed
from capsule_client.wire.settings import SecretMount

from ..commands.process import Process
from ..network.capsule_network import full_programs
from ..sandbox.factory import Shape
from ..sandbox.sandbox import Sandbox
from ..sandbox.spares import Kind, Spare
from .capsule import Capsule
from .files import mounting
from .operations.secrets import mount_secret, start_masking
from .operations.users import add_user
from .record import CapsuleRecord

NO_ROOT = "the policy has allowElevated false, and the default user is root; set defaultUser"


class Supplies(NamedTuple):
    """What a new capsule gets beside its request."""

    secrets: list[tuple[SecretMount, bytes]]
    # For a fork: the lines that its parent masks, and a step that copies its overlays' changes.
    masked: bytes = b""
    prepare: Callable[[], Awaitable[None]] | None = None


def kind_of(record: CapsuleRecord) -> Kind:
    shape = Shape(record.owner, record.rootfs, record.limits)
    return Kind(shape, record.default_user, None if record.mounts else record.directory)


def claim(sandbox: Sandbox, record: CapsuleRecord, call: Start) -> None:
    sandbox.channel.send("claim", {"directory": record.directory, "variables": record.base.variables | call.variables})


async def bring_up(capsule: Capsule, call: Start, supplies: Supplies, spare: Spare | None) -> None:
    record = capsule.record
    services = capsule.services
    if record.base.on_host and record.host_layer is None:
        record.host_layer = await services.images.host_layer.current()
        services.layers.acquire([record.host_layer])
    kind = kind_of(record)
    sandbox = spare.sandbox if spare else await services.factory.open(record.key, kind.shape)
    if not spare:
        capsule.attach(sandbox)
        claim(sandbox, record, call)
    if supplies.prepare:
        await supplies.prepare()
    # These users are needed before their turn in the queue.
    needed = {record.default_user, *(mount.user for mount in call.secret_mounts)}
    for name in dict.fromkeys(user.username for user in call.users if user.username in needed):
        await add_user(capsule, name, [], may_exist=True)
    record.account = spare.account if spare else await _prepare(sandbox, kind)
    if not record.policy.allow_elevated and record.account[0] == 0:
        raise Denied(NO_ROOT)
    if record.mounts:
        for mounted in record.mounts:
            await mounting.mount_into(services, record, sandbox, mounted)
        # The directory may lie within a mount.
        await sandbox.channel.call("directory")
    if supplies.masked:
        await start_masking(capsule)
        sandbox.channel.send("mask", {}, supplies.masked)
    for mount, value in supplies.secrets:
        await mount_secret(capsule, sandbox, mount, value)
    await _connect(capsule, sandbox)
    _open_queue(capsule, sandbox)


async def _prepare(sandbox: Sandbox, kind: Kind) -> tuple[int, int]:
    try:
        return await sandbox.prepare(kind.user, kind.directory)
    except NotFound as error:
        raise StartFailed(f"cannot start the capsule: {error}") from None


async def _connect(capsule: Capsule, sandbox: Sandbox) -> None:
    record = capsule.record
    services = capsule.services
    if record.network.mode == "allowlist":
        await capsule.wiring.set(record.network)
    elif record.network.mode == "full":
        async with services.launcher.helper() as helper:
            capsule.refuse_if_ending()
            await helper.call(
                "pasta.start",
                fds=[sandbox.pidfd],
                pid=sandbox.pid,
                ids=services.ids.rows(record.rootfs.anchor),
                cgroups=sandbox.cgroup.joining_files(to_outlive_us=True),
                rootless=services.ids.rootless,
                programs=full_programs(),
            )


def _open_queue(capsule: Capsule, sandbox: Sandbox) -> None:
    capsule.refuse_if_ending()
    capsule.record.status = "Running"
    capsule.record.started = time.time_ns()
    capsule.save()
    capsule.starting = False
    capsule.last_use = trio.current_time()
    capsule.scheduler.open()
    for entry in capsule.entries.values():
        if isinstance(entry, Process):
            entry.secure(sandbox)
    capsule.changed.fire()
