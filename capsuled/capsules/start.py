"""Starting a capsule. It is `New`, with its queue held, until its sandbox is up."""

import os
import posixpath
import time

import msgspec
import structlog

from capsule_client.wire.capsules import Start
from capsule_client.wire.errors import Conflict, Denied, InvalidParams, RpcError, StartFailed
from capsule_client.wire.operations import AddUser, Exec, InstallPackage, Queued, Terminate
from capsule_client.wire.settings import Limits, Mount, Network, Policy
from capsule_client.wire.times import parse_timespan

from ..caller import Caller
from ..commands import policy, requests
from ..commands.record import encode, fingerprint
from ..images.catalog import Image
from ..inside.link import explain
from ..store.layout import new_key
from . import admission, mounting
from .bring_up import NO_ROOT, bring_up
from .capsule import Capsule
from .record import CapsuleRecord
from .registry import Registry

log = structlog.get_logger()


def _depth(mount: Mount) -> int:
    return (mount.target or "").count("/")


def _new_record(registry: Registry, caller: Caller, call: Start, image: Image) -> CapsuleRecord:
    services = registry.services
    record = CapsuleRecord(
        id=call.id or "",
        owner=caller.uid,
        key=new_key(),
        fingerprint=fingerprint(call),
        created=time.time_ns(),
        image=call.image,
        on_host=image.on_host,
        default_user=image.user if call.default_user is None else str(call.default_user),
        directory=posixpath.normpath(posixpath.join(image.directory, call.directory or "")),
        limits=services.factory.resolve_limits(call.limits or Limits()),
        policy=policy.stricter(services.config.policy, call.policy or Policy()),
        network=call.network or Network("none"),
        name=call.name,
        labels=call.labels,
        ephemeral=call.ephemeral,
        maximum_duration=parse_timespan(call.maximum_duration) if call.maximum_duration else None,
        idle_timeout=parse_timespan(call.idle_timeout) if call.idle_timeout else None,
        boot_id=services.boot_id,
    )
    services.check_network(caller, record.network)
    names = [mount.mount_name for mount in call.virtual_file_system_mounts]
    if len(set(names)) < len(names):
        raise InvalidParams("two of `virtualFileSystemMounts` have the same mountName")
    mounts = [mounting.complete(services, record, caller, mount) for mount in call.virtual_file_system_mounts]
    # A mount within another comes after it.
    record.mounts = [mounting.new_mount(mount, caller, new_key()) for mount in sorted(mounts, key=_depth)]
    if not record.policy.allow_elevated and policy.is_root(record.default_user):
        raise Denied(NO_ROOT)
    return record


def _first_calls(id: str, call: Start) -> list[Queued]:
    calls: list[Queued] = [AddUser(id, user.username, user.sudo_as_users) for user in call.users]
    calls += [InstallPackage(id, name) for name in call.packages]
    calls += [
        Exec(id, item.command, item.arguments, item.run_as_user, maximum_duration=item.maximum_duration)
        for item in call.commands
    ]
    return [*calls, Terminate(id, drain=True)] if call.auto_terminate else calls


async def _repeated(registry: Registry, caller: Caller, call: Start) -> Capsule | None:
    for row in registry.services.capsule_table.with_id(caller.uid, call.id or ""):
        capsule = registry.load(row)
        if capsule.record.owner != caller.uid:
            continue
        if capsule.record.fingerprint != fingerprint(call):
            raise Conflict(f"id {call.id} was used for a request with other parameters; use a new id")
        await capsule.ready()
        if capsule.record.started is None:
            raise StartFailed(capsule.why_ended)
        return capsule
    return None


async def start(registry: Registry, caller: Caller, call: Start) -> Capsule:
    call = msgspec.structs.replace(call, id=requests.new_id(call.id))
    if original := await _repeated(registry, caller, call):
        return original
    registry.check_name(caller.uid, call.name)
    services = registry.services
    image = services.images.find(caller, call.image)
    record = _new_record(registry, caller, call, image)
    capsule = registry.add(record, services.capsule_table.add(record.owner, record.id, record.name, encode(record)))
    capsule.starting = True
    try:
        os.mkdir(capsule.output_folder)
        for first in _first_calls(record.id, call):
            entry = requests.from_queued(first, caller)
            entry.essential = isinstance(first, AddUser | InstallPackage)
            capsule.admit(admission.build(capsule, entry))
        await bring_up(capsule, caller, call, image)
    except Exception as error:
        capsule.starting = False
        capsule.end("Error", f"it could not start: {error}")
        capsule.changed.fire()
        await registry.delete(capsule)
        raise _as_start_error(error) from None
    log.info("capsule started", capsule=record.id, name=record.name, owner=record.owner, image=record.image)
    return capsule


def _as_start_error(error: Exception) -> Exception:
    if isinstance(error, OSError):
        return StartFailed(f"cannot start the capsule: {explain(error)}")
    if isinstance(error, RpcError) and error.kind in (None, "fileError", "capsuleEnded") and error.code != -32602:
        return StartFailed(f"cannot start the capsule: {error}", error.errno)
    return error
