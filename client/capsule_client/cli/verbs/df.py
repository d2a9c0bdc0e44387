"""`capsule df`: show what your things take on the disk."""

import msgspec

from ...blocking import Client
from ..output import print_json
from ..parser import Arguments, Parser, Verb
from ..tables import amount, print_table


def _df(client: Client, arguments: Arguments) -> None:
    shares = client.disk_usage()
    if arguments.json:
        print_json(shares)
    else:
        print_table(("KIND", "SIZE"), ((kind, amount(size)) for kind, size in msgspec.structs.asdict(shares).items()))


VERB = Verb(Parser.add_json, _df, ["df"])
