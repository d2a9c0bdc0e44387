"""`capsule audit`: list who ran what in a capsule."""

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb
from ..tables import SHORT_ID, print_table


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_json()


def _audit(client: Client, arguments: Arguments) -> None:
    entries = client.capsule(arguments.capsule).audit()
    rows = (
        (e.audit_id[:SHORT_ID], e.date[:19] + "Z", e.caller_uid, e.user, e.decision, e.end_reason, e.descriptor)
        for e in entries
    )
    headers = ("ID", "DATE", "CALLER", "USER", "DECISION", "END", "COMMAND")
    if arguments.json:
        print_json(entries)
    else:
        print_table(headers, rows)


VERB = Verb(_declare, _audit, ["audit box", "audit --json box"])
