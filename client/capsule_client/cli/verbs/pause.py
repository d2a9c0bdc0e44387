"""`capsule pause`: hold capsules' processes still."""

from ...blocking import Client
from ..output import for_each
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule("+")


def _pause(client: Client, arguments: Arguments) -> int:
    return for_each(arguments.capsule, lambda name: client.capsule(name).pause())


VERB = Verb(_declare, _pause, ["pause box"])
