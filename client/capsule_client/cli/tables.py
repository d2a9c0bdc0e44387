"""Prints tables, and the sizes and times in them."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from .output import harmless

SHORT_ID = 8
LONGEST_CELL = 200


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in aligned columns."""
    sys.stdout.writelines(f"{line}\n" for line in format_table(headers, rows))


def print_owned(headers: Sequence[str], rows: Iterable[Sequence[object]], owners: Sequence[int]) -> None:
    """Print a table, with a column for the owner if any row belongs to another user."""
    if set(owners) - {os.geteuid()}:
        headers = ("OWNER", *headers)
        rows = [(owner, *row) for owner, row in zip(owners, rows, strict=True)]
    print_table(headers, rows)


def _cell(value: object) -> str:
    return "" if value is None else harmless(str(value)[:LONGEST_CELL])


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield a table's lines. On a terminal they are cut to its width."""
    from rich.cells import cell_len, set_cell_size
    from rich.console import Console

    table = [list(headers)] + [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    width = Console().width if sys.stdout.isatty() else sys.maxsize
    for row in table:
        line = "  ".join([*map(set_cell_size, row[:-1], widths, strict=False), row[-1]]).rstrip()
        yield line if cell_len(line) <= width else set_cell_size(line, width - 1) + "…"


def span(seconds: float) -> str:
    """Write a length of time in one unit, such as `5m`."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s" if seconds >= 2 else f"{seconds * 1000:.0f}ms"


def between(start: str | None, end: str | None = None) -> str | None:
    """Write the time from one date to another, or to now."""
    if start is None:
        return None
    until = datetime.fromisoformat(end) if end else datetime.now(UTC)
    return span(max(0, (until - datetime.fromisoformat(start)).total_seconds()))


def amount(count: int | None) -> str:
    """Write a number of bytes, such as `1.5G`."""
    if count is None:
        return "-"
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f}{' KMGT'[power]}" if power else f"{count}B"
