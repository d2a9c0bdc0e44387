"""AddUser and RemoveUser."""

from capsule_client.wire import operations
from capsule_client.wire.errors import Conflict, Denied, InvalidParams, RpcError, Unsupported

from ...commands.output.storage import STDERR
from ...link.conventions import MORE_IDS
from ..capsule import Capsule
from .base import Operation

NO_SUDO = b"the image has no sudo; the rule takes effect once that package is installed\n"


def _require_ids(capsule: Capsule) -> None:
    if capsule.services.ids.mode == "single":
        raise Unsupported(f"this daemon has one user id; {MORE_IDS}")


async def add_user(capsule: Capsule, name: str, sudo_as: list[str], *, may_exist: bool) -> bool:
    """Says whether the capsule has sudo."""
    answer = await capsule.files.call(
        "users.add",
        name=name,
        sudo_as=sudo_as,
        may_exist=may_exist,
        deny_root=not capsule.policy.allow_elevated,
        reserved=capsule.record.account[0],
    )
    is_new, has_sudo = answer.decode(tuple[bool, bool])
    if (is_new or may_exist) and name not in capsule.record.users:
        capsule.record.users.append(name)
        capsule.save()
    return has_sudo


class AddUser(Operation[operations.AddUser]):
    takes = operations.AddUser

    def check(self) -> None:
        targets = self.call.sudo_as_users
        if "root" in targets and not self.capsule.policy.allow_elevated:
            raise Denied("the policy has allowElevated false, and sudoAsUsers names root")
        if "ALL" in (self.call.username, *targets):
            raise InvalidParams("ALL is a keyword of sudo, so neither `username` nor `sudoAsUsers` may be that")
        _require_ids(self.capsule)
        if targets and self.capsule.is_on_a_read_only_host():
            raise Unsupported("without root, the host's sudo cannot work in a capsule; use an imported image")

    async def act(self) -> None:
        self.commit()
        name = self.call.username
        # Some of a start request's users are added before the queue opens.
        may_exist = self.recovered or (self.record.essential and name in self.capsule.record.users)
        has_sudo = await add_user(self.capsule, name, self.call.sudo_as_users, may_exist=may_exist)
        if self.call.sudo_as_users and not has_sudo:
            self.output.write(STDERR, NO_SUDO)


class RemoveUser(Operation[operations.RemoveUser]):
    takes = operations.RemoveUser

    def check(self) -> None:
        _require_ids(self.capsule)

    async def act(self) -> None:
        capsule = self.capsule
        name = self.call.username
        try:
            uid = (await capsule.files.call("users.find", name=name)).decode(int)
        except RpcError:
            if not self.recovered:
                raise
        else:
            if uid in (0, capsule.record.account[0]):
                raise Conflict("root and the default user cannot be removed")
            self.commit()
            await capsule.live_sandbox().channel.call("evict", user=name)
            await capsule.files.call("users.remove", name=name)
        capsule.record.users = [user for user in capsule.record.users if user != name]
        capsule.save()
