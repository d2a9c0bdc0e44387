"""Reading an image's source and passing its layers on as plain tars. The helper becomes the caller, for good."""

import contextlib
import hashlib
import io
import os
import stat
import subprocess
import tarfile
import time
from collections.abc import Iterator
from typing import IO, Any

from capsule_client.trees.holes import Run, data_runs

from ...link.failures import Failure, explain
from ...linux.idmap import NOBODY
from ...linux.process import close_all_but, die_with_parent
from ..serving import Request
from . import formats
from .formats import Blob, Contents, bad
from .rights import open_as, rights_of

BLOCK = 256 * 1024
PROGRESS_SECONDS = 0.1
# Past these, the header of a tar member cannot describe holes.
LARGEST_SPARSE = 8**11 - 1
MOST_RUNS = 400_000
KINDS = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class Meter:
    def __init__(self, request: Request, total: int | None) -> None:
        self._link = request.link
        self._total = total
        self._done = 0
        self._told = 0.0

    def add(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._told > PROGRESS_SECONDS:
            self._told = time.monotonic()
            self._link.send({"op": "progress", "done": self._done, "total": self._total})


class Checked(io.RawIOBase):
    """Hashes what passes through it, in either direction."""

    def __init__(
        self, file: IO[bytes] | None, expected: str | None, meter: Meter | None = None, *, hashes: bool = True
    ) -> None:
        self._file = file
        self._expected = expected if hashes else None
        self._meter = meter
        self._hashes = hashes
        self._hash = hashlib.new(expected[:6] if expected else "sha256")
        self.size = 0

    def _count(self, data: Any) -> int:
        if self._hashes:
            self._hash.update(data)
        self.size += len(data)
        if self._meter:
            self._meter.add(len(data))
        return len(data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        assert isinstance(self._file, io.BufferedIOBase)
        return self._count(memoryview(buffer)[: self._file.readinto(buffer)])

    def write(self, data: Any) -> int:
        if self._file:
            self._file.write(data)
        return self._count(data)

    def tell(self) -> int:
        return self.size

    def verify(self, name: str) -> str:
        digest = f"{self._hash.name}:{self._hash.hexdigest()}"
        if self._expected not in (None, digest):
            raise bad(f"{name} does not match its digest; the file is damaged or cut short")
        return digest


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
    """A folder as a tar, always the same for the same files. It stays on one filesystem."""

    def __init__(self, tar: tarfile.TarFile, top: int, skipped: os.stat_result, as_root: set[int]) -> None:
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


class Source:
    def __init__(self, request: Request) -> None:
        rights = rights_of(request["caller"])
        kind = request["kind"]
        self._state = os.stat(".")
        if kind == "docker":
            self._fd = _pull(request)
        else:
            self._fd = open_as(rights, request["path"], os.O_RDONLY | os.O_NONBLOCK)
            _become_the_caller(request, self._fd)
        # A folder that a user has made for a root is that user's; without root, root's files show as nobody's.
        self._as_root = {rights.uid} - {0} if request["caller"] else {NOBODY}
        found = os.fstat(self._fd)
        self._is_folder = stat.S_ISDIR(found.st_mode)
        if not (self._is_folder or stat.S_ISREG(found.st_mode)):
            raise bad("it is neither a folder nor a regular file")
        self.contents = self._read(kind, request["reference"])
        sizes = [self._size_of(blob) for blob in self.contents.layers]
        self._meter = Meter(request, sum(sizes) or None)

    def _read(self, kind: str, reference: str) -> Contents:
        if kind == "root" and not (self._is_folder and os.access("oci-layout", os.F_OK, dir_fd=self._fd)):
            return Contents("", {}, [Blob("", None, None)])
        self._opener = formats.in_folder(self._fd) if self._is_folder else formats.in_archive(self._fd)
        try:
            return (formats.read_docker if kind == "docker-archive" else formats.read_oci)(self._opener, reference)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise bad(f"its metadata is malformed ({error!r})") from error

    def _size_of(self, blob: Blob) -> int:
        if not blob.name:
            return 0 if self._is_folder else os.fstat(self._fd).st_size
        file, size = self._opener(blob.name)
        file.close()
        return size

    def copy_layer(self, blob: Blob, sink: IO[bytes] | None) -> tuple[str, int]:
        """The digest and the size of the plain tar."""
        if not blob.name and self._is_folder:
            tar = Checked(sink, None, self._meter)
            with tarfile.TarFile(fileobj=tar, mode="w", copybufsize=BLOCK) as archive:
                Packer(archive, self._fd, self._state, self._as_root).add_folder(self._fd, "")
            return tar.verify(""), tar.size
        tar = Checked(sink, blob.diff_id)
        with self._opener(blob.name)[0] if blob.name else open(self._fd, "rb", closefd=False) as file:
            # A plain tar is hashed once.
            stored = Checked(file, blob.digest, self._meter, hashes=blob.digest not in (None, blob.diff_id))
            buffered = io.BufferedReader(stored, BLOCK)
            plain = formats.decompressed(buffered)
            while data := plain.read(BLOCK):
                tar.write(data)
            while buffered.read(BLOCK):
                pass
        stored.verify(blob.name)
        return tar.verify(blob.name), tar.size


def _become_the_caller(request: Request, *kept: int) -> None:
    close_all_but(request.link.socket.fileno(), *kept)
    os.chdir("/")
    rights_of(request["caller"]).become()
    die_with_parent()


def _pull(request: Request) -> int:
    """skopeo copies the image into an OCI layout, in a folder that only the caller can use."""
    folder = os.path.abspath(request["scratch"])
    rights = rights_of(request["caller"])
    os.mkdir(folder, 0o700)
    os.chown(folder, rights.uid, rights.gid)
    _become_the_caller(request)
    environment = {**request["environment"], "TMPDIR": folder, "XDG_RUNTIME_DIR": folder}
    argv = [*request["argv"], f"oci:{folder}/image"]
    done = subprocess.run(
        argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, preexec_fn=die_with_parent
    )
    if done.returncode:
        raise bad(done.stderr.decode(errors="replace").strip().rpartition(" msg=")[2])
    return os.open(f"{folder}/image", os.O_RDONLY)


@contextlib.contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except formats.DAMAGE as error:
        raise bad(f"the file is cut short, damaged or of another kind ({error})") from error
    except FileNotFoundError as error:
        raise bad(explain(error)) from error


_opened: list[Source] = []


def read(request: Request) -> None:
    with _explaining_damage():
        _opened.append(Source(request))
    digest, settings, layers = _opened[0].contents
    request.reply({"digest": digest, "settings": settings, "diff_ids": [blob.diff_id for blob in layers]})


def copy_layer(request: Request) -> None:
    """With no pipe to write to, the layer is only checked."""
    source = _opened[0]
    with _explaining_damage(), open(request.fds[0], "wb", BLOCK) if request.fds else contextlib.nullcontext() as sink:
        found = source.copy_layer(source.contents.layers[request["index"]], sink)
    request.reply(found)
