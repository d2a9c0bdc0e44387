"""Reading a tree into a stream."""

import errno
import os
import stat
from collections.abc import Container
from io import BufferedIOBase

from ..wire.descriptors import closing
from . import records
from .holes import is_sparse
from .records import CHUNK, DEEPEST, Progress, name_in_error, write_record


def send_bytes(stream: BufferedIOBase, data: bytes) -> None:
    """Send some bytes as the content of a lone file."""
    write_record(stream, records.FILE, 0, b"top")
    for start in range(0, len(data), CHUNK):
        write_record(stream, records.DATA, 0, data[start : start + CHUNK])
    write_record(stream, records.END)


def _next_data(fd: int, offset: int, size: int) -> int:
    """Return the offset of a file's next data, or its size if only a hole follows."""
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        return size if error.errno == errno.ENXIO else offset


class Sender:
    """Sends a tree without its sockets and devices. A link is followed only if it is the top of the tree."""

    def __init__(self, stream: BufferedIOBase, progress: Progress, guarded_devices: Container[int] = ()) -> None:
        """Prepare to write a stream. A file on one of `guarded_devices` is refused."""
        self._stream = stream
        self._progress = progress
        self._guarded = guarded_devices

    def send(self, path: bytes) -> None:
        """Send the file or folder at a path. If reading it fails, the receiver is told before the error is raised."""
        try:
            self._send(None, path, path, 0)
        except ConnectionError:
            raise
        except OSError:
            write_record(self._stream, records.FAILED)
            raise

    def _send(self, parent: int | None, name: bytes, path: bytes, depth: int) -> None:
        try:
            found = os.stat(name, dir_fd=parent, follow_symlinks=parent is None)
            flags, label = (0, b"top") if parent is None else (os.O_NOFOLLOW, name)
            if stat.S_ISREG(found.st_mode):
                with closing(os.open(name, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=parent)) as fd:
                    self._send_file(fd, label)
            elif stat.S_ISDIR(found.st_mode):
                with closing(os.open(name, os.O_RDONLY | os.O_DIRECTORY | flags, dir_fd=parent)) as fd:
                    self._send_folder(fd, found.st_mode, label, path, depth)
            elif stat.S_ISLNK(found.st_mode):
                write_record(self._stream, records.LINK, 0, label + b"\0" + os.readlink(name, dir_fd=parent))
            elif parent is None:
                raise OSError(errno.EINVAL, "Not a regular file or a folder")
            elif stat.S_ISFIFO(found.st_mode):
                write_record(self._stream, records.FIFO, found.st_mode, label)
        except OSError as error:
            name_in_error(error, path)
            raise

    def _send_folder(self, fd: int, mode: int, label: bytes, path: bytes, depth: int) -> None:
        if depth > DEEPEST:
            raise OSError(errno.ELOOP, f"More than {DEEPEST} folders deep")
        children = os.listdir(fd)
        write_record(self._stream, records.FOLDER, mode, label)
        for child in map(os.fsencode, children):
            self._send(fd, child, path + b"/" + child, depth + 1)
        write_record(self._stream, records.END)

    def _send_file(self, fd: int, label: bytes) -> None:
        found = os.fstat(fd)
        if found.st_dev in self._guarded or not stat.S_ISREG(found.st_mode):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        write_record(self._stream, records.FILE, found.st_mode, label)
        offset = 0
        while True:
            if is_sparse(found):
                offset += self._send_holes(_next_data(fd, offset, found.st_size) - offset)
            if not (data := os.pread(fd, min(CHUNK, max(found.st_size, 4096)), offset)):
                break
            write_record(self._stream, records.DATA, 0, data)
            self._progress(len(data))
            offset += len(data)
        write_record(self._stream, records.END)

    def _send_holes(self, length: int) -> int:
        """Send the whole chunks of a hole, and return how many bytes they stand for."""
        count = max(0, length) // CHUNK
        for _ in range(count):
            write_record(self._stream, records.HOLE)
        if count:
            self._progress(count * CHUNK)
        return count * CHUNK
