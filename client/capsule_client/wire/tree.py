"""A tree of files as one stream, for uploads and downloads. The file helper shares this, so it uses no library.

Each record is a header (kind, mode, length) and that many bytes. Names are single components and the
receiver works through folder descriptors, following no link, so no stream can write outside its
destination. `tarfile` would cost several times what copying a small file does.
"""

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Callable, Container, Iterator
from io import BufferedIOBase

from .descriptors import closing

HEADER = struct.Struct("<cHI")
# A folder's records and a file's DATA follow its own, until END. A link's bytes are its name, a NUL and its target.
FOLDER, FILE, LINK, FIFO, DATA, END, FAILED = b"d", b"f", b"l", b"p", b"+", b".", b"!"
# In place of DATA, a CHUNK of zeros in a sparse file.
HOLE = b"0"
CHUNK = 1024 * 1024
DEEPEST = 400
# Extended attributes that a new file gets by itself.
LABELS = {"security.selinux"}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_END = HEADER.pack(END, 0, 0)

Progress = Callable[[int], object]


class BrokenStream(ConnectionError):
    pass


def _locate(error: OSError, path: bytes) -> None:
    """Name the whole path, once, in an error from a call that was given only its last part."""
    if not isinstance(error, ConnectionError) and not isinstance(error.filename, str):
        error.filename = os.fsdecode(path)


class Sender:
    """Sockets and devices are left out. A link is followed only if it is the top of the tree."""

    def __init__(self, stream: BufferedIOBase, progress: Progress, guarded_devices: Container[int] = ()) -> None:
        self._write, self._progress, self._guarded = stream.write, progress, guarded_devices

    def send(self, path: bytes) -> None:
        try:
            self._send(None, path, path, 0)
        except ConnectionError:
            raise
        except OSError:
            self._record(FAILED, 0, b"")
            raise

    def _record(self, kind: bytes, mode: int, data: bytes) -> None:
        self._write(HEADER.pack(kind, stat.S_IMODE(mode), len(data)))
        self._write(data)

    def _send(self, parent: int | None, name: bytes, path: bytes, depth: int) -> None:
        try:
            found = os.stat(name, dir_fd=parent, follow_symlinks=parent is None)
            flags, label = (0, b"top") if parent is None else (os.O_NOFOLLOW, name)
            if stat.S_ISREG(found.st_mode):
                self._send_file(os.open(name, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=parent), label)
            elif stat.S_ISDIR(found.st_mode):
                with closing(os.open(name, _FOLDER | flags, dir_fd=parent)) as fd:
                    self._send_folder(fd, found.st_mode, label, path, depth)
            elif stat.S_ISLNK(found.st_mode):
                self._record(LINK, 0, label + b"\0" + os.readlink(name, dir_fd=parent))
            elif parent is None:
                raise OSError(errno.EINVAL, "Not a regular file or a folder")
            elif stat.S_ISFIFO(found.st_mode):
                self._record(FIFO, found.st_mode, label)
        except OSError as error:
            _locate(error, path)
            raise

    def _send_folder(self, fd: int, mode: int, label: bytes, path: bytes, depth: int) -> None:
        if depth > DEEPEST:
            raise OSError(errno.ELOOP, f"More than {DEEPEST} folders deep")
        self._record(FOLDER, mode, label)
        for child in map(os.fsencode, os.listdir(fd)):
            self._send(fd, child, path + b"/" + child, depth + 1)
        self._write(_END)

    def _send_file(self, fd: int, label: bytes) -> None:
        try:
            found = os.fstat(fd)
            if found.st_dev in self._guarded or not stat.S_ISREG(found.st_mode):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            self._record(FILE, found.st_mode, label)
            while data := os.read(fd, min(CHUNK, max(found.st_size, 4096))):
                is_hole = found.st_blocks * 512 <= found.st_size - CHUNK and data == bytes(CHUNK)
                self._record(HOLE, 0, b"") if is_hole else self._record(DATA, 0, data)
                self._progress(len(data))
            self._write(_END)
        finally:
            os.close(fd)


@contextlib.contextmanager
def _removed_on_failure(parent: int | None, name: bytes) -> Iterator[None]:
    try:
        yield
    except BaseException:
        os.unlink(name, dir_fd=parent)
        raise


def _can_be_swapped(path: bytes, found: os.stat_result) -> bool:
    """Whether we can make a new file that is this one in all but its bytes, so that a broken copy loses nothing."""
    folder = os.path.dirname(path) or b"."
    is_ours = found.st_uid == os.geteuid() and found.st_gid in (os.getegid(), *os.getgroups())
    is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and not os.path.islink(path)
    is_writable = all(os.access(each, os.W_OK, effective_ids=True) for each in (path, folder))
    with contextlib.suppress(OSError):
        return is_ours and is_plain and is_writable and set(os.listxattr(path)) <= LABELS
    return False


