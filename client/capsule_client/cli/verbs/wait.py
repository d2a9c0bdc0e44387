"""`capsule wait`: wait until capsules have ended."""

from ...blocking import Client
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule("+")


def _wait(client: Client, arguments: Arguments) -> int:
    statuses = []
    for name in arguments.capsule:
        ended = client.capsule(name).wait()
        print(ended.status, flush=True)
        statuses.append((ended.service and ended.service.exit_status) or int(ended.status != "Finished"))
    return max(statuses)


VERB = Verb(_declare, _wait, ["wait box"])
