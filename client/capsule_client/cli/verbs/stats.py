"""`capsule stats`: show what capsules are using."""

import contextlib
from collections.abc import Iterator, Sequence

from ...blocking import Client
from ...wire.capsules import CapsuleSummary, Stats
from ...wire.errors import NotFound
from ..output import print_json
from ..parser import Arguments, Parser, Verb
from ..tables import SHORT_ID, amount, print_table, span

HEADERS = ("ID", "NAME", "CPU", "MEMORY", "LIMIT", "DISK", "PROCESSES", "BUSIEST")


def all_stats(client: Client) -> Iterator[tuple[CapsuleSummary, Stats]]:
    for capsule in client.capsules("Running"):
        with contextlib.suppress(NotFound):
            yield capsule, client.capsule(capsule.id).stats()


def stats_row(capsule: CapsuleSummary, stats: Stats, cpu: str) -> Sequence[object]:
    busiest = max(stats.processes, key=lambda process: process.cpu_ms, default=None)
    sizes = map(amount, (stats.memory_bytes, capsule.limits.memory_bytes, stats.disk_bytes))
    return capsule.id[:SHORT_ID], capsule.name, cpu, *sizes, stats.process_count, busiest and busiest.command


def _declare(parser: Parser) -> None:
    parser.add_capsule("?")
    parser.add_json()


def _stats(client: Client, arguments: Arguments) -> None:
    capsule = arguments.capsule and client.capsule(arguments.capsule)
    found = [(capsule.get(), capsule.stats())] if capsule else list(all_stats(client))
    if arguments.json:
        print_json(found[0][1] if capsule else {summary.id: stats for summary, stats in found})
        return
    print_table(HEADERS, (stats_row(summary, stats, span((stats.cpu_ms or 0) / 1000)) for summary, stats in found))
    if capsule:
        rows = ((p.pid, span(p.cpu_ms / 1000), amount(p.memory_bytes), p.command) for p in found[0][1].processes)
        print()
        print_table(("PID", "CPU", "MEMORY", "COMMAND"), rows)


VERB = Verb(_declare, _stats, ["stats", "stats box"])
