"""Starting a capsule. It is `New`, with its queue held, until its sandbox is up."""

import posixpath
import time

import msgspec
import structlog

from capsule_client.wire.capsules import Start
from capsule_client.wire.errors import CapsuleEnded, Conflict, Denied, FileError, InvalidParams, RpcError, StartFailed
from capsule_client.wire.operations import AddUser, Exec, InstallPackage, Queued, Terminate
from capsule_client.wire.settings import Limits, Network, Policy
from capsule_client.wire.times import parse_timespan

from ..base.caller import Caller
from ..commands import policy, requests
from ..commands.record import fingerprint
from ..images.catalog import Image
from ..link.failures import explain
from ..sandbox.channel import LinkClosed
from ..store.layout import new_key
from . import admission, lifetime
from .bring_up import NO_ROOT, Supplies, bring_up, claim, kind_of
from .capsule import Capsule
from .files import mounting
from .record import CapsuleRecord, Mounted
from .registry import Registry

log = structlog.get_logger()


def new_record(registry: Registry, caller: Caller, call: Start, image: Image, essence: str) -> CapsuleRecord:
    services = registry.services
    record = CapsuleRecord(
        id=call.id or "",
        owner=caller.uid,
        key=new_key(),
        fingerprint=essence,
        created=time.time_ns(),
        image=call.image,
        base=image,
        default_user=image.user if call.default_user is None else str(call.default_user),
        directory=posixpath.normpath(posixpath.join(image.directory, call.directory or "")),
        limits=services.factory.resolve_limits(call.limits or Limits(), caller.uid),
        policy=policy.stricter(services.config.policy, call.policy or Policy()),
        network=call.network or Network("none"),
        name=call.name,
        labels=call.labels,
        ephemeral=call.ephemeral,
        maximum_duration=parse_timespan(call.maximum_duration) if call.maximum_duration else None,
        idle_timeout=parse_timespan(call.idle_timeout) if call.idle_timeout else None,
        client=lifetime.client_of(caller) if call.ends_with_client else None,
        boot_id=services.boot_id,
        users=list(image.users),
        packages=list(image.packages),
    )
    services.check_network(record.network)
    if not record.policy.allow_elevated and policy.is_root(record.default_user):
        raise Denied(NO_ROOT)
    record.mounts = _mounts(registry, caller, call, record)
    return record


def _mounts(registry: Registry, caller: Caller, call: Start, record: CapsuleRecord) -> list[Mounted]:
    mounts = [mounting.complete(registry.services, record, caller, mount) for mount in call.virtual_file_system_mounts]
    if len({mount.mount_name for mount in mounts}) < len(mounts):
        raise InvalidParams("two of `virtualFileSystemMounts` have the same mountName")
    # A mount within another comes after it.
    mounts.sort(key=lambda mount: (mount.target or "").count("/"))
    return [mounting.new_mount(mount, caller, new_key()) for mount in mounts]


def _first_calls(id: str, call: Start) -> list[Queued]:
    calls: list[Queued] = [AddUser(id, user.username, user.sudo_as_users) for user in call.users]
    calls += [InstallPackage(id, name) for name in call.packages]
    for item in call.commands:
        calls.append(Exec(id, item.command, item.arguments, item.run_as_user, maximum_duration=item.maximum_duration))
    return [*calls, Terminate(id, drain=True)] if call.auto_terminate else calls


async def repeated(registry: Registry, caller: Caller, id: str, essence: str) -> Capsule | None:
    for row in registry.services.capsule_table.with_id(caller.uid, id):
        capsule = registry.load(row)
        if capsule.record.fingerprint != essence:
            raise Conflict(f"id {id} was used for a request with other parameters; use a new id")
        await capsule.ready()
        if capsule.record.started is None:
            raise StartFailed(capsule.why_ended)
        return capsule
    return None


async def start(registry: Registry, caller: Caller, call: Start) -> Capsule:
    id = requests.new_id(call.id)
    call = msgspec.structs.replace(call, id=id)
    essence = fingerprint(call)
    if original := await repeated(registry, caller, id, essence):
        return original
    registry.check_name(caller.uid, call.name)
    record = new_record(registry, caller, call, registry.services.images.find(caller, call.image), essence)
    values = [registry.services.secrets.path(caller, mount.secret_name).read_bytes() for mount in call.secret_mounts]
    return await launch(registry, caller, record, call, Supplies(list(zip(call.secret_mounts, values, strict=True))))


async def launch(registry: Registry, caller: Caller, record: CapsuleRecord, call: Start, supplies: Supplies) -> Capsule:
    """A capsule that fails to start is deleted."""
    services = registry.services
    services.quotas.check(caller.uid, "capsules")
    services.disk.check_share(caller.uid)
    record.host_layer = services.images.host_layer.if_current() if record.base.on_host else None
    is_known = record.host_layer or not record.base.on_host
    spare = services.spares.take(kind_of(record)) if is_known else None
    if spare:
        record.key = spare.key
        claim(spare.sandbox, record, call)
    capsule = registry.add(record, services.capsule_table.new_number())
    services.layers.acquire(record.layers)
    capsule.starting = True
    if spare:
        capsule.attach(spare.sandbox)
    try:
        calls = _first_calls(record.id, call)
        # Other requests must be able to find it, unless it will be up before any of them is read.
        if not spare or calls or record.mounts or any(supplies) or record.network.mode != "none":
            capsule.save()
        for first in calls:
            entry = requests.from_queued(first, caller)
            entry.essential = isinstance(first, AddUser | InstallPackage)
            capsule.admit(admission.build(capsule, entry))
        await bring_up(capsule, call, supplies, spare)
    except Exception as error:
        capsule.starting = False
        capsule.end("Error", f"it could not start: {error}")
        capsule.changed.fire()
        await registry.delete(capsule)
        if isinstance(error, OSError | FileError | LinkClosed | CapsuleEnded):
            raise StartFailed(
                f"cannot start the capsule: {error if isinstance(error, RpcError) else explain(error)}"
            ) from None
        raise
    lifetime.watch(capsule)
    fields = {"capsule": record.id, "name": record.name, "owner": record.owner, "image": record.image}
    services.tasks.in_a_moment(lambda: log.info("capsule started", **fields))
    return capsule
