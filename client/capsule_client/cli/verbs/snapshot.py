"""`capsule snapshot`: make an image of a capsule's files."""

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("name", metavar="NAME", help="the new image's name")
    parser.add_json()


def _snapshot(client: Client, arguments: Arguments) -> None:
    image = client.capsule(arguments.capsule).snapshot(arguments.name)
    if arguments.json:
        print_json(image)
    else:
        print(image.digest)


VERB = Verb(_declare, _snapshot, ["snapshot box prepared"])
