"""MountSecret and UnmountSecret."""

from capsule_client.wire import operations
from capsule_client.wire.errors import Conflict, NotFound
from capsule_client.wire.settings import SecretMount

from ...commands.process import Process
from ...sandbox.sandbox import Sandbox
from ..capsule import Capsule
from .base import Operation


async def start_masking(capsule: Capsule) -> None:
    capsule.record.masking = True
    capsule.save()
    for entry in list(capsule.entries.values()):
        if isinstance(entry, Process):
            await entry.start_masking()


async def mount_secret(capsule: Capsule, sandbox: Sandbox, mount: SecretMount, value: bytes) -> None:
    if any(other.mount_name == mount.mount_name for other in capsule.record.secrets):
        raise Conflict(f"a secret is already mounted as {mount.mount_name!r}")
    if mount.redact:
        await start_masking(capsule)
    fields = {"name": mount.mount_name, "user": mount.user, "variable": mount.variable, "redact": mount.redact}
    await sandbox.channel.call("secret", value, (), **fields)
    capsule.record.secrets.append(mount)


class MountSecret(Operation[operations.MountSecret]):
    takes = operations.MountSecret

    def check(self) -> None:
        self.capsule.services.secrets.path(self.record.caller, self.call.secret_name)

    async def act(self) -> None:
        self.commit()
        call = self.call
        capsule = self.capsule
        mount = SecretMount(call.mount_name, call.secret_name, call.user, call.variable, call.redact)
        if not (self.recovered and mount in capsule.record.secrets):
            value = capsule.services.secrets.path(self.record.caller, call.secret_name).read_bytes()
            await mount_secret(capsule, capsule.live_sandbox(), mount, value)
            capsule.save()


class UnmountSecret(Operation[operations.UnmountSecret]):
    takes = operations.UnmountSecret

    async def act(self) -> None:
        self.commit()
        record = self.capsule.record
        name = self.call.mount_name
        others = [mounted for mounted in record.secrets if mounted.mount_name != name]
        if others == record.secrets and not self.recovered:
            raise NotFound(f"no secret is mounted as {name!r}")
        await self.capsule.live_sandbox().channel.call("forget", name=name)
        record.secrets = others
        self.capsule.save()
