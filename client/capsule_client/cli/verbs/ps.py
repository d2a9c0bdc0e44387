"""`capsule ps`: list capsules' processes."""

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb
from ..tables import SHORT_ID, amount, print_table, span
from .stats import all_stats


def _declare(parser: Parser) -> None:
    parser.add_capsule("?")
    parser.add_json()


def _ps(client: Client, arguments: Arguments) -> None:
    one = arguments.capsule and client.capsule(arguments.capsule)
    found = [(one.get(), one.stats())] if one else list(all_stats(client))
    if arguments.json:
        print_json({capsule.id: stats.processes for capsule, stats in found})
    else:
        rows = (
            (capsule.name or capsule.id[:SHORT_ID], p.pid, span(p.cpu_ms / 1000), amount(p.memory_bytes), p.command)
            for capsule, stats in found
            for p in stats.processes
        )
        print_table(("CAPSULE", "PID", "CPU", "MEMORY", "COMMAND"), rows)


VERB = Verb(_declare, _ps, ["ps", "ps box"])
