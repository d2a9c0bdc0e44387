"""`capsule port`: reach a capsule's port from the host."""

from ...blocking import Client
from ...wire.capsules import ForwardedPort
from .. import values
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("port", metavar="[HOST_PORT:]PORT", type=values.port, nargs="?", help="with none, list them")
    parser.add_json()


def _list(ports: list[ForwardedPort], *, as_json: bool) -> None:
    if as_json:
        print_json(ports)
    else:
        print("".join(f"{each.port} -> {each.host}:{each.host_port}\n" for each in ports), end="")


def _port(client: Client, arguments: Arguments) -> None:
    if arguments.port is None:
        _list(client.capsule(arguments.capsule).get().ports, as_json=arguments.json)
        return
    address = client.capsule(arguments.capsule).forward_port(*arguments.port)
    if arguments.json:
        print_json(address)
    else:
        print(f"{address.host}:{address.port}")


VERB = Verb(_declare, _port, ["port box 8000", "port box 8080:8000"])
