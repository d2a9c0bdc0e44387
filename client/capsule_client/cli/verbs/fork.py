"""`capsule fork`: start copies of a capsule and print their ids."""

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("-n", "--count", type=int, default=1, help="how many")
    parser.add_argument("--checkpoint", metavar="NAME", help="start them from this checkpoint")
    parser.add_json()


def _fork(client: Client, arguments: Arguments) -> None:
    forks = client.capsule(arguments.capsule).fork(arguments.count, checkpoint=arguments.checkpoint)
    if arguments.json:
        print_json([fork.get() for fork in forks])
    else:
        print(*(fork.id for fork in forks), sep="\n")


VERB = Verb(_declare, _fork, ["fork -n 8 box"])
