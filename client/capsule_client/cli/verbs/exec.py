"""`capsule exec`: run a command in a capsule."""

import _thread
import contextlib
import os
import time
from typing import cast

from ..._transport.requests import new_id
from ..._transport.streams import CHUNK
from ...blocking import Capsule, Client
from ...options import CommandLine, CommandOptions, SpawnOptions
from ...wire.errors import CapsuleError
from .. import attached
from ..output import complain, print_json
from ..parser import Arguments, Parser, Verb

PATIENCE_SECONDS = 1


def _declare(parser: Parser) -> None:
    attached.declare(parser)
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="run it in the background and print its id; input needs -i")
    add("--shell", metavar="NAME", help="carry directory, variables and functions over from commands of this name")
    add("--schedule", choices=["sequential", "async", "immediate"], help="its place in the capsule's queue")
    parser.add_command(after_capsule=True)


def _detach(capsule: Capsule, line: CommandLine, arguments: Arguments, options: CommandOptions) -> int:
    """Start the command in the background, pass on piped input if asked to, and print its id."""
    source = attached.standard_input(arguments) if arguments.interactive and not os.isatty(0) else None
    command = capsule.spawn(line, **cast(SpawnOptions, {**options, "input": source is not None}))
    result = command.describe().result
    if result.status in ("spawn_failed", "blocked"):
        complain(result.stderr.strip())
        return attached.report_end(capsule, result)
    if source:
        while data := source.read(CHUNK):
            command.write(data)
        command.write(close=True)
    if arguments.json:
        print_json(result)
    else:
        print(command.id)
    return 0


def _explain_waiting(capsule: Capsule, id: str) -> None:
    """Say what a command is waiting for, if it has not started in a moment."""
    time.sleep(PATIENCE_SECONDS)
    with contextlib.suppress(CapsuleError):
        found = capsule.get()
        is_queued = capsule.get_command(id, 0).date_started is None
        running = [each for each in found.commands if each.date_started and not (each.date_ended or each.is_async)]
        if found.paused:
            complain("waiting, since the capsule is paused; `capsule resume` lets it go on")
        elif is_queued and running:
            words = " ".join([running[0].command, *running[0].arguments])[:80]
            complain(f"waiting behind {running[0].id[:8]} ({words}); --schedule immediate does not wait")


def execute(client: Client, arguments: Arguments) -> int:
    """Run the command in an existing capsule, attached or in the background."""
    line = attached.command_line(arguments)
    options = attached.command_options(arguments)
    capsule = client.capsule(arguments.capsule)
    options["variables"] = {**options["variables"], **dict(arguments.env)}
    options["directory"] = arguments.workdir
    options["user"] = arguments.user
    options["shell"] = arguments.shell
    # A person at a terminal should neither wait for the queue nor hold it up.
    options["schedule"] = arguments.schedule or ("immediate" if arguments.tty else None)
    if arguments.detach:
        return _detach(capsule, line, arguments, options)
    options["id"] = new_id()
    # Over ssh a second connection could ask for a password. Importing `threading` would slow every call.
    if not client.inner._session.dialer.is_remote:
        _thread.start_new_thread(_explain_waiting, (capsule, options["id"]))
    return attached.run(capsule, line, arguments, options)


VERB = Verb(_declare, execute, ["exec box -- git status", "exec -it box python3", "exec -d box -c 'npm start'"])
