"""`capsule port`: reach a capsule's port from the host."""

from ...blocking import Client
from .. import values
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("port", metavar="[HOST_PORT:]PORT", type=values.port)
    parser.add_json()


def _port(client: Client, arguments: Arguments) -> None:
    address = client.capsule(arguments.capsule).forward_port(*arguments.port)
    if arguments.json:
        print_json(address)
    else:
        print(f"{address.host}:{address.port}")


VERB = Verb(_declare, _port, ["port box 8000", "port box 8080:8000"])
