"""Starting a capsule: from the request to its record, and from that to a running sandbox."""

import ipaddress
import posixpath
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from capsule_client.wire.capsules import Start
from capsule_client.wire.errors import CapsuleEnded, Denied, FileError, InvalidParams, RpcError, StartFailed
from capsule_client.wire.operations import AddUser, Exec, InstallPackage, Queued, Terminate
from capsule_client.wire.settings import Limits, Network, Policy

from ..base.caller import Caller
from ..base.quotas import Quotas
from ..base.repeats import fingerprint_of, new_id, require_repeat
from ..commands import policy, requests
from ..images.catalog import Image, Images
from ..link.failures import explain
from ..network.networks import Networks
from ..sandbox.channel import LinkClosed
from ..sandbox.factory import boot_id
from ..sandbox.spares import Spare, Spares
from ..store.disk_space import Disk
from ..store.layout import new_key
from ..store.secrets import Secrets
from .admission import Admission
from .bring_up import NO_ROOT, BringUp, Volatile, claim, open_queue, spare_kind
from .capsule import Capsule
from .ending import Closer
from .lifetime import client_process
from .operations.secrets import value_to_mount
from .record import CapsuleRecord, Mounted, options_to_keep
from .registry import Registry
from .service import check_service, new_status

Step = Callable[[], Awaitable[None]]


def _first_calls(id: str, call: Start) -> list[Queued]:
    """List the entries that a start request puts in the queue."""
    calls: list[Queued] = [AddUser(id, user.username, user.sudo_as_users) for user in call.users]
    calls += [InstallPackage(id, name) for name in call.packages]
    for item in call.commands:
        calls.append(Exec(id, item.command, item.arguments, item.run_as_user, maximum_duration=item.maximum_duration))
    return [*calls, Terminate(id, drain=True)] if call.auto_terminate else calls


def _first_users(record: CapsuleRecord, call: Start) -> list[str]:
    """List the request's users who are needed before their turn in the queue: to be the default, or to own a secret."""
    needed = {record.default_user, *(mount.user for mount in call.secret_mounts)}
    return list(dict.fromkeys(user.username for user in call.users if user.username in needed))


def _check_surroundings(call: Start) -> None:
    for name, address in call.extra_hosts.items():
        try:
            ipaddress.ip_address(address.partition("%")[0] if address.isprintable() else "")
        except ValueError:
            raise InvalidParams(f"{address!r}, for {name}, is not an IP address", field="extraHosts") from None
    if any(not each.target.startswith("/") for each in call.tmpfs):
        raise InvalidParams("the `target` of a tmpfs must be absolute", field="tmpfs")


