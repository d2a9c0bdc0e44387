"""The format of a tree's stream.

It is not tar, since `tarfile` would cost several times what copying a small file does.

Each record is a header (kind, mode, length) and that many bytes.
"""

import errno
import os
import stat
import struct
from collections.abc import Callable, Iterator
from io import BufferedIOBase

HEADER = struct.Struct("<cHI")
# A folder's records and a file's DATA follow its own, until END. A link's bytes are its name, a NUL and its target.
FOLDER = b"d"
FILE = b"f"
LINK = b"l"
FIFO = b"p"
DATA = b"+"
END = b"."
FAILED = b"!"
# In place of DATA, a CHUNK of zeros in a sparse file.
HOLE = b"0"
CHUNK = 1024 * 1024
# A hole is read as this very object, which a writer may skip over.
ZEROS = bytes(CHUNK)
DEEPEST = 400

Progress = Callable[[int], object]


class BrokenStream(ConnectionError):
    """The stream was cut short, or is not in this format."""


def write_record(stream: BufferedIOBase, kind: bytes, mode: int = 0, data: bytes = b"") -> None:
    stream.write(HEADER.pack(kind, stat.S_IMODE(mode), len(data)))
    stream.write(data)


def read_record(stream: BufferedIOBase) -> tuple[bytes, int, bytes]:
    """Read a kind, a mode without set-id bits, and the bytes. Raises `InterruptedError` if the sender gave up."""
    header = stream.read(HEADER.size)
    kind, mode, length = HEADER.unpack(header) if len(header) == HEADER.size else (b"", 0, CHUNK + 1)
    if length > CHUNK or len(data := stream.read(length)) < length:
        raise BrokenStream("the tree's stream was cut short")
    if kind == FAILED:
        raise InterruptedError(errno.EINTR, "The sender failed", "")
    return kind, mode & 0o1777, data


def read_content(stream: BufferedIOBase, progress: Progress) -> Iterator[bytes]:
    """Yield the pieces of the file whose record was read last."""
    while (record := read_record(stream))[0] != END:
        kind, _, data = record
        if kind not in (DATA, HOLE):
            raise BrokenStream("the tree's stream is malformed")
        yield (piece := ZEROS if kind == HOLE else data)
        progress(len(piece))


def name_in_error(error: OSError, path: bytes) -> None:
    """Put the whole path into an error from a call that was given only its last part, unless that was done."""
    if not isinstance(error, ConnectionError) and not isinstance(error.filename, str):
        error.filename = os.fsdecode(path)
        error.filename2 = None
