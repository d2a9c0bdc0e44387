"""`capsule rm`: end capsules and remove all that they left."""

from ...blocking import Client
from ..output import for_each
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule("+")


def _rm(client: Client, arguments: Arguments) -> int:
    return for_each(arguments.capsule, lambda name: client.capsule(name).delete())


VERB = Verb(_declare, _rm, ["rm box", "rm $(capsule ls -aq)"])
