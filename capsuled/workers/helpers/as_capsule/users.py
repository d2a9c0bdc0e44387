"""Adding and removing users, as the root of a capsule that the helper has entered.

`/etc/passwd` is written last when adding and when removing, so that a repeat finishes the job.
"""

import contextlib
import os
import shutil
import stat

from ....link.failures import Failure
from ....link.file_messages import NamedUser, NewUser
from ....linux.account_files import Rows, number
from ...accounts import read_rows
from ...identity import Identities
from ...serving import Request

FIRST_ID = 1000
LAST_ID = 59999
TABLES = {"group": 0o644, "gshadow": 0o600, "shadow": 0o600, "passwd": 0o644}
SUDO = ("/usr/bin/sudo", "/bin/sudo", "/usr/local/bin/sudo")
ROOT_ROWS = {"passwd": ["root", "x", "0", "0", "root", "/root", "/bin/sh"], "group": ["root", "x", "0", ""]}


def _replace(path: str, text: str, mode: int) -> None:
    """Replace a file in one step, keeping its owner and mode. `mode` is for a new one."""
    path = os.path.realpath(path)
    beside = f"{path}.capsuled"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(beside)
    with open(os.open(beside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        with contextlib.suppress(FileNotFoundError):
            old = os.stat(path)
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        file.write(os.fsencode(text))
    os.rename(beside, path)


def _read_tables() -> dict[str, Rows]:
    return {name: read_rows(f"/etc/{name}") for name in TABLES}


def _write_tables(tables: dict[str, Rows]) -> None:
    for name, mode in TABLES.items():
        if name != "gshadow" or os.path.exists("/etc/gshadow"):
            _replace(f"/etc/{name}", "".join(":".join(row) + "\n" for row in tables[name]), mode)


def _ids(rows: Rows) -> dict[str, int | None]:
    """Map each name in an account file to its id."""
    return {row[0]: number(row[2]) for row in rows if len(row) > 2}


def _choose_uid(name: str, tables: dict[str, Rows], reserved: int) -> int:
    """Pick a new user's id. A home that was left behind gives its id to a user of that name, and to no other."""
    homes = {home: os.lstat(f"/home/{home}").st_uid for home in os.listdir("/home")}
    taken = {*_ids(tables["passwd"]).values(), *(id for group, id in _ids(tables["group"]).items() if group != name)}
    if homes.get(name, 0) >= FIRST_ID and homes[name] not in taken:
        return homes[name]
    taken |= {reserved, *homes.values()}
    for uid in range(FIRST_ID, LAST_ID):
        if uid not in taken:
            return uid
    raise Failure("no user id is free")


def _make_home(home: str, uid: int, gid: int) -> None:
    """Create a home from `/etc/skel` if there is none, and give it to the user."""
    if not os.path.lexists(home):
        os.mkdir(home, 0o700)
        with contextlib.suppress(OSError):
            shutil.copytree("/etc/skel", home, symlinks=True, dirs_exist_ok=True)
        os.chmod(home, 0o750)
        for folder, folders, files in os.walk(home):
            for name in folders + files:
                os.lchown(f"{folder}/{name}", uid, gid)
    os.lchown(home, uid, gid)


def _create(name: str, tables: dict[str, Rows], reserved: int) -> None:
    """Add a user with a group and a home of its own, and write the account files."""
    os.makedirs("/home", exist_ok=True)
    uid = _choose_uid(name, tables, reserved)
    gid = _ids(tables["group"]).get(name)
    for table, row in ROOT_ROWS.items():
        tables[table] = tables[table] or [row]
    if gid is None:
        gid = uid
        tables["group"].append([name, "x", str(gid), ""])
        tables["gshadow"].append([name, "!", "", ""])
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    tables["shadow"] = [row for row in tables["shadow"] if row[0] != name] + [[name, "*", *[""] * 7]]
    tables["passwd"].append([name, "x", str(uid), str(gid), "", f"/home/{name}", shell])
    _make_home(f"/home/{name}", uid, gid)
    _write_tables(tables)


def _sudoers(name: str) -> str:
    """Return the path of a user's rules for sudo, which skips a file with a dot in its name."""
    return f"/etc/sudoers.d/capsuled-{name.replace('.', '%')}"


def add(request: Request[NewUser, tuple[bool, bool]]) -> None:
    """Add a user or set its rules for sudo. Replies whether the user is new, and whether the capsule has sudo."""
    name = request.fields["name"]
    targets = request.fields["sudo_as"]
    tables = _read_tables()
    known = _ids(tables["passwd"])
    if request.fields["deny_root"] and any(known.get(target) == 0 for target in targets):
        raise Failure("the policy has allowElevated false, and sudoAsUsers names root", "denied")
    if name in known and not (targets or request.fields["may_exist"]):
        raise Failure(f"the user {name} already exists; to take sudo away, let it act as itself alone", "conflict")
    if name not in known:
        _create(name, tables, request.fields["reserved"])
    if targets:
        quoted = ", ".join(f'"{target}"' for target in targets)
        _replace(_sudoers(name), f'"{name}" ALL=({quoted}) NOPASSWD:SETENV: ALL\n', 0o440)
    request.reply((name not in known, any(map(os.path.exists, SUDO))))


def find(request: Request[NamedUser, int], identities: Identities) -> None:
    """Reply with a user's uid."""
    request.reply(identities.find(request.fields["name"]).uid)


def remove(request: Request[NamedUser, None]) -> None:
    """Remove a user, its rules for sudo, and its group unless that is shared. Its files stay."""
    name = request.fields["name"]
    tables = _read_tables()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_sudoers(name))
    primary = {row[3] for row in tables["passwd"] if len(row) > 3 and row[0] != name}
    gid = _ids(tables["group"]).get(name)
    # A group that was made with the user has the user's number.
    shared = str(gid) in primary or gid != _ids(tables["passwd"]).get(name)
    for table, rows in tables.items():
        rows[:] = [row for row in rows if row[0] != name or (shared and table in ("group", "gshadow"))]
    for row in tables["group"] + tables["gshadow"]:
        if len(row) > 3:
            row[3] = ",".join(member for member in row[3].split(",") if member != name)
    _write_tables(tables)
    request.reply()
