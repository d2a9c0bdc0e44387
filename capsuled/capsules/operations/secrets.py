"""Showing a secret in a capsule, and taking it away."""

import msgspec

from capsule_client.wire import operations
from capsule_client.wire.errors import Conflict, NotFound
from capsule_client.wire.settings import SecretMount

from ...commands.process import Process
from ...link import init_messages
from ..capsule import Capsule
from .base import Operation


async def start_masking(capsule: Capsule) -> None:
    """Pass all output through the init from now on, also that of the commands that are running."""
    capsule.record.masking = capsule.live_sandbox().masking = True
    capsule.save()
    for entry in list(capsule.queue.entries.values()):
        if isinstance(entry, Process):
            await entry.start_masking()


async def mount_secret(capsule: Capsule, mount: SecretMount, value: bytes) -> None:
    if any(other.mount_name == mount.mount_name for other in capsule.record.secrets):
        raise Conflict(f"a secret is already mounted as {mount.mount_name!r}")
    if mount.redact:
        await start_masking(capsule)
    fields: init_messages.AddSecret = {
        "name": mount.mount_name,
        "user": mount.user,
        "variable": mount.variable,
        "redact": mount.redact,
    }
    await capsule.live_sandbox().channel.call(init_messages.ADD_SECRET, fields, value)
    capsule.record.secrets.append(mount)


class MountSecretOperation(Operation[operations.MountSecret]):
    def check(self) -> None:
        self.parts.secrets.path(self.record.caller, self.call.secret_name)

    async def act(self) -> None:
        self.commit()
        mount = msgspec.convert(self.call, SecretMount, from_attributes=True)
        if not (self.recovered and mount in self.capsule.record.secrets):
            value = self.parts.secrets.path(self.record.caller, mount.secret_name).read_bytes()
            await mount_secret(self.capsule, mount, value)
            self.capsule.save()


class UnmountSecretOperation(Operation[operations.UnmountSecret]):
    async def act(self) -> None:
        self.commit()
        record = self.capsule.record
        name = self.call.mount_name
        others = [mounted for mounted in record.secrets if mounted.mount_name != name]
        if others == record.secrets and not self.recovered:
            raise NotFound(f"no secret is mounted as {name!r}")
        await self.capsule.live_sandbox().channel.call(init_messages.REMOVE_SECRET, {"name": name})
        record.secrets = others
        self.capsule.save()
