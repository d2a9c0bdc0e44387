"""`capsule net`: make, list or delete private networks."""

from ...blocking import Client
from .. import values
from ..output import print_json
from ..parser import Arguments, Parser, Verb, by_action
from ..tables import between, print_owned


def _create_network(client: Client, arguments: Arguments) -> None:
    client.create_network(arguments.name, dict(arguments.label))


def _list_networks(client: Client, arguments: Arguments) -> None:
    found = client.networks(dict(arguments.label))
    rows = (
        (each.name, len(each.members), "yes" if each.is_kept else "no", between(each.date_created)) for each in found
    )
    if arguments.json:
        print_json(found)
    else:
        print_owned(("NAME", "MEMBERS", "KEPT", "AGE"), rows, [each.owner for each in found])


def _declare(parser: Parser) -> None:
    create = parser.add_action("create", "make a network that stays until it is deleted", _create_network)
    create.add_argument("name", metavar="NAME")
    listing = parser.add_action("ls", "list networks", _list_networks)
    listing.add_json()
    for each, help in ((create, "for `net ls --label`"), (listing, "only those with this label")):
        each.add_argument(
            "-l", "--label", metavar="KEY=VALUE", type=values.label, action="append", default=[], help=help
        )
    parser.add_removal("networks", Client.delete_network)


VERB = Verb(_declare, by_action, ["net create task -l run=7", "net ls", "net rm task"])
