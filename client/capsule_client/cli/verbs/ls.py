"""`capsule ls`: list capsules."""

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb
from ..tables import SHORT_ID, between, print_owned


def _declare(parser: Parser) -> None:
    add = parser.add_argument
    add("-a", "--all", action="store_true", help="also those that have ended")
    add("-q", "--quiet", action="store_true", help="print only their ids")
    parser.add_labels()
    parser.add_json()


def _ls(client: Client, arguments: Arguments) -> None:
    found = client.capsules(None if arguments.all else "Running", dict(arguments.label))
    if arguments.json:
        print_json(found)
    elif arguments.quiet:
        print("".join(f"{capsule.id}\n" for capsule in found), end="")
    else:
        rows = [
            (
                c.id[:SHORT_ID],
                c.name,
                c.image,
                "Paused" if c.paused else c.status,
                between(c.date_created),
                c.failure_details,
            )
            for c in found
        ]
        print_owned(("ID", "NAME", "IMAGE", "STATUS", "AGE", ""), rows, [c.owner for c in found])


VERB = Verb(_declare, _ls, ["ls", "ls --all --json"])
