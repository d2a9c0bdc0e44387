"""Users and groups, read from the capsule's own files. The C library would load the capsule's NSS modules."""

import os
from typing import NamedTuple

from .link import Failure
from .linux.paths import read_regular

FILE_BYTES = 8 * 1024 * 1024
LARGEST_ID = 2**32 - 2

Rows = list[list[str]]


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


def parse_rows(content: bytes) -> Rows:
    return [line.split(":") for line in os.fsdecode(content).split("\n") if line]


def read_rows(path: str) -> Rows:
    try:
        return parse_rows(read_regular(path, FILE_BYTES))
    except FileNotFoundError, NotADirectoryError:
        return []


def number(text: str) -> int | None:
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= LARGEST_ID
    return int(text) if valid else None


def _find(rows: Rows, name: str) -> list[str] | None:
    wanted = number(name)
    return next((row for row in rows if (row[0] == name if wanted is None else number(row[2]) == wanted)), None)


def _usable(rows: Rows, columns: int, numeric: slice) -> Rows:
    whole = (row for row in rows if len(row) >= columns and "\0" not in "".join(row))
    return [row for row in whole if None not in map(number, row[numeric])]


def resolve(user: str, passwd: Rows, group: Rows) -> Account:
    """Look up `user` or `user:group`, each a name or a number. A number needs no entry."""
    name, _, group_name = user.partition(":")
    passwd, group = _usable(passwd, 6, slice(2, 4)), _usable(group, 4, slice(2, 3))
    if row := _find(passwd, name):
        name, uid, gid, home = row[0], int(row[2]), int(row[3]), row[5] or "/"
    elif name == "root" or number(name) == 0:
        name, uid, gid, home = "root", 0, 0, "/root"
    elif number(name) is not None:
        uid, gid, home = int(name), int(name), "/"
    else:
        raise Failure(f"no user {name!r} in the capsule; add it with addUser", "notFound")
    if not group_name:
        joined = {int(row[2]) for row in group if name in row[3].strip().split(",")}
        return Account(name, uid, gid, sorted({gid, *joined}), home)
    row = _find(group, group_name)
    chosen = number(row[2] if row else group_name)
    if chosen is None:
        raise Failure(f"no group {group_name!r} in the capsule")
    return Account(name, uid, chosen, [chosen], home)


def _version(path: str) -> tuple[int, ...]:
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_ctime_ns


class Accounts:
    """Remembers look-ups until an account file changes."""

    def __init__(self) -> None:
        self._versions: object = None
        self._known: dict[str, Account] = {}

    def find(self, user: str) -> Account:
        versions = _version("/etc/passwd"), _version("/etc/group")
        if versions != self._versions:
            self._versions, self._known = versions, {}
        if user not in self._known:
            self._known[user] = resolve(user, read_rows("/etc/passwd"), read_rows("/etc/group"))
        return self._known[user]
