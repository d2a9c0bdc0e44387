"""`capsule here`: run a command on this project with your own tools, and keep its changes for review."""

import contextlib
import os

from ...blocking import Capsule, Client
from ...wire.errors import CapsuleError
from .. import attached, new_capsule, overlays
from ..output import complain
from ..parser import Arguments, Parser, Verb
from ..project import visiting
from ..project.locating import PROJECT_MOUNT

SHELL = 'command -v "$SHELL" >/dev/null && exec "$SHELL"; command -v bash >/dev/null && exec bash; exec sh'


def _declare(parser: Parser) -> None:
    attached.declare(parser)
    new_capsule.declare(parser)
    visiting.declare(parser)
    parser.add_command(after_capsule=False)
    parser.usage = f"{parser.prog} [options] [[--] PROGRAM [ARGUMENT ...]]"


def _mention_changes(capsule: Capsule) -> None:
    with contextlib.suppress(CapsuleError):
        if count := overlays.count_work(capsule.review_changes(PROJECT_MOUNT, skip_ignored=True)):
            complain(
                f"{overlays.counted(count, 'change')} to review with `capsule diff`, and take with `capsule apply`"
            )


def _here(client: Client, given: Arguments) -> int:
    visit = visiting.Visit(client, given)
    arguments = visit.arguments
    if not arguments.words and arguments.command is None:
        arguments.command = SHELL
        arguments.interactive = True
    line = attached.command_line(arguments)
    arguments.tty |= os.isatty(0) and os.isatty(1) and not (arguments.no_input or arguments.json)
    options = attached.command_options(arguments)
    options["schedule"] = "immediate"
    options["directory"] = visit.directory
    options["user"] = arguments.user
    options["kill_leftovers"] = visit.asks_for_more
    with visit.entered() as capsule:
        options["variables"] = visit.variables
        status = attached.run(capsule, line, arguments, options)
    if os.isatty(2):
        _mention_changes(capsule)
    return status


VERB = Verb(_declare, _here, ["here", "here -- pytest", "here --allow example.com -p 3000:3000 -- npm run dev"])
