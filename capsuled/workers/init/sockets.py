"""Making sockets in the capsule's network namespaces, for the daemon to use. Runs in the init, as the capsule's root.

Package operations have a second namespace, so that other commands cannot reach their sources.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

from ...link import init_messages as ops
from ...link.conventions import PROXY
from ...linux.descriptors import closing
from ...linux.network import raise_loopback
from ...linux.process import CLONE_NEWNET, setns, unshare
from ..serving import Handlers, Request


def _own_namespace() -> int:
    return os.open("/proc/self/ns/net", os.O_RDONLY)


class Sockets:
    """Keeps the network namespace of package operations, and hands out sockets of both."""

    def __init__(self, handlers: Handlers) -> None:
        self._package_namespace: int | None = None
        self._listeners: dict[bool, socket.socket] = {}
        handlers.add(ops.LISTEN, self._listen)
        handlers.add(ops.UNLISTEN, self._unlisten)
        handlers.add(ops.MAKE_SOCKET, self._socket)

    @contextlib.contextmanager
    def package_network(self) -> Iterator[None]:
        """Switch to the network namespace of package operations during the block. The first use creates it."""
        with closing(_own_namespace()) as own:
            try:
                if self._package_namespace is None:
                    unshare(CLONE_NEWNET)
                    raise_loopback()
                    self._package_namespace = _own_namespace()
                else:
                    setns(self._package_namespace, CLONE_NEWNET)
                yield
            finally:
                setns(own, CLONE_NEWNET)

    def _listen(self, request: Request[ops.Listen, None]) -> None:
        """Reply with a listening socket, which the init keeps too until `_unlisten`."""
        for_packages = request.fields["apart"]
        if for_packages not in self._listeners:
            with self.package_network() if for_packages else contextlib.nullcontext():
                self._listeners[for_packages] = socket.create_server(PROXY, backlog=1024)
        request.reply(fds=[self._listeners[for_packages].fileno()])

    def _unlisten(self, request: Request[ops.Listen, None]) -> None:
        if listener := self._listeners.pop(request.fields["apart"], None):
            listener.close()

    def _socket(self, request: Request[ops.MakeSocket, None]) -> None:
        """Reply with a new socket, through which the daemon can connect to a port inside."""
        with socket.socket(request.fields["family"]) as made:
            request.reply(fds=[made.fileno()])
