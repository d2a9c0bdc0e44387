"""`capsule network`: set what a capsule may reach."""

from ...blocking import Client
from ...wire.settings import Network
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument(
        "allow", metavar="HOST[:PORT]", nargs="*", help="the whole new allowlist; with none, no network"
    )


def _network(client: Client, arguments: Arguments) -> None:
    client.capsule(arguments.capsule).set_network(Network("allowlist" if arguments.allow else "none", arguments.allow))


VERB = Verb(_declare, _network, ["network box example.com '*.example.org:8443'", "network box"])
