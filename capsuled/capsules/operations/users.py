"""Adding and removing a capsule's users."""

from capsule_client.wire import operations
from capsule_client.wire.errors import Conflict, Denied, InvalidParams, RpcError

from ...commands.output.storage import STDERR
from ...link import file_messages, init_messages
from ..capsule import Capsule
from .base import Operation

NO_SUDO = b"the image has no sudo; the rule takes effect once that package is installed\n"


async def add_user(capsule: Capsule, name: str, sudo_as: list[str], *, may_exist: bool) -> bool:
    """Add a user, or set whom it may act as, and say whether the capsule has sudo."""
    fields: file_messages.NewUser = {
        "name": name,
        "sudo_as": sudo_as,
        "may_exist": may_exist,
        "deny_root": not capsule.record.policy.allow_elevated,
        "reserved": capsule.record.account[0],
    }
    is_new, has_sudo = (await capsule.files.call(file_messages.ADD_USER, fields)).value
    if (is_new or may_exist) and name not in capsule.record.users:
        capsule.record.users.append(name)
        capsule.save()
    return has_sudo


class AddUserOperation(Operation[operations.AddUser]):
    def check(self) -> None:
        targets = self.call.sudo_as_users
        if "root" in targets and not self.capsule.record.policy.allow_elevated:
            raise Denied("the policy has allowElevated false, and sudoAsUsers names root")
        if "ALL" in (self.call.username, *targets):
            raise InvalidParams("ALL is a keyword of sudo, so neither `username` nor `sudoAsUsers` may be that")
        self.parts.ids.require_users()
        if targets:
            self.parts.ids.require_sudo(on_host=self.capsule.record.base.on_host)

    async def act(self) -> None:
        self.commit()
        name = self.call.username
        # Some of a start request's users are added before the queue opens.
        may_exist = self.recovered or (self.record.essential and name in self.capsule.record.users)
        has_sudo = await add_user(self.capsule, name, self.call.sudo_as_users, may_exist=may_exist)
        if self.call.sudo_as_users and not has_sudo:
            self.output.write(STDERR, NO_SUDO)


class RemoveUserOperation(Operation[operations.RemoveUser]):
    def check(self) -> None:
        self.parts.ids.require_users()

    async def act(self) -> None:
        capsule = self.capsule
        name = self.call.username
        try:
            uid = (await capsule.files.call(file_messages.FIND_UID, {"name": name})).value
        except RpcError:
            if not self.recovered:
                raise
        else:
            if uid in (0, capsule.record.account[0]):
                raise Conflict("root and the default user cannot be removed")
            self.commit()
            await capsule.live_sandbox().channel.call(init_messages.EVICT, {"user": name})
            await capsule.files.call(file_messages.REMOVE_USER, {"name": name})
        capsule.record.users = [user for user in capsule.record.users if user != name]
        capsule.save()
