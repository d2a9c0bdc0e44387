"""`capsule checkpoint`: record, list or delete a capsule's checkpoints."""

from ...blocking import Client
from ..output import for_each, print_json
from ..parser import Arguments, Parser, Verb, by_action
from ..tables import amount, between, print_table


def _list(client: Client, arguments: Arguments) -> None:
    found = client.capsule(arguments.capsule).checkpoints()
    if arguments.json:
        print_json(found)
    else:
        rows = ((each.name, between(each.date_created), amount(each.copied_bytes)) for each in found)
        print_table(("NAME", "AGE", "COPIED"), rows)


def _declare(parser: Parser) -> None:
    add = parser.add_action
    make = add("create", "record its state", lambda c, a: c.capsule(a.capsule).checkpoint(a.name, replace=a.replace))
    listing = add("ls", "list them", _list)
    removal = add("rm", "delete some", lambda c, a: for_each(a.name, c.capsule(a.capsule).delete_checkpoint))
    for each in (make, listing, removal):
        each.add_capsule()
    make.add_argument("name", metavar="NAME")
    make.add_argument("--replace", action="store_true", help="drop any earlier one of this name")
    listing.add_json()
    removal.add_argument("name", metavar="NAME", nargs="+")


VERB = Verb(_declare, by_action, ["checkpoint create box clean", "checkpoint ls box"])
