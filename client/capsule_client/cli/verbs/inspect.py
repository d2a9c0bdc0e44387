"""`capsule inspect`: print a capsule as JSON."""

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _inspect(client: Client, arguments: Arguments) -> None:
    print_json(client.capsule(arguments.capsule).get())


VERB = Verb(Parser.add_capsule, _inspect, ["inspect box"])
