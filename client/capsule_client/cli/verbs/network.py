"""`capsule network`: set what a capsule may reach."""

from ...blocking import Client
from ...wire.settings import Network
from .. import values
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument(
        "allow", metavar="HOST[:PORT]", nargs="*", help="the whole new allowlist; with none, no network"
    )
    parser.add_argument(
        "--join",
        metavar="NETWORK[:ALIAS,...]",
        type=values.membership,
        action="append",
        default=[],
        help="a private network to be on; it leaves all others",
    )


def _network(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    capsule.set_network(Network("allowlist" if arguments.allow else "none", arguments.allow, arguments.join))


VERB = Verb(
    _declare, _network, ["network box example.com '*.example.org:8443'", "network box --join task:db", "network box"]
)
