"""Looking up users and groups in a capsule's own files, which are untrusted. Runs in the init and in helpers.

The C library is not asked, since it would load the capsule's NSS modules.
"""

import os
from typing import NamedTuple

from ..link.failures import Failure
from ..linux.account_files import Rows, number, parse_rows
from ..linux.paths import read_regular

FILE_BYTES = 8 * 1024 * 1024


class Account(NamedTuple):
    """A user, with the groups and the home that its commands get."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


def read_rows(path: str) -> Rows:
    """Read an account file. One that is missing has no rows."""
    try:
        return parse_rows(read_regular(path, FILE_BYTES))
    except FileNotFoundError, NotADirectoryError:
        return []


def _find(rows: Rows, name: str) -> list[str] | None:
    """Return the first row with this name or, if the name is a number, with this id."""
    wanted = number(name)
    return next((row for row in rows if (row[0] == name if wanted is None else number(row[2]) == wanted)), None)


def _usable(rows: Rows, columns: int, numeric: slice) -> Rows:
    """Drop the rows that are too short, hold a NUL, or have something other than ids in the `numeric` columns."""
    whole = (row for row in rows if len(row) >= columns and "\0" not in "".join(row))
    return [row for row in whole if None not in map(number, row[numeric])]


def resolve(user: str, passwd: Rows, group: Rows) -> Account:
    """Look up `user` or `user:group`, each a name or a number. A number needs no entry."""
    name, _, group_name = user.partition(":")
    passwd = _usable(passwd, 6, slice(2, 4))
    group = _usable(group, 4, slice(2, 3))
    if row := _find(passwd, name):
        name = row[0]
        uid = int(row[2])
        gid = int(row[3])
        home = row[5] or "/"
    elif name == "root" or number(name) == 0:
        name = "root"
        uid = 0
        gid = 0
        home = "/root"
    elif number(name) is not None:
        uid = int(name)
        gid = int(name)
        home = "/"
    else:
        raise Failure(f"no user {name!r} in the capsule; add it with addUser", "notFound", field="user")
    if not group_name:
        joined = {int(row[2]) for row in group if name in row[3].strip().split(",")}
        return Account(name, uid, gid, sorted({gid, *joined}), home)
    row = _find(group, group_name)
    chosen = number(row[2] if row else group_name)
    if chosen is None:
        raise Failure(f"no group {group_name!r} in the capsule", field="user")
    return Account(name, uid, chosen, [chosen], home)


def _version(path: str) -> tuple[int, ...]:
    """Return a value that changes whenever a file does."""
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_ctime_ns


class Accounts:
    """Looks up users, and remembers the answers until an account file changes."""

    def __init__(self) -> None:
        self._versions: object = None
        self._known: dict[str, Account] = {}

    def find(self, user: str) -> Account:
        versions = _version("/etc/passwd"), _version("/etc/group")
        if versions != self._versions:
            self._versions = versions
            self._known = {}
        if user not in self._known:
            self._known[user] = resolve(user, read_rows("/etc/passwd"), read_rows("/etc/group"))
        return self._known[user]
