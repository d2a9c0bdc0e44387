"""Digesting a large output. In a thread of the daemon, the counting would hold its interpreter lock."""

import array
import concurrent.futures
import functools

from ..digest import Digest
from ..link import Request, close_all
from ..linux.process import give_way

_switches = array.array("Q")
_digest = Digest(_switches)


@functools.cache
def _second_thread() -> concurrent.futures.Executor:
    give_way()
    return concurrent.futures.ThreadPoolExecutor(1, initializer=give_way)


def advance(request: Request) -> None:
    """Replies with the figures, and the number of the error that kept the streams from being copied."""
    (fd, *targets), end, failure = request.fds, request["end"], None
    _switches.frombytes(request.data)
    hashing = _second_thread().submit(_digest.hash_mapped, fd, end)
    if request["one_core"]:
        hashing.result()
    _digest.count(fd, end)
    try:
        if targets:
            _digest.copy(fd, end, targets)
    except OSError as error:
        failure = error.errno
    hashing.result()
    close_all(request.fds)
    request.reply([_digest.figures(), failure])
