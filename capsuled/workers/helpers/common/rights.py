"""Using the host's files with a caller's rights, never the daemon's.

Runs in a helper, which starts with the launcher's privileges.
"""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....link.failures import Failure
from ....link.helper_messages import CallerIds
from ....linux.descriptors import closing
from ....linux.paths import openat2

UNCHANGED = contextlib.nullcontext()


class Rights(NamedTuple):
    """The ids with which a user of the host accesses files."""

    uid: int
    gid: int
    groups: Sequence[int]

    def assumed(self) -> contextlib.AbstractContextManager[None]:
        """Take these ids during the block. An effective uid other than 0 also sets the capabilities aside."""
        return self._switched() if self.uid else UNCHANGED

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        os.setgroups(self.groups)
        os.setegid(self.gid)
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(0)

    def become(self) -> None:
        """Take these ids for good."""
        if self.uid != 0:
            os.setgroups(self.groups)
            os.setresgid(self.gid, self.gid, self.gid)
            os.setresuid(self.uid, self.uid, self.uid)


# A rootless daemon's only caller is the launcher's root.
OWN = Rights(0, 0, ())


def rights_of(caller: CallerIds) -> Rights:
    """Return the rights of the caller that a request names."""
    return Rights(*caller) if caller else OWN


def _is_in_the_state_folder(fd: int) -> bool:
    state = os.stat(".")
    real = os.readlink(f"/proc/self/fd/{fd}")
    with contextlib.suppress(OSError):
        while not os.path.samestat(os.stat(real), state):
            if real == "/":
                return False
            real = os.path.dirname(real)
    return True


def open_as(rights: Rights, path: str, flags: int = os.O_RDONLY | os.O_DIRECTORY) -> int:
    """Open a path of the host with these rights. Anything in the daemon's state folder is refused."""
    try:
        with rights.assumed():
            fd = openat2(path, flags)
    except OSError as error:
        kind = {errno.EACCES: "denied", errno.ENOENT: "notFound"}.get(error.errno or 0, "fileError")
        raise Failure(f"cannot open {path} on the host: {error.strerror}", kind, error.errno) from error
    if _is_in_the_state_folder(fd):
        with closing(fd):
            raise Failure(f"{path} is in the daemon's own folder", "denied")
    return fd


def open_folder_or_file(rights: Rights, path: str) -> int:
    """Open what is to be mounted, for reading. Opening a device, a socket or a pipe could act on it."""
    with closing(open_as(rights, path, os.O_PATH)) as fd:
        if not (os.path.isdir(fd) or os.path.isfile(fd)):
            raise Failure(f"{path} on the host is neither a folder nor a regular file", "invalid", field="hostPath")
        found = os.fstat(fd)
    fd = open_as(rights, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not os.path.samestat(found, os.fstat(fd)):
        raise Failure(f"{path} on the host was replaced while it was being opened; try again", "conflict")
    return fd


def beneath(folder: int, paths: list[str]) -> list[str]:
    """Return those of the paths that lie beneath an open folder, relative to it."""
    top = os.readlink(f"/proc/self/fd/{folder}").rstrip("/") + "/"
    return [path.removeprefix(top) for path in paths if path.startswith(top)]


def acting_in(fd: int, rights: Rights, name: str | None = None) -> Rights:
    """Return the rights that the capsule's default user gets in an open host folder or file, or the entry `name` there.

    They are the caller's or, if the caller is root, those of its owner.
    """
    if rights is OWN or rights.uid != 0:
        return rights
    found = os.fstat(fd)
    if name:
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(name, dir_fd=fd)
    return Rights(found.st_uid, found.st_gid, [found.st_gid])
