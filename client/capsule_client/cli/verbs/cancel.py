"""`capsule cancel`: stop commands and all that they started."""

from ...blocking import Client
from ..output import for_each
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_argument("id", metavar="COMMAND", nargs="+", help="a command's id, or the start of one")


def _cancel(client: Client, arguments: Arguments) -> int:
    return for_each(arguments.id, lambda id: client.command(id).cancel())


VERB = Verb(_declare, _cancel, ["cancel 3f2b8c1e"])
