"""Counting and hashing a large output. In a thread of the daemon, that would hold its interpreter lock."""

import array
import errno
import os

from ....base.digest import BLOCK, Digest
from ....link.helper_messages import DigestOutput, Figures
from ....linux.descriptors import close_all
from ...serving import Request


class Digester:
    """Follows one command's output, from request to request."""

    def __init__(self) -> None:
        self._switches = array.array("Q")
        self._digest = Digest(self._switches)

    def advance(self, request: Request[DigestOutput, tuple[Figures, int | None]]) -> None:
        """Count and copy the output up to a new end."""
        fd, *targets = request.fds
        end = request.fields["end"]
        self._switches.frombytes(request.data)
        failure = None
        steps = range(self._digest.counted + BLOCK, end, BLOCK) if request.fields["give_way"] else ()
        for step in [*steps, end]:
            self._digest.count(fd, step)
            failure = failure or self._copy(fd, step, targets)
            os.sched_yield()
        close_all(request.fds)
        request.reply((self._digest.figures(), failure))

    def _copy(self, fd: int, end: int, targets: list[int]) -> int | None:
        """Copy each stream to its own file, and return the error's number if that fails."""
        try:
            if targets:
                self._digest.copy(fd, end, targets)
        except OSError as error:
            return error.errno or errno.EIO
        return None
