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

from ....link.failures import Failure, explain
from ....link.layer_messages import CopyLayer, OpenSource, SourceContents
from ....linux.idmap import NOBODY
from ....linux.process import close_all_but, die_with_parent
from ...serving import Link, Request
from ..common.rights import open_as, rights_of
from . import formats
from .formats import Blob, ImageContents, bad
from .packing import BLOCK, Packer

PROGRESS_SECONDS = 0.1


class Meter:
    """Counts the bytes that were read, and now and then tells the daemon."""

    def __init__(self, link: Link, total: int | None) -> None:
        self._link = link
        self._total = total
        self._done = 0
        self._told = 0.0

    def add(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._told > PROGRESS_SECONDS:
            self._told = time.monotonic()
            self._link.send({"op": "progress", "done": self._done, "total": self._total})


class HashingStream(io.RawIOBase):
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
        """Return the digest of what has passed, or raise if another was expected."""
        digest = f"{self._hash.name}:{self._hash.hexdigest()}"
        if self._expected not in (None, digest):
            raise bad(f"{name} does not match its digest; the file is damaged or cut short")
        return digest


class Source:
    """An open image source: a folder, an archive, or what was pulled from a registry."""

    def __init__(self, request: Request[OpenSource, SourceContents]) -> None:
        rights = rights_of(request.fields["caller"])
        kind = request.fields["kind"]
        self._state = os.stat(".")
        if kind == "docker":
            self._fd = _pull(request)
        else:
            self._fd = open_as(rights, request.fields["path"], os.O_RDONLY | os.O_NONBLOCK)
            self._scratch = os.open(_make_scratch(request), os.O_RDONLY)
            _become_the_caller(request, self._fd, self._scratch)
        self._floor = request.fields["floor"]
        # The caller's own files become root's in the image. To a rootless daemon, root's files show as nobody's.
        self._as_root = {rights.uid} - {0} if request.fields["caller"] else {NOBODY}
        found = os.fstat(self._fd)
        self._is_folder = stat.S_ISDIR(found.st_mode)
        if not (self._is_folder or stat.S_ISREG(found.st_mode)):
            raise bad("it is neither a folder nor a regular file")
        self.contents = self._read(kind, request.fields["reference"])
        sizes = [self._size_of(blob) for blob in self.contents.layers]
        self._meter = Meter(request.link, sum(sizes) or None)

    def _read(self, kind: str, reference: str) -> ImageContents:
        """Find the image's config and layers. A plain root, as a folder or a tar, is one layer with no name."""
        if kind == "root" and not (self._is_folder and os.access("oci-layout", os.F_OK, dir_fd=self._fd)):
            return ImageContents("", {}, [Blob("", None, None)])
        self._opener = formats.in_folder(self._fd) if self._is_folder else formats.in_archive(self._plain())
        try:
            return (formats.read_docker if kind == "docker-archive" else formats.read_oci)(self._opener, reference)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise bad(f"its metadata is malformed ({error!r})") from error

    def _plain(self) -> int:
        """Return a descriptor of the archive with no compression, since its members are read in any order."""
        with open(self._fd, "rb", closefd=False) as file:
            if (plain := formats.decompressed(file)) is file:
                os.lseek(self._fd, 0, os.SEEK_SET)
                return self._fd
            fd = os.open("archive", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._scratch)
            with open(fd, "wb", closefd=False) as copy:
                while data := plain.read(16 * BLOCK):
                    copy.write(data)
                    if (disk := os.statvfs(fd)).f_bavail * disk.f_frsize < self._floor:
                        raise Failure(
                            "the image does not fit above the floor of free disk; free some space", "limitExceeded"
                        )
        os.lseek(fd, 0, os.SEEK_SET)
        return fd

    def _size_of(self, blob: Blob) -> int:
        if not blob.name:
            return 0 if self._is_folder else os.fstat(self._fd).st_size
        file, size = self._opener(blob.name)
        file.close()
        return size

    def copy_layer(self, blob: Blob, sink: IO[bytes] | None) -> tuple[str, int]:
        """Write a layer to `sink` as a plain tar, check its digests, and return that tar's digest and size."""
        if not blob.name and self._is_folder:
            tar = HashingStream(sink, None, self._meter)
            with tarfile.TarFile(fileobj=tar, mode="w", copybufsize=BLOCK) as archive:
                Packer(archive, self._fd, self._state, self._as_root).add_folder(self._fd, "")
            return tar.verify(""), tar.size
        tar = HashingStream(sink, blob.diff_id)
        with self._opener(blob.name)[0] if blob.name else open(self._fd, "rb", closefd=False) as file:
            # A plain tar is hashed once.
            stored = HashingStream(file, blob.digest, self._meter, hashes=blob.digest not in (None, blob.diff_id))
            buffered = io.BufferedReader(stored, BLOCK)
            plain = formats.decompressed(buffered)
            while data := plain.read(BLOCK):
                tar.write(data)
            while buffered.read(BLOCK):
                pass
        stored.verify(blob.name)
        return tar.verify(blob.name), tar.size


def _become_the_caller(request: Request[OpenSource, SourceContents], *kept: int) -> None:
    """Take the caller's ids for good, and close all descriptors but the link and those `kept`."""
    close_all_but(request.link.socket.fileno(), *kept)
    os.chdir("/")
    rights_of(request.fields["caller"]).become()
    die_with_parent()


def _make_scratch(request: Request[OpenSource, SourceContents]) -> str:
    """Make a folder that only the caller can use."""
    folder = os.path.abspath(request.fields["scratch"])
    rights = rights_of(request.fields["caller"])
    os.mkdir(folder, 0o700)
    os.chown(folder, rights.uid, rights.gid)
    return folder


def _pull(request: Request[OpenSource, SourceContents]) -> int:
    """Have skopeo download an image, and open that OCI layout."""
    folder = _make_scratch(request)
    _become_the_caller(request)
    environment = {**request.fields["environment"], "TMPDIR": folder}
    # skopeo looks for a login in these, and fails if it may not.
    if not os.access(environment["HOME"], os.X_OK):
        environment["HOME"] = "/nonexistent"
    if not os.access(f"/run/containers/{os.getuid()}", os.X_OK):
        environment.setdefault("XDG_RUNTIME_DIR", folder)
    argv = [*request.fields["argv"], f"oci:{folder}/image"]
    done = subprocess.run(
        argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, preexec_fn=die_with_parent
    )
    if done.returncode:
        raise bad(done.stderr.decode(errors="replace").strip().rpartition(" msg=")[2])
    return os.open(f"{folder}/image", os.O_RDONLY)


@contextlib.contextmanager
def _explaining_damage() -> Iterator[None]:
    """Turn the errors that a damaged source causes into a message for the caller."""
    try:
        yield
    except formats.DAMAGE as error:
        raise bad(f"the file is cut short, damaged or of another kind ({error})") from error
    except FileNotFoundError as error:
        raise bad(explain(error)) from error


class SourceReader:
    """Serves the requests of one import: it opens the source once, and is then asked for each layer."""

    _source: Source

    def open(self, request: Request[OpenSource, SourceContents]) -> None:
        """Become the caller, open the source and reply with what it holds."""
        with _explaining_damage():
            self._source = Source(request)
        digest, settings, layers = self._source.contents
        request.reply({"digest": digest, "settings": settings, "diff_ids": [blob.diff_id for blob in layers]})

    def copy_layer(self, request: Request[CopyLayer, tuple[str, int]]) -> None:
        """Write one layer to the request's pipe as a plain tar. With no pipe, only check it."""
        blob = self._source.contents.layers[request.fields["index"]]
        with (
            _explaining_damage(),
            open(request.fds[0], "wb", BLOCK) if request.fds else contextlib.nullcontext() as sink,
        ):
            found = self._source.copy_layer(blob, sink)
        request.reply(found)
