"""Reads and writes the protocol's timespans and dates. Both count in ticks of 100 ns."""

import re
import time
from typing import Annotated

from msgspec import Meta

from .base import END

TICKS_PER_SECOND = 10_000_000
TICKS_PER_MS = 10_000
FOREVER = 2**63 - 1
_TIMESPAN = rf"^(?:([0-9]{{1,8}})\.)?([01][0-9]|2[0-3]):([0-5][0-9]):([0-5][0-9])(?:\.([0-9]{{1,7}}))?{END}"

Timespan = Annotated[str, Meta(pattern=_TIMESPAN, description="[d.]hh:mm:ss[.fffffff]")]


def parse_timespan(text: str) -> int:
    """Return the ticks in a timespan that is written `[d.]hh:mm:ss[.fffffff]`."""
    match = re.match(_TIMESPAN, text)
    if match is None:
        raise ValueError(f"{text!r} is not a timespan, [d.]hh:mm:ss[.fffffff]")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups()[:4])
    whole = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return min(FOREVER, whole * TICKS_PER_SECOND + int((match[5] or "").ljust(7, "0")))


def format_timespan(ticks: int) -> str:
    """Write ticks as `[d.]hh:mm:ss[.fffffff]`."""
    seconds, fraction = divmod(ticks, TICKS_PER_SECOND)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    prefix = f"{days}." if days else ""
    suffix = f".{fraction:07}" if fraction else ""
    return f"{prefix}{hours:02}:{minutes:02}:{seconds:02}{suffix}"


def format_date(nanoseconds: int) -> str:
    """Write nanoseconds since the epoch as an ISO 8601 date in UTC."""
    seconds, fraction = divmod(nanoseconds // 100, TICKS_PER_SECOND)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:07}Z"


def optional_date(nanoseconds: int | None) -> str | None:
    """Write a date as `format_date` does, or return None for None."""
    return None if nanoseconds is None else format_date(nanoseconds)
