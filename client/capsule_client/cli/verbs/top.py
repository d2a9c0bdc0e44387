"""`capsule top`: watch what capsules are using."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from ...blocking import Client
from .. import values
from ..parser import Arguments, Parser, Verb
from ..tables import format_table
from .stats import HEADERS, all_stats, stats_row


def _frames(client: Client) -> Iterator[list[Sequence[object]]]:
    """Rows with each capsule's share of a core since the last frame, busiest first."""
    last: dict[str, tuple[float, int]] = {}
    while True:
        rows = []
        before = last
        last = {}
        for capsule, stats in all_stats(client):
            now = last[capsule.id] = time.monotonic(), stats.cpu_ms or 0
            then = before.get(capsule.id, now)
            percent = (now[1] - then[1]) / 10 / ((now[0] - then[0]) or 1)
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
