"""Packing a folder of the host into a tar. Runs in a helper that has become the caller."""

import io
import os
import stat
import tarfile
from typing import Any

from capsule_client.trees.holes import Run, data_runs

from ....link.failures import Failure

BLOCK = 256 * 1024
# Past these, the header of a tar member cannot describe holes.
LARGEST_SPARSE = 8**11 - 1
MOST_RUNS = 400_000
KINDS = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class DataOnly(io.RawIOBase):
    """Reads the given ranges of a file as if they followed each other."""

    def __init__(self, fd: int, runs: list[Run]) -> None:
        self._fd = fd
        self._runs = [run for run in reversed(runs) if run[0] < run[1]]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._runs:
            return 0
        start, end = self._runs.pop()
        count = os.preadv(self._fd, [memoryview(buffer)[: end - start]], start)
        if start + count < end:
            self._runs.append((start + count, end))
        return count


class Packer:
    """Writes a folder as a tar, which is always the same for the same files. It stays on one filesystem."""

    def __init__(self, tar: tarfile.TarFile, top: int, skipped: os.stat_result, as_root: set[int]) -> None:
        """The folder `skipped` is left out, and the files of the uids in `as_root` become root's."""
        self._tar = tar
        self._device = os.fstat(top).st_dev
        self._skipped = skipped
        self._as_root = as_root
        self._linked: dict[int, str] = {}

    def add_folder(self, fd: int, prefix: str) -> None:
        for name in sorted(os.listdir(fd)):
            found = os.lstat(name, dir_fd=fd)
            if stat.S_IFMT(found.st_mode) in KINDS and not os.path.samestat(found, self._skipped):
                try:
                    self._add(fd, name, self._member(prefix + name, found), found)
                except PermissionError as error:
                    raise Failure(f"cannot read {prefix}{name} in the source: {error.strerror}", "denied") from error

    def _member(self, path: str, found: os.stat_result) -> tarfile.TarInfo:
        """Build an entry's tar header. A file that was already packed under another name becomes a hard link."""
        member = tarfile.TarInfo(path)
        member.type = KINDS[stat.S_IFMT(found.st_mode)]
        member.mode = stat.S_IMODE(found.st_mode)
        member.mtime = int(found.st_mtime)
        if found.st_uid not in self._as_root:
            member.uid = found.st_uid
            member.gid = found.st_gid
        if member.isreg() and found.st_nlink > 1 and self._linked.setdefault(found.st_ino, path) != path:
            member.type = tarfile.LNKTYPE
            member.linkname = self._linked[found.st_ino]
        return member

    def _add(self, parent: int, name: str, member: tarfile.TarInfo, found: os.stat_result) -> None:
        if member.issym():
            member.linkname = os.readlink(name, dir_fd=parent)
        if not (member.isreg() or (member.isdir() and found.st_dev == self._device)):
            self._tar.addfile(member)
            return
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            member.pax_headers = {
                f"SCHILY.xattr.{key}": os.fsdecode(os.getxattr(fd, key)) for key in sorted(os.listxattr(fd))
            }
            if member.isdir():
                self._tar.addfile(member)
                self.add_folder(fd, f"{member.name}/")
            else:
                self._add_file(fd, member, found)
        finally:
            os.close(fd)

    def _add_file(self, fd: int, member: tarfile.TarInfo, found: os.stat_result) -> None:
        """Pack a file's content, without its holes if they are large."""
        runs = list(data_runs(fd, found)) or [(0, 0)]
        stored = sum(end - start for start, end in runs)
        if found.st_size - stored < BLOCK or stored > LARGEST_SPARSE or len(runs) > MOST_RUNS:
            member.size = found.st_size
            with open(fd, "rb", closefd=False) as file:
                file.seek(0)
                self._tar.addfile(member, file)
            return
        member.size = stored
        places = ",".join(f"{start},{end - start}" for start, end in runs)
        member.pax_headers = {**member.pax_headers, "GNU.sparse.size": str(found.st_size), "GNU.sparse.map": places}
        self._tar.addfile(member, io.BufferedReader(DataOnly(fd, runs), BLOCK))
