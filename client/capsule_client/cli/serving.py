"""`dial-stdio` and `mcp`, which speak a protocol on standard input and output."""

import contextlib
import os
import signal
import socket
import threading

from .._transport.dial import Dialer
from ..blocking import Client
from ..wire.errors import CapsuleError
from . import settings, values
from .running import offer_changes
from .verb import Arguments, Parser, Verb

CHUNK = 256 * 1024
PARTING_SECONDS = 5


def _start_passing(fd: int, connection: socket.socket) -> threading.Thread:
    def pass_on() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(fd, CHUNK):
                connection.sendall(data)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    thread = threading.Thread(target=pass_on, daemon=True)
    thread.start()
    return thread


def _declare_dial_stdio(parser: Parser) -> None:
    parser.add_argument(
        "--stay", action="store_true", help="outlast the daemon, for a capsule that ends with its client"
    )


def _dial_stdio(client: Client, arguments: Arguments) -> None:
    dialer = Dialer(client.address)
    try:
        connection = dialer.dial()
    except OSError as error:
        raise dialer.explain(error) from None
    requests = _start_passing(0, connection)
    answers = 0
    with contextlib.suppress(ConnectionResetError), open(1, "wb", closefd=False) as output:
        while data := connection.recv(CHUNK):
            output.write(data)
            output.flush()
            answers += data.count(b"\n")
    # Past the greeting and a start, the client only holds this connection, and a restart must not end it.
    if arguments.stay and answers >= 2:
        requests.join()


def _declare_mcp(parser: Parser) -> None:
    settings.declare_environment(parser)
    settings.declare_capsule(parser)
    parser.add_argument("--attach", metavar="CAPSULE", help="serve this capsule, and leave it running afterwards")
    parser.add_argument("--max-output", metavar="SIZE", type=values.size, default=16384, help="in one answer (16K)")


def _end_input_on_signals() -> None:
    """The server reads in a thread that only the end of its input stops."""
    ours, theirs = socket.socketpair()
    _start_passing(os.dup(0), ours)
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
        from ..integrations.mcp import serve
    except ImportError as error:
        raise CapsuleError(f"{error}; install capsuled with its extra, as `pip install '.[mcp]'`") from None
    options = settings.start_options(arguments)
    options["ends_with_client"] = True
    capsule = (
        client.capsule(arguments.attach) if arguments.attach else settings.start_capsule(client, arguments, options)
    )
    try:
        _end_input_on_signals()
        serve(client.address or None, capsule.get().id, arguments.max_output)
    finally:
        signal.alarm(0)
        if not arguments.attach:
            capsule.terminate()
            if not offer_changes(capsule):
                capsule.delete()


DIAL_STDIO = Verb(_declare_dial_stdio, _dial_stdio, ["dial-stdio <requests.jsonl"])
MCP = Verb(_declare_mcp, _mcp, ["mcp -v .:/src:overlay -w /src --allow example.com", "mcp --attach box"])
