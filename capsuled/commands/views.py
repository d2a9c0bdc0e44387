"""How an entry is shown in answers."""

import time
from datetime import UTC, datetime

from capsule_client.wire.commands import DEFAULT_RETAIN
from capsule_client.wire.results import (
    AuditEntry,
    CapsuleProcessCommand,
    Description,
    EndReason,
    Isolation,
    QueueStatus,
    RunResult,
    RunStatus,
)
from capsule_client.wire.times import format_date, format_timespan, optional_date

from .entry import Entry
from .output.storage import STDERR, STDOUT
from .record import EntryRecord

ISOLATION = Isolation("namespaces", enforced=True)
STATUSES: dict[EndReason, tuple[RunStatus, QueueStatus]] = {
    "exited": ("completed", "Error"),
    "signaled": ("completed", "Error"),
    "deadline": ("timed_out", "Error"),
    "cancelled": ("killed", "Error"),
    "outputLimit": ("killed", "Error"),
    "outOfMemory": ("killed", "Error"),
    "capsuleEnded": ("killed", "AbortedOnTermination"),
    "blocked": ("blocked", "Error"),
    "spawnFailed": ("spawn_failed", "Error"),
}


def _moment(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC)


def _reason(entry: Entry) -> EndReason | None:
    """Return why it ended, but only once its output is whole."""
    return entry.record.end_reason if entry.done else None


async def run_result(entry: Entry) -> RunResult:
    """Describe an entry's outcome or, while it runs, its progress."""
    if not entry.done:
        await entry.launched()
        entry.output.expose()
        await entry.output.settle()
    record = entry.record
    files = entry.output.files
    output = entry.output.summary
    reason = _reason(entry)
    ended = record.ended if reason else None
    line = record.line()
    return RunResult(
        command_id=record.id,
        status=STATUSES[reason][0] if reason else "running",
        pid=record.pid,
        process_group_id=record.pid,
        handle_id=record.id,
        started_at=_moment(record.started or record.queued),
        ended_at=_moment(ended) if ended else None,
        duration_ms=max(0, (ended or time.time_ns()) - record.started) // 1_000_000 if record.started else 0,
        exit_code=record.exit_code if reason else None,
        signal=record.signal if reason else None,
        timed_out=reason == "deadline",
        stdout=files.tail(output, STDOUT, record.retain, final=entry.done),
        stderr=files.tail(output, STDERR, record.retain, final=entry.done),
        output_path=files.combined_path(output),
        stdout_path=files.stream_path(output, STDOUT),
        stderr_path=files.stream_path(output, STDERR),
        line_count=output.lines,
        byte_count=output.size,
        output_sha256=f"sha256:{output.sha256}",
        sandbox=ISOLATION,
        audit_id=record.id,
        policy_context=record.policy_context,
        process_cleanup=record.cleanup if reason else None,
        snapshot_binding=record.snapshot_binding,
        command=line,
        command_or_op_descriptor=line,
    )


def _queue_status(entry: Entry) -> QueueStatus:
    reason = _reason(entry)
    if reason is None:
        return "Running" if entry.record.started else "Pending"
    return "Finished" if entry.record.exit_code == 0 else STATUSES[reason][1]


def queue_entry(entry: Entry) -> CapsuleProcessCommand:
    record = entry.record
    done = entry.done
    texts = [entry.output.files.tail(record.output, stream, DEFAULT_RETAIN, final=True) for stream in (STDOUT, STDERR)]
    lengths = [count if done and count > DEFAULT_RETAIN else None for count in record.output.characters]
    return CapsuleProcessCommand(
        id=record.id,
        operation_type=record.operation,
        command=record.command,
        arguments=record.arguments,
        run_as_user=record.user,
        maximum_duration=format_timespan(record.deadline),
        status=_queue_status(entry),
        output_standard=texts[STDOUT] if done else None,
        output_error=texts[STDERR] if done else None,
        exit_code=record.exit_code if done else None,
        failure_details=record.details if done else None,
        is_async=record.schedule != "sequential",
        date_queued=format_date(record.queued),
        date_started=optional_date(record.started),
        date_ended=optional_date(record.ended) if done else None,
        output_standard_full_length=lengths[STDOUT],
        output_error_full_length=lengths[STDERR],
        timed_out=True if _reason(entry) == "deadline" else None,
    )


async def description(entry: Entry) -> Description:
    result = await run_result(entry)
    record = entry.record
    figures = record.failed_step, record.errno, record.oom_killed, record.cpu_ms, record.peak_bytes
    return Description(result, queue_entry(entry), _reason(entry), *figures)


def audit_entry(record: EntryRecord, capsule_id: str, default_user: str) -> AuditEntry:
    return AuditEntry(
        audit_id=record.id,
        command_id=record.id,
        capsule_id=capsule_id,
        caller_uid=record.caller.uid,
        caller_pid=record.caller.pid,
        date=format_date(record.queued),
        descriptor=record.line(),
        user=record.user or (default_user if record.operation == "Command" else "root"),
        variable_names=record.variable_names,
        decision="blocked" if record.rule else "allowed",
        rule=record.rule,
        end_reason=record.end_reason,
    )
