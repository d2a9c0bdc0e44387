"""`capsule user`: add or remove a capsule's users."""

import sys

from ...blocking import Client
from ..parser import Arguments, Parser, Verb, by_action


def _add_user(client: Client, arguments: Arguments) -> None:
    entry = client.capsule(arguments.capsule).add_user(arguments.name, arguments.sudo_as)
    print(entry.output_error, end="", file=sys.stderr)


def _declare(parser: Parser) -> None:
    add = parser.add_action("add", "add a user, or let one use sudo", _add_user)
    remove = parser.add_action("rm", "remove a user", lambda client, a: client.capsule(a.capsule).remove_user(a.name))
    for each in (add, remove):
        each.add_capsule()
        each.add_argument("name", metavar="NAME")
    add.add_argument("--sudo-as", metavar="USER", action="append", default=[], help="whom it may act as")


VERB = Verb(_declare, by_action, ["user add box builder", "user add box capsule --sudo-as root"])
