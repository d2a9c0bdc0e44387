"""The log: readable on a terminal and in the journal, JSON elsewhere."""

import contextlib
import logging
import os
import sys

import msgspec
import structlog
from structlog.typing import EventDict, Processor

PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_logfmt = structlog.processors.LogfmtRenderer()


class _Stderr:
    """Writes lines to standard error. One that cannot be written, on a full disk say, is dropped."""

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = _write


def _as_json(_logger: object, _level: str, event: EventDict) -> str:
    return msgspec.json.encode(event, enc_hook=str).decode()


def _is_the_journal() -> bool:
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def _for_the_journal(logger: object, level: str, event: EventDict) -> str:
    """Format an event for the journal, which adds the time, and reads each line's priority from its start."""
    trace = event.pop("exception", "").splitlines()
    fields = {
        key: value for key, value in event.items() if key not in ("event", "level", "timestamp") and value is not None
    }
    lines = [f"{event['event']} {_logfmt(logger, level, fields)}", *trace]
    return "\n".join(f"<{PRIORITIES[event['level']]}>{line}" for line in lines)


def configure_logging(level: str) -> None:
    console = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"))
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # Plain text, since the richer tracebacks print local variables and so secrets.
        structlog.processors.format_exc_info,
        console if sys.stderr.isatty() else _for_the_journal if _is_the_journal() else _as_json,
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=_Stderr,
        cache_logger_on_first_use=True,
    )
