"""From a capsule's record to a sandbox that is ready for its queue, step by step."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from capsule_client.wire.errors import Denied, NotFound, StartFailed
from capsule_client.wire.settings import SecretMount

from ..images.host import HostLayer
from ..images.layers import Layers
from ..link import init_messages
from ..link.conventions import HOSTNAME
from ..link.mount_messages import MAKE_TMPFS, MakeTmpfs
from ..linux.descriptors import closing
from ..network.capsule_network import needs_outlet
from ..sandbox.factory import Factory
from ..sandbox.sandbox import Sandbox
from ..sandbox.spares import Spare, SpareKind
from .capsule import Capsule
from .files.mounting import Mounter
from .operations.secrets import mount_secret, start_masking
from .operations.users import add_user
from .record import CapsuleRecord

NO_ROOT = "the policy has allowElevated false, and the default user is root; set defaultUser"


class Volatile(NamedTuple):
    """What a capsule has that is never stored, since only its init may keep it."""

    variables: dict[str, str]
    secrets: list[tuple[SecretMount, bytes]]
    # The lines to mask, also those of secrets that are no longer mounted.
    masked: bytes = b""
    # The state of the named shells.
    shells: bytes = b""


async def read_volatile(capsule: Capsule) -> Volatile:
    """Ask a live capsule's init for its variables and secrets. The stored secrets may have changed since."""
    channel = capsule.live_sandbox().channel
    variables = (await channel.call(init_messages.GET_VARIABLES, {})).value
    values, masked, _ = await channel.call(init_messages.GET_SECRETS, {})
    mounts = [mount for mount in capsule.record.secrets if mount.mount_name in values]
    return Volatile(variables, [(mount, bytes.fromhex(values[mount.mount_name])) for mount in mounts], masked)


def spare_kind(record: CapsuleRecord) -> SpareKind:
    is_wired = record.network.mode != "full" and needs_outlet(record.network, ())
    return SpareKind(record.sandbox_spec, record.default_user, None if record.mounts else record.directory, is_wired)


def claim(capsule: Capsule, sandbox: Sandbox, volatile: Volatile) -> None:
    """Make a sandbox a capsule's own. From now on its init outlives the daemon."""
    record = capsule.record
    capsule.attach(sandbox)
    home = {"HOME": record.options.home} if record.options.home else {}
    usual = record.base.variables | home
    variables = usual | volatile.variables
    own = {name: value for name, value in volatile.variables.items() if usual.get(name) != value}
    record.variable_names, record.stored_variables = list(own), own if record.options.store_variables else {}
    record.cell = None
    sandbox.channel.send(init_messages.CLAIM, {"directory": record.directory, "variables": variables})


class BringUp(NamedTuple):
    factory: Factory
    host_layer: HostLayer
    layers: Layers
    mounter: Mounter

    async def open_sandbox(self, capsule: Capsule, volatile: Volatile) -> None:
        """Start a sandbox on a capsule's files, and claim it."""
        record = capsule.record
        if record.base.on_host and record.host_layer is None:
            record.host_layer = await self.host_layer.current()
            self.layers.acquire([record.host_layer])
        claim(capsule, await self.factory.open(record.key, record.sandbox_spec), volatile)

    async def furnish(
        self, capsule: Capsule, volatile: Volatile, spare: Spare | None = None, first_users: Sequence[str] = ()
    ) -> None:
        """Give a claimed sandbox its default user, mounts, secrets and network. A spare has its user already."""
        record, sandbox = capsule.record, capsule.live_sandbox()
        for name in first_users:
            await add_user(capsule, name, [], may_exist=True)
        record.account = spare.account if spare else await _prepare(sandbox, spare_kind(record))
        if not record.policy.allow_elevated and record.account[0] == 0:
            raise Denied(NO_ROOT, field="defaultUser")
        await self._surround(record, sandbox)
        if record.options.home:
            await sandbox.channel.call(init_messages.MAKE_HOME, {"path": record.options.home})
        for mounted in record.mounts:
            await capsule.files.migrate(mounted)
            await self.mounter.mount_into(record, sandbox, mounted)
        if record.mounts:
            # The directory may lie within a mount.
            await sandbox.channel.call(init_messages.MAKE_DIRECTORY, {})
        if volatile.masked:
            await start_masking(capsule)
            sandbox.channel.send(init_messages.MASK, {}, volatile.masked)
        for mount, value in volatile.secrets:
            await mount_secret(capsule, mount, value)
        if volatile.shells:
            await sandbox.channel.call(init_messages.SET_SHELLS, {}, volatile.shells)
        await capsule.live_network().apply(record.network, record.secrets)

    async def _surround(self, record: CapsuleRecord, sandbox: Sandbox) -> None:
        """Give a sandbox the host names, the limits on each process and the folders in memory that were asked for."""
        options, channel = record.options, sandbox.channel
        if options.hostname or options.extra_hosts:
            await channel.call(
                init_messages.SET_HOSTS, {"name": options.hostname or HOSTNAME, "others": options.extra_hosts}
            )
        if options.ulimits:
            limits = {each.name: (each.soft, each.hard) for each in options.ulimits}
            await channel.call(init_messages.SET_ULIMITS, {"limits": limits})
        for number, each in enumerate(sorted(options.tmpfs, key=lambda each: each.target.count("/"))):
            fields: MakeTmpfs = {
                "ids": self.factory.ids.rows(record.base.daemon_uid),
                "mode": each.mode,
                "size": each.size_bytes,
            }
            with closing((await self.factory.launcher.ask(MAKE_TMPFS, fields)).fds[0]) as tree:
                # No mount's name has a space.
                name = f"tmpfs {number}"
                await channel.call(
                    init_messages.ATTACH, {"name": name, "target": each.target, "key": name, "note": None}, fds=[tree]
                )


async def _prepare(sandbox: Sandbox, kind: SpareKind) -> tuple[int, int]:
    try:
        return await sandbox.prepare(kind.user, kind.directory)
    except NotFound as error:
        raise StartFailed(f"cannot start the capsule: {error}", field=error.field) from None


def open_queue(capsule: Capsule) -> None:
    """Mark a capsule whose sandbox is furnished as running, and let its entries start."""
    sandbox = capsule.live_sandbox()
    capsule.record.started = capsule.record.started or time.time_ns()
    capsule.lifecycle.advance("up")
    capsule.queue.open(sandbox)