class Starter(NamedTuple):
    registry: Registry
    bring_up: BringUp
    admission: Admission
    closer: Closer
    images: Images
    spares: Spares
    secrets: Secrets
    networks: Networks
    quotas: Quotas
    disk: Disk
    # The config's, which no capsule's can be looser than.
    policy: Policy

    async def start(self, caller: Caller, call: Start) -> Capsule:
        """Start a capsule and wait until it is running, or return the one that this request started before."""
        id = new_id(call.id)
        call = msgspec.structs.replace(call, id=id)
        fingerprint = fingerprint_of(call)
        if original := await self.find_original(caller, id, fingerprint):
            return original
        self.registry.check_name(caller.uid, call.name)
        record = self.new_record(caller, call, self.images.find(caller, call.image), fingerprint)
        self.networks.check_secrets(call.secret_mounts)
        secrets = [(mount, value_to_mount(self.secrets, caller, caller.uid, mount)) for mount in call.secret_mounts]
        return await self.launch(caller, record, call, Volatile(call.variables, secrets))

    async def find_original(self, caller: Caller, id: str, fingerprint: str) -> Capsule | None:
        """Return the capsule that an earlier request under this id started, if there was one."""
        if capsule := self.registry.with_id(caller.uid, id):
            require_repeat(id, capsule.record.fingerprint, fingerprint)
            await capsule.ready()
            if capsule.record.started is None:
                raise StartFailed(capsule.why_ended)
        return capsule

    def new_record(self, caller: Caller, call: Start, image: Image, fingerprint: str) -> CapsuleRecord:
        """Check a request, and fill in its defaults."""
        record = CapsuleRecord(
            id=call.id or "",
            owner=caller.uid,
            key=new_key(),
            fingerprint=fingerprint,
            created=time.time_ns(),
            options=options_to_keep(call),
            base=image,
            default_user=image.user if call.default_user is None else str(call.default_user),
            directory=posixpath.normpath(posixpath.join(image.directory, call.directory or "")),
            limits=self.bring_up.factory.resolve_limits(call.limits or Limits(), caller.uid),
            policy=policy.stricter(self.policy, call.policy or Policy()),
            network=call.network or Network("none"),
            name=call.name,
            client=client_process(caller) if call.ends_with_client else None,
            boot_id=boot_id(),
            users=list(image.users),
            packages=list(image.packages),
        )
        self.networks.check(record.network)
        if call.service:
            check_service(call.service)
            record.service = new_status(call.service)
        _check_surroundings(call)
        if call.home and not call.home.startswith("/"):
            raise InvalidParams(f"`home` must be absolute, and {call.home!r} is not", field="home")
        if not record.policy.allow_elevated and policy.is_root(record.default_user):
            raise Denied(NO_ROOT, field="defaultUser")
        record.mounts = self._new_mounts(caller, call, record)
        return record

    def _new_mounts(self, caller: Caller, call: Start, record: CapsuleRecord) -> list[Mounted]:
        asked = call.virtual_file_system_mounts
        mounts = [self.bring_up.mounter.new_mount(record, caller, mount, new_key()) for mount in asked]
        if len({mount.mount_name for mount in asked}) < len(asked):
            raise InvalidParams("two of `virtualFileSystemMounts` have the same mountName")
        # A mount within another comes after it.
        return sorted(mounts, key=lambda mounted: mounted.target.count("/"))

    def _take_spare(self, record: CapsuleRecord) -> Spare | None:
        if record.is_build_step:
            return None
        if record.base.on_host:
            record.host_layer = self.bring_up.host_layer.if_current()
            if record.host_layer is None:
                return None
        return self.spares.take(spare_kind(record))

    async def launch(
        self,
        caller: Caller,
        record: CapsuleRecord,
        call: Start,
        volatile: Volatile,
        before_mounting: Step | None = None,
    ) -> Capsule:
        """Make a capsule of a new record, and bring it up. One that fails to start is deleted."""
        self.quotas.check(caller.uid, "capsules")
        self.disk.check_share(caller.uid)
        if spare := self._take_spare(record):
            record.key = spare.key
        capsule = self.registry.create(record)
        self.bring_up.layers.acquire([*record.layers, *record.stored_copies])
        try:
            await self._bring_up(caller, capsule, call, volatile, spare, before_mounting)
        except Exception as error:
            capsule.end("Error", f"it could not start: {error}")
            await self.closer.delete(capsule)
            if isinstance(error, OSError | FileError | LinkClosed | CapsuleEnded):
                cause = error if isinstance(error, RpcError) else explain(error)
                raise StartFailed(f"cannot start the capsule: {cause}") from None
            raise
        return capsule

    async def _bring_up(
        self, caller: Caller, capsule: Capsule, call: Start, volatile: Volatile, spare: Spare | None, step: Step | None
    ) -> None:
        # Nothing may be waited for until the first entries are queued, or a later request's would overtake them.
        capsule.setting_up.acquire_nowait()
        try:
            if spare:
                claim(capsule, spare.sandbox, volatile)
            capsule.save()
            for first in _first_calls(capsule.record.id, call):
                entry = requests.from_queued(first, caller)
                entry.essential = isinstance(first, AddUser | InstallPackage)
                capsule.queue.admit(self.admission.build(capsule, entry))
            if not spare:
                await self.bring_up.open_sandbox(capsule, volatile)
            if step:
                await step()
            await self.bring_up.furnish(capsule, volatile, spare, _first_users(capsule.record, call))
            open_queue(capsule)
        finally:
            capsule.setting_up.release()
