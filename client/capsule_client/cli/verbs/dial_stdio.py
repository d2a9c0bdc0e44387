"""`capsule dial-stdio`: connect standard input and output to the daemon, for ssh://."""

import contextlib
import os
import socket
import threading

from ..._transport.dial import Dialer
from ...blocking import Client
from ..parser import Arguments, Parser, Verb

CHUNK = 256 * 1024


def start_passing(fd: int, connection: socket.socket) -> threading.Thread:
    """Start a thread that copies from a descriptor to a socket, and passes on the end of the input too."""

    def pass_on() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(fd, CHUNK):
                connection.sendall(data)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    thread = threading.Thread(target=pass_on, daemon=True)
    thread.start()
    return thread


def _declare(parser: Parser) -> None:
    parser.add_argument(
        "--stay", action="store_true", help="outlast the daemon, for a capsule that ends with its client"
    )


def _dial_stdio(client: Client, arguments: Arguments) -> None:
    dialer = Dialer(client.address)
    try:
        connection = dialer.dial()
    except OSError as error:
        raise dialer.explain(error) from None
    requests = start_passing(0, connection)
    answers = 0
    with contextlib.suppress(ConnectionResetError), open(1, "wb", closefd=False) as output:
        while data := connection.recv(CHUNK):
            output.write(data)
            output.flush()
            answers += data.count(b"\n")
    # Past the greeting and a start, the client only holds this connection, and a restart must not end it.
    if arguments.stay and answers >= 2:
        requests.join()


VERB = Verb(_declare, _dial_stdio, ["dial-stdio <requests.jsonl"])