def _swap(new: bytes, path: bytes, old: os.stat_result) -> None:
    os.chown(new, old.st_uid, old.st_gid, follow_symlinks=False)
    try:
        os.rename(new, path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        # It is a mount point.
        with open(new, "rb") as source, open(path, "wb") as target:
            target.writelines(iter(lambda: source.read(CHUNK), b""))
        os.unlink(new)


class Receiver:
    """Merges into folders that exist, and replaces links and files, which keep their mode. Set-id bits are dropped."""

    def __init__(self, stream: BufferedIOBase, progress: Progress, *, follows: bool = False) -> None:
        """`follows` lets a lone file be written through a link at the destination."""
        self._read, self._progress, self._follows = stream.read, progress, follows

    def receive(self, path: bytes) -> None:
        """Raises `InterruptedError` if the sender could not go on."""
        kind, mode, _ = self._next()
        if kind not in (FILE, FOLDER):
            raise BrokenStream("the tree's stream is malformed")
        self._receive(None, kind, mode, path, path, 0)

    def _next(self) -> tuple[bytes, int, bytes]:
        header = self._read(HEADER.size)
        kind, mode, length = HEADER.unpack(header) if len(header) == HEADER.size else (b"", 0, CHUNK + 1)
        if length > CHUNK or len(data := self._read(length) if length else b"") < length:
            raise BrokenStream("the tree's stream was cut short")
        if kind == FAILED:
            raise InterruptedError(errno.EINTR, "The sender failed", "")
        return kind, mode & 0o1777, data

    def _receive(self, parent: int | None, kind: bytes, mode: int, name: bytes, path: bytes, depth: int) -> None:
        try:
            if kind == FILE:
                self._receive_file(parent, name, mode)
            elif kind == FOLDER and depth <= DEEPEST:
                self._receive_folder(parent, name, mode, path, depth)
            elif kind in (LINK, FIFO):
                name, _, target = name.partition(b"\0")
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=parent)
                os.symlink(target, name, dir_fd=parent) if kind == LINK else os.mkfifo(name, mode, dir_fd=parent)
            else:
                raise BrokenStream("the tree's stream is malformed")
        except OSError as error:
            _locate(error, path.partition(b"\0")[0])
            raise

    def _receive_file(self, parent: int | None, name: bytes, mode: int) -> None:
        """The file that is replaced may be the very one that is being sent, so it is never emptied first."""
        new = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with contextlib.suppress(FileExistsError):
            fd = os.open(name, new, 0o600, dir_fd=parent)
            with _removed_on_failure(parent, name):
                self._fill(fd, mode)
            return
        old = os.stat(name, dir_fd=parent, follow_symlinks=self._follows and parent is None)
        mode = old.st_mode & 0o1777 if stat.S_ISREG(old.st_mode) else mode
        is_named = parent is None and stat.S_IFMT(old.st_mode) in (stat.S_IFREG, stat.S_IFCHR, stat.S_IFIFO)
        if is_named and not _can_be_swapped(name, old):
            fd = os.open(name, os.O_WRONLY | os.O_NONBLOCK | (0 if self._follows else os.O_NOFOLLOW))
            os.set_blocking(fd, True)
            self._fill(fd, mode)
            return
        # A new file, so that nothing is written through a link of either kind.
        beside = os.path.join(os.path.dirname(name), b".copying-" + os.urandom(6).hex().encode())
        fd = os.open(beside, new, 0o600, dir_fd=parent)
        with _removed_on_failure(parent, beside):
            self._fill(fd, mode)
            _swap(beside, name, old) if is_named else os.rename(beside, name, src_dir_fd=parent, dst_dir_fd=parent)

    def _fill(self, fd: int, mode: int) -> None:
        size = 0
        try:
            while (record := self._next())[0] in (DATA, HOLE):
                view = memoryview(record[2] if record[0] == DATA else bytes(CHUNK))
                length = len(view)
                if record[0] == HOLE and stat.S_ISREG((found := os.fstat(fd)).st_mode) and found.st_size <= size:
                    os.lseek(fd, length, os.SEEK_CUR)
                else:
                    while view:
                        view = view[os.write(fd, view) :]
                size += length
                self._progress(length)
            if stat.S_ISREG((found := os.fstat(fd)).st_mode):
                if found.st_size != size:
                    os.ftruncate(fd, size)
                if os.geteuid() in (0, found.st_uid):
                    os.fchmod(fd, mode)
        finally:
            os.close(fd)

    def _receive_folder(self, parent: int | None, name: bytes, mode: int, path: bytes, depth: int) -> None:
        made = False
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
            made = True
        with closing(os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)) as fd:
            while (record := self._next())[0] != END:
                kind, child_mode, child = record
                own, *targets = child.split(b"\0")
                if b"/" in own or own in (b"", b".", b"..") or len(targets) != (kind == LINK):
                    raise BrokenStream("the tree's stream is malformed")
                self._receive(fd, kind, child_mode, child, path + b"/" + child, depth + 1)
            if made:
                os.fchmod(fd, mode)
