"""Sockets in the capsule's network namespace, for the daemon to use, and the namespace of package operations."""

import contextlib
import os
import socket
from collections.abc import Iterator

from capsule_client.wire.descriptors import closing

from ...link.conventions import PROXY
from ...linux.network import raise_loopback
from ...linux.process import CLONE_NEWNET, setns, unshare
from ..serving import Handler, Request


def _own_namespace() -> int:
    return os.open("/proc/self/ns/net", os.O_RDONLY)


class Sockets:
    def __init__(self) -> None:
        self._apart: int | None = None
        self._listeners: dict[bool, socket.socket] = {}
        self.handlers: dict[str, Handler] = {"listen": self._listen, "unlisten": self._unlisten, "socket": self._socket}

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """What is made in the block belongs to the package operations' namespace."""
        with closing(_own_namespace()) as home:
            try:
                if self._apart is None:
                    unshare(CLONE_NEWNET)
                    raise_loopback()
                    self._apart = _own_namespace()
                else:
                    setns(self._apart, CLONE_NEWNET)
                yield
            finally:
                setns(home, CLONE_NEWNET)

    def _listen(self, request: Request) -> None:
        """The proxy's socket. We keep it, so that connections wait for a daemon that is restarting."""
        apart = request["apart"]
        if apart not in self._listeners:
            with self.apart() if apart else contextlib.nullcontext():
                self._listeners[apart] = socket.create_server(PROXY, backlog=1024)
        request.reply(fds=[self._listeners[apart].fileno()])

    def _unlisten(self, request: Request) -> None:
        if listener := self._listeners.pop(request["apart"], None):
            listener.close()

    def _socket(self, request: Request) -> None:
        with socket.socket(request["family"]) as made:
            request.reply(fds=[made.fileno()])
