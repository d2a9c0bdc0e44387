"""`capsule docker-api`: serve Docker's Engine API, with this user's rights."""

import contextlib
import os
import shlex
import signal
import socket
import stat
import subprocess
import tempfile
import threading
from collections.abc import Iterator

import anyio

from ..._exit_status import OWN_FAILURE
from ...blocking import Client
from ...client import AsyncClient
from ...docker_api.server import serve
from ...wire.errors import Conflict
from ..parser import Arguments, Parser, Verb

SYSTEMD_SOCKET = 3


def _declare(parser: Parser) -> None:
    parser.add_argument("--listen", metavar="PATH", help="the socket to make, unless a program is given")
    parser.add_command(after_capsule=False)


@contextlib.contextmanager
def _listening(path: str) -> Iterator[socket.socket]:
    """Make a socket that only this user can open, in the place of one that nobody serves."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise Conflict(f"another program serves {path}")
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            os.unlink(path)
    with socket.socket(socket.AF_UNIX) as listener:
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(path)
        try:
            listener.listen(1024)
            yield listener
        finally:
            os.unlink(path)


def _start_serving(client: Client, listener: socket.socket) -> threading.Thread:
    """Serve in a thread, where no signal's exception can land."""
    arguments = serve, AsyncClient(client.inner._session.dialer), listener.dup()
    (thread := threading.Thread(target=anyio.run, args=arguments, daemon=True)).start()
    return thread


def _run_with_socket(client: Client, argv: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="capsule-") as folder, _listening(f"{folder}/docker.sock") as listener:
        _start_serving(client, listener)
        variables = {
            key: value for key, value in os.environ.items() if key not in ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY")
        }
        with subprocess.Popen(argv, env=variables | {"DOCKER_HOST": f"unix://{folder}/docker.sock"}) as program:
            # The terminal sends it to the program too, which may need us while it tidies up.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    return program.returncode if program.returncode >= 0 else 128 - program.returncode


def _docker_api(client: Client, arguments: Arguments) -> int:
    is_activated = os.environ.get("LISTEN_PID") == str(os.getpid())
    if is_activated + bool(arguments.listen) + bool(arguments.words) != 1:
        arguments.parser.error("give either --listen or a program")
    client.info()
    if arguments.words:
        return _run_with_socket(client, arguments.words)
    with (
        socket.socket(fileno=SYSTEMD_SOCKET)
        if is_activated
        else _listening(os.path.abspath(arguments.listen)) as listener
    ):
        print(f"export DOCKER_HOST={shlex.quote(f'unix://{listener.getsockname()}')}", flush=True)
        thread = _start_serving(client, listener)
        # The kernel may give a signal to another thread. Its handler then runs only when this one wakes.
        while thread.is_alive():
            thread.join(1)
    return OWN_FAILURE


VERB = Verb(_declare, _docker_api, ["docker-api -- docker run --rm debian:12 id", "docker-api --listen docker.sock"])
