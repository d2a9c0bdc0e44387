"""`capsule mcp`: serve a capsule to a model, over MCP on standard input and output."""

import os
import signal
import socket

from ...blocking import Client
from ...wire.errors import CapsuleError
from .. import new_capsule, overlays, values
from ..parser import Arguments, Parser, Verb
from .dial_stdio import start_passing

PARTING_SECONDS = 5


def _declare(parser: Parser) -> None:
    parser.add_environment()
    new_capsule.declare(parser)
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


def _mcp(client: Client, arguments: Arguments) -> None:
    try:
        from ...integrations.mcp import serve
    except ImportError as error:
        raise CapsuleError(f"{error}; install capsuled with its extra, as `pip install '.[mcp]'`") from None
    options = new_capsule.start_options(arguments)
    options["ends_with_client"] = True
    capsule = (
        client.capsule(arguments.attach) if arguments.attach else new_capsule.start_capsule(client, arguments, options)
    )
    try:
        _end_input_on_signals()
        serve(client.address or None, capsule.get().id, arguments.max_output)
    finally:
        signal.alarm(0)
        if not arguments.attach:
            capsule.terminate()
            if not overlays.offer_changes(capsule):
                capsule.delete()


VERB = Verb(_declare, _mcp, ["mcp -v .:/src:overlay -w /src --allow example.com", "mcp --attach box"])
