"""Showing a secret in a capsule, and taking it away."""

import msgspec

from capsule_client.wire import operations
from capsule_client.wire.errors import Conflict, NotFound, RpcError
from capsule_client.wire.settings import SecretMount

from ...base.caller import Caller
from ...commands.process import Process
from ...link import init_messages
from ...network.gateways import placeholder_of
from ...store.secrets import Secrets
from ..capsule import Capsule
from .base import Operation


def value_to_mount(secrets: Secrets, caller: Caller, owner: int, mount: SecretMount) -> bytes:
    """Return what a capsule gets of a stored secret: its value or, if that is only for some hosts, a placeholder."""
    if not mount.hosts:
        return secrets.path(caller, mount.secret_name).read_bytes()
    # The gateway fills in the secrets of the capsule's owner.
    secrets.path(caller, mount.secret_name, owner)
    return placeholder_of(mount.secret_name).encode()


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
    is_masked = mount.redact and not mount.hosts
    if is_masked:
        await start_masking(capsule)
    fields: init_messages.AddSecret = {
        "name": mount.mount_name,
        "user": mount.user,
        "variable": mount.variable,
        "redact": is_masked,
    }
    await capsule.live_sandbox().channel.call(init_messages.ADD_SECRET, fields, value)
    capsule.record.secrets.append(mount)


async def _remove_secret(capsule: Capsule, name: str) -> None:
    await capsule.live_sandbox().channel.call(init_messages.REMOVE_SECRET, {"name": name})
    capsule.record.secrets = [mounted for mounted in capsule.record.secrets if mounted.mount_name != name]
    capsule.save()


class MountSecretOperation(Operation[operations.MountSecret]):
    @property
    def _mount(self) -> SecretMount:
        return msgspec.convert(self.call, SecretMount, from_attributes=True)

    def _value(self) -> bytes:
        return value_to_mount(self.parts.secrets, self.record.caller, self.capsule.record.owner, self._mount)

    def check(self) -> None:
        self.parts.networks.check_secrets([self._mount])
        self._value()

    async def act(self) -> None:
        self.commit()
        capsule = self.capsule
        mount = self._mount
        if not (self.recovered and mount in capsule.record.secrets):
            await mount_secret(capsule, mount, self._value())
            try:
                await capsule.live_network().apply(secrets=capsule.record.secrets)
            except RpcError:
                await _remove_secret(capsule, mount.mount_name)
                raise
            capsule.save()


class UnmountSecretOperation(Operation[operations.UnmountSecret]):
    async def act(self) -> None:
        self.commit()
        record = self.capsule.record
        name = self.call.mount_name
        others = [mounted for mounted in record.secrets if mounted.mount_name != name]
        if others == record.secrets and not self.recovered:
            raise NotFound(f"no secret is mounted as {name!r}")
        await self.capsule.live_network().apply(secrets=others)
        await _remove_secret(self.capsule, name)
