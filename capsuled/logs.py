"""The log: readable on a terminal, JSON elsewhere."""

import contextlib
import logging
import os
import sys

import msgspec
import structlog
from structlog.typing import EventDict, Processor


class _Stderr:
    """A log that cannot be written, on a full disk say, must not fail the work that it describes."""

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = _write


def _as_json(_logger: object, _level: str, event: EventDict) -> str:
    return msgspec.json.encode(event, enc_hook=str).decode()


def configure_logging(level: str) -> None:
    console = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"))
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # Plain text, since the richer tracebacks print local variables and so secrets.
        structlog.processors.format_exc_info,
        console if sys.stderr.isatty() else _as_json,
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=_Stderr,
        cache_logger_on_first_use=True,
    )
