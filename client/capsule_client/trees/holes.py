"""Reading and copying sparse files without touching their holes."""

import errno
import heapq
import os
from collections.abc import Iterable, Iterator

Run = tuple[int, int]
BLOCK = 1024 * 1024


def is_sparse(found: os.stat_result) -> bool:
    """Say whether a file may have holes. Space that is reserved past its end can hide small ones."""
    return found.st_blocks * 512 < found.st_size


def data_runs(fd: int, found: os.stat_result) -> Iterator[Run]:
    """Yield the start and end of each range of a file that is not a hole."""
    if not is_sparse(found):
        yield 0, found.st_size
        return
    end = 0
    while end < found.st_size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def blocks_of(*runs: Iterable[Run]) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of blocks that cover each byte of these runs once, in order."""
    done = 0
    for start, end in heapq.merge(*runs):
        for offset in range(max(start, done), end, BLOCK):
            yield offset, min(BLOCK, end - offset)
        done = max(done, end)


def copy_runs(source: int, target: int, found: os.stat_result) -> None:
    """Copy a file's content into an empty file. Holes stay holes."""
    position = 0
    for start, end in data_runs(source, found):
        position = os.lseek(target, start, os.SEEK_SET) if start else 0
        while position < end and (sent := os.sendfile(target, source, position, end - position)):
            position += sent
    if position < found.st_size:
        os.ftruncate(target, found.st_size)


def same_content(one: int, other: int) -> bool:
    """Say whether two files of one size are equal, reading only where either has data."""
    blocks = blocks_of(*(data_runs(fd, os.fstat(fd)) for fd in (one, other)))
    return all(os.pread(one, length, offset) == os.pread(other, length, offset) for offset, length in blocks)
