"""The listening socket."""

import contextlib
import os
import socket
import stat
from typing import NoReturn

import structlog
import trio

from capsule_client.unix import short_address
from capsule_client.wire.errors import LimitExceeded

from ..base.config import StartupError
from . import handlers  # noqa: F401 - importing them fills the method table
from .connection import Connection
from .context import Context, Parts
from .failures import failure
from .peer import identify, refusal
from .stream import Stream

log = structlog.get_logger()
FIRST_ACTIVATED_FD = 3


def activated_socket() -> socket.socket | None:
    """Return the socket that systemd has opened for us, if it has."""
    if os.environ.pop("LISTEN_PID", None) != str(os.getpid()):
        return None
    os.set_inheritable(FIRST_ACTIVATED_FD, False)
    return socket.socket(fileno=FIRST_ACTIVATED_FD)


def _remove_if_stale(path: str, address: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise StartupError(f"{path} exists and is not a socket; choose another --socket")
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
            probe.connect(address)
            raise StartupError(f"another daemon listens on {path}; stop it or choose another --socket")
        os.unlink(path)


def open_socket(path: str) -> socket.socket:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with short_address(path) as address:
        _remove_if_stale(path, address)
        listener.bind(address)
    os.chmod(path, 0o600)
    listener.listen(4096)
    return listener


class Server:
    def __init__(self, parts: Parts, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._parts = parts
        self.last_use = trio.current_time()
        self._accepting = trio.CancelScope()

    def close(self) -> None:
        self._accepting.cancel()

    async def serve(self) -> None:
        with self._accepting:
            await self._accept_all()

    async def _accept_all(self) -> NoReturn:
        while True:
            await trio.lowlevel.wait_readable(self._listener)
            try:
                self._parts.tasks.start(self._serve_connection, self._listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError as error:
                log.error("cannot accept a connection", error=error.strerror)
                await trio.sleep(0.1)

    async def _serve_connection(self, connection: socket.socket) -> None:
        parts = self._parts
        with contextlib.closing(Stream(parts.tasks.watcher, connection)) as stream:
            caller = identify(connection)
            try:
                parts.quotas.check(caller.uid, "connections")
            except LimitExceeded as error:
                stream.send(failure(None, error) + b"\n")
                return
            refused = refusal(caller, parts.factory.ids)
            parts.quotas.add(caller.uid, "connections")
            try:
                await Connection(Context(parts, caller, stream), refused).serve()
            finally:
                parts.quotas.add(caller.uid, "connections", -1)
                self.last_use = trio.current_time()
