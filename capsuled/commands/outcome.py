"""From what the init saw of a process to the outcome in its record."""

import signal

from capsule_client.wire.results import EndReason, ProcessCleanup

from ..sandbox.events import Cleanup, Ended, SpawnFailure
from .policy import NO_ELEVATION
from .record import EntryRecord

Outcome = tuple[EndReason, str | None]
OUT_OF_MEMORY = (
    "it was killed for lack of memory; raise the capsule's limit or, if several together reached the daemon's"
    " memoryBytes or perUser.memoryBytes, end some"
)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIGRTMIN{number - signal.SIGRTMIN:+}"


def blocked(record: EntryRecord, rule: str) -> tuple[EndReason, str]:
    record.rule = rule
    return "blocked", f"blocked by the policy rule: {rule}"


def _cleanup(record: EntryRecord, seen: Cleanup) -> ProcessCleanup:
    reaped = [child for child in seen.children if not child.alive_after_cleanup]
    alive = [child for child in seen.children if child.alive_after_cleanup]
    return ProcessCleanup(
        record.pid, seen.signals, len(seen.children), len(reaped), len(alive), seen.children, reaped, alive
    )


def _not_started(record: EntryRecord, failure: SpawnFailure) -> Outcome:
    if failure.step == "policy":
        return blocked(record, NO_ELEVATION)
    record.failed_step = failure.step
    record.errno = failure.errno
    return "spawnFailed", failure.message


def judge(record: EntryRecord, event: Ended, out_of_memory: bool) -> Outcome:
    """Fill in the record, and return why the command ended. The caller explains one that was stopped."""
    record.ended = event.time
    record.cpu_ms = event.cpu_ms
    record.peak_bytes = event.peak_bytes
    record.pid = event.pid
    if event.failure:
        return _not_started(record, event.failure)
    record.cleanup = _cleanup(record, event.cleanup) if event.cleanup else None
    if event.stopped or event.status is None:
        record.signal = event.last_signal
        return event.stopped or "cancelled", None
    if event.status >= 0:
        record.exit_code = event.status
        note = "; a process of the capsule was killed for lack of memory" if out_of_memory else ""
        return "exited", f"it exited with code {event.status}{note}" if event.status else None
    record.signal = signal_name(-event.status)
    if out_of_memory and -event.status == signal.SIGKILL:
        return "outOfMemory", OUT_OF_MEMORY
    return "signaled", f"it was ended by {record.signal}"
