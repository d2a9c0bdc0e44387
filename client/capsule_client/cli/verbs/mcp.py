"""`capsule mcp`: serve a capsule to a model, over MCP on standard input and output."""

import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from typing import Any

from ...blocking import Capsule, Client
from ...wire.errors import CapsuleError
from .. import new_capsule, overlays, values
from ..parser import Arguments, Parser, Verb
from ..project import visiting
from .dial_stdio import start_passing

PARTING_SECONDS = 5


def _declare(parser: Parser) -> None:
    parser.add_environment()
    new_capsule.declare(parser)
    visiting.declare(parser)
    parser.add_argument("--here", action="store_true", help="serve this project's capsule, as `capsule here` has it")
    parser.add_argument("--attach", metavar="CAPSULE", help="serve this capsule, and leave it running afterwards")
    parser.add_argument("--max-output", metavar="SIZE", type=values.size, default=16384, help="in one answer (16K)")


def _end_input_on_signals() -> None:
    """Make a signal end our standard input, which is all that stops the server's reading thread."""
    ours, theirs = socket.socketpair()
    start_passing(os.dup(0), ours)
    with theirs:
        os.dup2(theirs.fileno(), 0)

    def end(*_: object) -> None:
        ours.shutdown(socket.SHUT_WR)
        # It may be stuck on output that nobody reads. A capsule of ours ends with us.
        signal.alarm(PARTING_SECONDS)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, end)


@contextlib.contextmanager
def _capsule_to_serve(client: Client, arguments: Arguments) -> Iterator[tuple[Capsule, dict[str, Any]]]:
    """Provide the capsule, and how its tools are to run. A new one is deleted afterwards, unless it holds work."""
    if arguments.here:
        visit = visiting.Visit(client, arguments)
        with visit.entered() as capsule:
            options = {"variables": visit.variables, "directory": visit.directory, "user": visit.arguments.user}
            yield capsule, {"options": options, "syncs": True}
    elif arguments.attach:
        yield client.capsule(arguments.attach), {}
    else:
        capsule = new_capsule.start_capsule(
            client, arguments, new_capsule.start_options(arguments) | {"ends_with_client": True}
        )
        try:
            yield capsule, {}
        finally:
            capsule.terminate()
            if not overlays.offer_changes(capsule):
                capsule.delete()


def _mcp(client: Client, arguments: Arguments) -> None:
    try:
        from ...integrations.mcp import Setting, serve
    except ImportError as error:
        raise CapsuleError(f"{error}; install capsuled with its extra, as `pip install '.[mcp]'`") from None
    if arguments.attach if arguments.here else arguments.hide or arguments.show:
        arguments.parser.error("--hide and --show need --here, which --attach excludes")
    with _capsule_to_serve(client, arguments) as (capsule, setting):
        try:
            _end_input_on_signals()
            id = capsule.get().id
            serve(client.address or None, id, arguments.max_output, Setting(**setting))
        finally:
            signal.alarm(0)


VERB = Verb(_declare, _mcp, ["mcp --here", "mcp -v .:/src:overlay -w /src --allow example.com", "mcp --attach box"])
