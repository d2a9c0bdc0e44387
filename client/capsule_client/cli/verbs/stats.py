"""`capsule stats`: show what capsules are using."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from ...blocking import Capsule, Client
from ...wire.capsules import CapsuleSummary, Stats
from ...wire.errors import NotFound
from ..output import print_json
from ..parser import Arguments, Parser, Verb
from ..tables import SHORT_ID, amount, print_table, span

HEADERS = ("ID", "NAME", "CPU", "MEMORY", "LIMIT", "DISK", "PROCESSES", "BUSIEST")


def all_stats(client: Client) -> Iterator[tuple[CapsuleSummary, Stats]]:
    """Yield each running capsule with what it is using."""
    for capsule in client.capsules("Running"):
        with contextlib.suppress(NotFound):
            yield capsule, client.capsule(capsule.id).stats()


def stats_row(capsule: CapsuleSummary, stats: Stats, cpu: str) -> Sequence[object]:
    """Return a capsule's cells for the columns of `HEADERS`."""
    busiest = max(stats.processes, key=lambda process: process.cpu_ms, default=None)
    sizes = map(amount, (stats.memory_bytes, capsule.limits.memory_bytes, stats.disk_bytes))
    return capsule.id[:SHORT_ID], capsule.name, cpu, *sizes, stats.process_count, busiest and busiest.command


def _declare(parser: Parser) -> None:
    parser.add_capsule("?")
    parser.add_json()


def _print_capsules(found: Iterable[tuple[CapsuleSummary, Stats]]) -> None:
    print_table(HEADERS, (stats_row(summary, stats, span((stats.cpu_ms or 0) / 1000)) for summary, stats in found))


def _show_one(capsule: Capsule, *, as_json: bool) -> None:
    """Show what one capsule is using, and each of its processes."""
    summary = capsule.get()
    stats = capsule.stats()
    if as_json:
        print_json(stats)
        return
    _print_capsules([(summary, stats)])
    print()
    rows = ((each.pid, span(each.cpu_ms / 1000), amount(each.memory_bytes), each.command) for each in stats.processes)
    print_table(("PID", "CPU", "MEMORY", "COMMAND"), rows)


def _stats(client: Client, arguments: Arguments) -> None:
    if arguments.capsule:
        _show_one(client.capsule(arguments.capsule), as_json=arguments.json)
    elif arguments.json:
        print_json({summary.id: stats for summary, stats in all_stats(client)})
    else:
        _print_capsules(all_stats(client))


VERB = Verb(_declare, _stats, ["stats", "stats box"])
