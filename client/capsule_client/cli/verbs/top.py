"""`capsule top`: watch what capsules are using."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...blocking import Client
from .. import values
from ..parser import Arguments, Parser, Verb
from ..tables import format_table
from .stats import HEADERS, all_stats, stats_row


class _Sample(NamedTuple):
    seconds: float
    cpu_ms: int


def _percent_of_a_core(earlier: _Sample, later: _Sample) -> float:
    elapsed_ms = (later.seconds - earlier.seconds) * 1000
    return 100 * (later.cpu_ms - earlier.cpu_ms) / elapsed_ms if elapsed_ms else 0


def _frames(client: Client) -> Iterator[list[Sequence[object]]]:
    """Yield the rows of each frame, busiest first, with each capsule's share of a core since the frame before."""
    last: dict[str, _Sample] = {}
    while True:
        rows = []
        before = last
        last = {}
        for capsule, stats in all_stats(client):
            now = _Sample(time.monotonic(), stats.cpu_ms or 0)
            last[capsule.id] = now
            percent = _percent_of_a_core(before.get(capsule.id, now), now)
            rows.append((percent, stats_row(capsule, stats, f"{percent:.0f}%")))
        yield [row for _, row in sorted(rows, key=lambda pair: -pair[0])]


def _declare(parser: Parser) -> None:
    parser.add_argument(
        "-d", "--delay", metavar="DURATION", type=values.duration, default=1, help="between frames (1s)"
    )


def _top(client: Client, arguments: Arguments) -> None:
    from rich.live import Live
    from rich.text import Text

    if not sys.stdout.isatty():
        arguments.parser.error("top needs a terminal; `capsule stats` prints the same once")
    with contextlib.suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as live:
        for rows in _frames(client):
            live.update(Text("\n".join(format_table(HEADERS, rows)), no_wrap=True), refresh=True)
            time.sleep(arguments.delay)


VERB = Verb(_declare, _top, ["top"])
