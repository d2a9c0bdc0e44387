"""`capsule volume`: list or delete volumes."""

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb, by_action
from ..tables import between, print_owned


def _list_volumes(client: Client, arguments: Arguments) -> None:
    found = client.volumes()
    rows = ((volume.name, between(volume.date_created)) for volume in found)
    if arguments.json:
        print_json(found)
    else:
        print_owned(("NAME", "AGE"), rows, [volume.owner for volume in found])


def _declare(parser: Parser) -> None:
    parser.add_action("ls", "list volumes", _list_volumes).add_json()
    parser.add_removal("volumes", Client.delete_volume)


VERB = Verb(_declare, by_action, ["volume ls", "volume rm cache"])
