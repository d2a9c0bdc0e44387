"""`capsule history`: list a capsule's commands."""

import shlex

from ...blocking import Client
from ...wire.results import CapsuleProcessCommand
from ..output import print_json
from ..parser import Arguments, Parser, Verb
from ..tables import SHORT_ID, between, print_table


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_json()


def _line(entry: CapsuleProcessCommand) -> str:
    operation = "" if entry.operation_type == "Command" else entry.operation_type
    return " ".join(filter(None, (operation, entry.command, shlex.join(entry.arguments))))


def _history(client: Client, arguments: Arguments) -> None:
    entries = client.capsule(arguments.capsule).history()
    rows = ((e.id[:SHORT_ID], e.status, e.exit_code, between(e.date_started, e.date_ended), _line(e)) for e in entries)
    if arguments.json:
        print_json(entries)
    else:
        print_table(("ID", "STATUS", "EXIT", "TOOK", "COMMAND"), rows)


VERB = Verb(_declare, _history, ["history box"])
