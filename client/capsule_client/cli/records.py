"""`history`, `logs`, `cancel` and `audit`."""

import shlex
import sys

from ..blocking import Client, Command
from ..wire.commands import Read
from ..wire.errors import NotFound
from ..wire.results import CapsuleProcessCommand
from .display import SHORT_ID, between, print_table
from .verb import Arguments, Parser, Verb, for_each, print_json


def _declare_listing(parser: Parser) -> None:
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


def _declare_logs(parser: Parser) -> None:
    parser.add_argument("id", metavar="COMMAND", help="a command's id, the start of one, or a capsule for its newest")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the command ends")


def _find_command(client: Client, key: str) -> Command:
    try:
        entries = [entry for entry in client.capsule(key).get().commands if entry.operation_type != "Terminate"]
    except NotFound:
        return client.command(key)
    if not entries:
        raise NotFound(f"capsule {key} has run no command")
    return client.command(entries[-1].id)


def _logs(client: Client, arguments: Arguments) -> None:
    command = _find_command(client, arguments.id)
    copy_output(command, sys.maxsize if arguments.follow else client.call(Read(command.id, length=0)).total_bytes)


def copy_output(command: Command, end: int) -> None:
    for chunk in command.chunks() if end else ():
        stream = (sys.stdout if chunk.channel == "stdout" else sys.stderr).buffer
        stream.write(chunk.data)
        stream.flush()
        if chunk.offset + len(chunk.data) >= end:
            break


def _declare_cancel(parser: Parser) -> None:
    parser.add_argument("id", metavar="COMMAND", nargs="+", help="a command's id, or the start of one")


HISTORY = Verb(_declare_listing, _history, ["history box"])
AUDIT = Verb(_declare_listing, _audit, ["audit box", "audit --json box"])
LOGS = Verb(_declare_logs, _logs, ["logs -f box", "logs 3f2b8c1e"])
CANCEL = Verb(
    _declare_cancel,
    lambda client, arguments: for_each(arguments.id, lambda id: client.command(id).cancel()),
    ["cancel 3f2b8c1e"],
)
