"""`capsule logs`: print a command's output."""

import sys

from ...blocking import Client, Command
from ...wire.commands import Read
from ...wire.errors import NotFound
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_argument("id", metavar="COMMAND", help="a command's id, the start of one, or a capsule for its newest")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the command ends")


def _find_command(client: Client, key: str) -> Command:
    """Return the newest command of the capsule that `key` names, or else the command that it names."""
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
    """Copy a command's output to our own streams, until it ends or passes the offset `end`."""
    if end == 0:
        return
    for chunk in command.chunks():
        stream = (sys.stdout if chunk.channel == "stdout" else sys.stderr).buffer
        stream.write(chunk.data)
        stream.flush()
        if chunk.offset + len(chunk.data) >= end:
            break


VERB = Verb(_declare, _logs, ["logs -f box", "logs 3f2b8c1e"])
