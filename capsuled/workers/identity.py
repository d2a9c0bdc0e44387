"""Acting as one of a capsule's users for a moment. Runs in the init and the file helper, as the capsule's root."""

import os

from ..link.conventions import MORE_IDS
from ..link.failures import Failure
from ..linux.idmap import IdMap
from .accounts import Account, Accounts

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW,
# SYS_CHROOT, AUDIT_WRITE and SETFCAP.
COMMAND_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31}


class Identities:
    """Finds a capsule's users, and switches this process to one of them and back."""

    def __init__(self, ids: IdMap) -> None:
        self.ids = ids
        self._accounts = Accounts()
        self._groups: list[int] | None = None

    def assume_root(self) -> None:
        """Become the capsule's root. Until then, the process has ids that its new user namespace does not map."""
        if not self.ids.single:
            os.setgroups([])
            os.setresgid(0, 0, 0)
            os.setresuid(0, 0, 0)

    def find(self, user: str) -> Account:
        """Look up a user, and refuse one whose ids the capsule does not have."""
        account = self._accounts.find(user)
        if self.ids.single:
            if account.uid not in self.ids:
                raise Failure(
                    f"cannot act as {user!r}: this daemon has one user id; {MORE_IDS}", "unsupported", field="user"
                )
            return account._replace(gid=account.uid)
        if account.uid not in self.ids or account.gid not in self.ids:
            raise Failure(f"cannot act as {user!r}: a capsule's ids end at 65535", field="user")
        return account

    def enter(self, account: Account) -> None:
        """Take a user's ids until `leave`. The saved id stays 0, which `leave` needs and `execve` overwrites."""
        if self.ids.single:
            return
        if account.groups != self._groups:
            os.setgroups([gid for gid in account.groups if gid in self.ids])
            self._groups = account.groups
        os.setresgid(account.gid, account.gid, 0)
        os.setresuid(account.uid, account.uid, 0)

    def leave(self) -> None:
        """Become the capsule's root again."""
        if not self.ids.single:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
