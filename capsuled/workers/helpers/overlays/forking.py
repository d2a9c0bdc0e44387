"""Sharing work on many files between processes. Threads would spend the gain on Python's lock."""

import errno
import marshal
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

from ....linux.descriptors import closing

MOST_PROCESSES = 4
# A process is worth its start only for this many items.
LEAST_SHARE = 500


def _work_in_child[T](work: Callable[[T], Any], items: Sequence[T], pipe: int) -> None:
    """Write the results, or the first error, to a pipe. It stops once its parent is gone."""
    parent = os.getppid()
    try:
        try:
            outcome = [work(item) if os.getppid() == parent else os._exit(1) for item in items], None
        except OSError as error:
            outcome = [], (error.errno, error.strerror, error.filename)  # type: ignore[assignment]
        with open(pipe, "wb") as file:
            file.write(marshal.dumps(outcome))
    finally:
        os._exit(0)


def map_in_processes[T](
    work: Callable[[T], Any], items: Sequence[T], on_progress: Callable[[int], object]
) -> list[Any]:
    """Call `work` for each item, and return the results in order. They must be of plain types.

    `on_progress` is told roughly how many more are done.
    """
    count = max(1, min(MOST_PROCESSES, os.process_cpu_count() or 1, len(items) // LEAST_SHARE))
    first, *others = (items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count))
    children = []
    try:
        for share in others:
            reading, writing = os.pipe()
            with closing(writing):
                if (pid := os.fork()) == 0:
                    _work_in_child(work, share, writing)
            children.append((pid, open(reading, "rb")))  # noqa: SIM115 - closed below
        results = []
        for item in first:
            results.append(work(item))
            on_progress(count)
        for _, pipe in children:
            data = pipe.read()
            more, error = marshal.loads(data) if data else ([], (errno.EINTR, "A process that was copying was killed"))
            if error:
                raise OSError(*error)
            results += more
        return results
    finally:
        for pid, pipe in children:
            pipe.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
