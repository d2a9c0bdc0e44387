"""Starting a capsule that has ended again, on the files that it has."""

import sqlite3
import time
from collections.abc import Container, Iterable

from capsule_client.wire.capsules import Resume
from capsule_client.wire.errors import CapsuleEnded, Denied, InvalidParams, RpcError, StartFailed
from capsule_client.wire.settings import Limits, Network

from ..base.caller import Caller
from ..commands import policy
from ..link.failures import explain
from ..sandbox.factory import boot_id
from .bring_up import Volatile, open_queue
from .capsule import Capsule
from .files.mounting import require_rights
from .operations.secrets import value_to_mount
from .record import CapsuleRecord
from .service import new_status
from .start import Starter


def _new_limits(starter: Starter, record: CapsuleRecord, asked: Limits | None) -> Limits:
    if asked and asked.disk_bytes != record.limits.disk_bytes:
        raise InvalidParams("a capsule's limit on the disk cannot change; start another", field="limits.diskBytes")
    return starter.bring_up.factory.resolve_limits(asked or record.limits, record.owner)


def require_variables(names: Iterable[str], given: Container[str]) -> None:
    if lacking := ", ".join(name for name in names if name not in given):
        remedy = "give them to `resume`, or start with `storeVariables`"
        raise InvalidParams(f"the variables {lacking} were not stored; {remedy}", field="variables")


def check_resumable(starter: Starter, record: CapsuleRecord, caller: Caller, network: Network | None = None) -> None:
    if caller.uid != record.owner:
        raise Denied("only its owner can resume a capsule, since its secrets are read again")
    starter.registry.check_name(record.owner, record.name)
    starter.quotas.check(record.owner, "capsules")
    starter.disk.check_share(record.owner)
    starter.networks.check(network or record.network)


def _revise(starter: Starter, capsule: Capsule, caller: Caller, call: Resume) -> Volatile:
    """Check a request, and then change the record to that of a capsule that is about to start."""
    record = capsule.record
    check_resumable(starter, record, caller, call.network)
    capsule.refuse_if_half_restored()
    variables = call.variables if call.forget_variables else record.stored_variables | call.variables
    require_variables([] if call.forget_variables else record.variable_names, variables)
    limits = _new_limits(starter, record, call.limits)

    def is_kept(name: str) -> bool:
        return call.keep_mounts is None or name in call.keep_mounts

    for mounted in record.mounts:
        if is_kept(mounted.mount.mount_name):
            require_rights(caller, mounted)
    kept = [mount for mount in record.secrets if is_kept(mount.mount_name)]
    starter.networks.check_secrets(kept)
    secrets = [(mount, value_to_mount(starter.secrets, caller, record.owner, mount)) for mount in kept]
    record.limits = limits
    record.network = call.network or record.network
    record.policy = policy.stricter(starter.policy, call.policy or record.policy)
    record.unmounted += [each for each in record.mounts if each.is_host_overlay and not is_kept(each.mount.mount_name)]
    record.mounts = [each for each in record.mounts if is_kept(each.mount.mount_name)]
    record.secrets = []
    record.masking = capsule.is_stopping = False
    record.service = new_status(record.options.service, record.service) if record.options.service else None
    record.ending = record.ended = record.client = record.cpu_ms = None
    record.started = time.time_ns()
    record.boot_id = boot_id()
    record.frozen.stop()
    return Volatile(variables, secrets)


async def resume(starter: Starter, capsule: Capsule, caller: Caller, call: Resume, shells: bytes = b"") -> None:
    """Let a paused capsule go on, or give an ended one a sandbox again. If that fails, it ends in `Error`."""
    record = capsule.record
    await capsule.ready()
    await capsule.unpause()
    if not record.ending:
        return
    await capsule.settled()
    async with capsule.setting_up, capsule.copying:
        if not record.ending:
            return
        capsule.files.require_files()
        if not capsule.lifecycle.can("resume"):
            raise CapsuleEnded(f"capsule {record.id} is ending; try again")
        async with capsule.files.suspended():
            if capsule.sandbox:
                # Two overlays must never share an upper layer.
                await capsule.sandbox.dead.wait()
            volatile = _revise(starter, capsule, caller, call)._replace(shells=shells)
            capsule.lifecycle.advance("resume")
            await _bring_up(starter, capsule, volatile)


async def _bring_up(starter: Starter, capsule: Capsule, volatile: Volatile) -> None:
    record = capsule.record
    bring_up = starter.bring_up
    try:
        if record.host_layer:
            # The layer of an earlier boot may be torn, and the host's packages may have changed.
            current = await bring_up.host_layer.current()
            bring_up.layers.acquire([current])
            bring_up.layers.release([record.host_layer])
            record.host_layer = current
        await bring_up.open_sandbox(capsule, volatile)
        await bring_up.furnish(capsule, volatile)
        open_queue(capsule)
    except (RpcError, OSError, sqlite3.OperationalError) as error:
        cause = explain(error) if isinstance(error, OSError) else error
        capsule.end("Error", f"it could not be resumed: {cause}")
        raise StartFailed(f"cannot resume the capsule: {cause}") from None
