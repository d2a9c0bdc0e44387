"""`stats`, `top` and `metrics`."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from ..blocking import Client
from ..wire.capsules import CapsuleSummary, Stats
from ..wire.errors import NotFound
from . import values
from .display import SHORT_ID, amount, format_table, print_table, span
from .verb import Arguments, Parser, Verb, print_json

HEADERS = ("ID", "NAME", "CPU", "MEMORY", "LIMIT", "DISK", "PROCESSES", "BUSIEST")


def _all_stats(client: Client) -> Iterator[tuple[CapsuleSummary, Stats]]:
    for capsule in client.capsules("Running"):
        with contextlib.suppress(NotFound):
            yield capsule, client.capsule(capsule.id).stats()


def _row(capsule: CapsuleSummary, stats: Stats, cpu: str) -> Sequence[object]:
    busiest = max(stats.processes, key=lambda process: process.cpu_ms, default=None)
    sizes = map(amount, (stats.memory_bytes, capsule.limits.memory_bytes, stats.disk_bytes))
    return capsule.id[:SHORT_ID], capsule.name, cpu, *sizes, stats.process_count, busiest and busiest.command


def _declare_stats(parser: Parser) -> None:
    parser.add_capsule("?")
    parser.add_json()


def _stats(client: Client, arguments: Arguments) -> None:
    capsule = arguments.capsule and client.capsule(arguments.capsule)
    found = [(capsule.get(), capsule.stats())] if capsule else list(_all_stats(client))
    if arguments.json:
        print_json(found[0][1] if capsule else {summary.id: stats for summary, stats in found})
        return
    print_table(HEADERS, (_row(summary, stats, span((stats.cpu_ms or 0) / 1000)) for summary, stats in found))
    if capsule:
        rows = ((p.pid, span(p.cpu_ms / 1000), amount(p.memory_bytes), p.command) for p in found[0][1].processes)
        print()
        print_table(("PID", "CPU", "MEMORY", "COMMAND"), rows)


def _frames(client: Client) -> Iterator[list[Sequence[object]]]:
    """Rows with each capsule's share of a core since the last frame, busiest first."""
    last: dict[str, tuple[float, int]] = {}
    while True:
        rows = []
        before = last
        last = {}
        for capsule, stats in _all_stats(client):
            now = last[capsule.id] = time.monotonic(), stats.cpu_ms or 0
            then = before.get(capsule.id, now)
            percent = (now[1] - then[1]) / 10 / ((now[0] - then[0]) or 1)
            rows.append((percent, _row(capsule, stats, f"{percent:.0f}%")))
        yield [row for _, row in sorted(rows, key=lambda pair: -pair[0])]


def _declare_top(parser: Parser) -> None:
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


STATS = Verb(_declare_stats, _stats, ["stats", "stats box"])
TOP = Verb(_declare_top, _top, ["top"])
METRICS = Verb(lambda _: None, lambda client, _: print(client.metrics(), end=""), ["metrics >capsuled.prom"])
