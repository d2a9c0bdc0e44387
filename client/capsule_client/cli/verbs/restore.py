"""`capsule restore`: bring a capsule back to a checkpoint."""

from ...blocking import Client
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("name", metavar="CHECKPOINT")


def _restore(client: Client, arguments: Arguments) -> None:
    client.capsule(arguments.capsule).restore(arguments.name)


VERB = Verb(_declare, _restore, ["restore box clean"])
