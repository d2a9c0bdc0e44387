"""Reading `/proc/PID/stat`."""

from typing import NamedTuple


class ProcessStat(NamedTuple):
    """What the kernel tells of one process."""

    pid: int
    name: str
    # One letter, such as `T` for stopped or `Z` for a zombie.
    state: bytes
    parent: int
    session: int
    # In clock ticks since boot. It tells a process from a later one with the same pid.
    started: int
    # Where its command line lies in its memory. Both are 0 for a reader that may not trace it.
    arguments_start: int
    arguments_end: int


def read_stat(pid: int) -> ProcessStat | None:
    """Describe a process, or return None if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # The name is in parentheses, and may itself hold those and spaces.
            head, _, tail = file.read().rpartition(b")")
        fields = tail.split()
        return ProcessStat(
            pid=pid,
            name=head.partition(b"(")[2].decode(errors="replace"),
            state=fields[0],
            parent=int(fields[1]),
            session=int(fields[3]),
            started=int(fields[19]),
            arguments_start=int(fields[45]),
            arguments_end=int(fields[46]),
        )
    except OSError, IndexError:
        return None
