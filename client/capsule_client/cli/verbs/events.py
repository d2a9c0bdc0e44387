"""`capsule events`: follow what happens to capsules and commands."""

import msgspec

from ...blocking import Client
from ..parser import Arguments, Parser, Verb
from ..tables import SHORT_ID


def _declare(parser: Parser) -> None:
    add = parser.add_argument
    add("--after", metavar="CURSOR", type=int, help="start after this event, or with 0 at the oldest; by default, now")
    add("--no-follow", action="store_true", help="end at the present")
    add("--json", action="store_true", help="print a line of JSON for each")


def _events(client: Client, arguments: Arguments) -> None:
    for event in client.events(arguments.after, follow=not arguments.no_follow):
        capsule, command = event.capsule_name or event.capsule_id[:SHORT_ID], (event.command_id or "")[:SHORT_ID]
        words = event.cursor, event.date, capsule, event.kind, command or None, event.outcome, event.exit_code
        line = " ".join(str(word) for word in words if word is not None)
        print(msgspec.json.encode(event).decode() if arguments.json else line, flush=True)


VERB = Verb(_declare, _events, ["events", "events --after 0 --no-follow --json"])
