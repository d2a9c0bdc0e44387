"""The sockets at which the daemon takes what a network namespace sends. The init keeps them through a restart."""

import contextlib
import errno
import os
import socket
from collections.abc import Awaitable, Callable

import trio

from capsule_client.wire.errors import Conflict, RpcError

from ..link import init_messages
from ..link import network_messages as messages
from ..linux.descriptors import closing, memfd_create
from ..sandbox.sandbox import Sandbox
from .allowlist import Destination
from .relay import serve_connections
from .resident import Resident
from .site import Site

# A capsule's two namespaces, by the keys under which their sockets are held.
OWN = "outlet"
PACKAGES = "package-outlet"


async def _socket_inside(sandbox: Sandbox, key: str) -> int:
    if key == OWN:
        return (await sandbox.channel.call(init_messages.MAKE_SOCKET, {"family": socket.AF_INET.value})).fds[0]
    return (await sandbox.channel.call(init_messages.LISTEN, {"apart": True})).fds[0]


async def wire(wirer: Resident, sandbox: Sandbox, key: str = OWN, *, everything: bool = True) -> None:
    """Lead a namespace's traffic to new sockets, and leave those in `sandbox.held` with a file for its names."""
    with closing(await _socket_inside(sandbox, key)) as fd:
        fds = [*(await wirer.call(messages.WIRE, {"everything": everything}, fds=[fd])).fds, memfd_create("names")]
    sandbox.hold(key, *fds)
    sandbox.keep(key, fds)


async def unwire(wirer: Resident, sandbox: Sandbox, key: str) -> None:
    with closing(await _socket_inside(sandbox, key)) as fd:
        await wirer.call(messages.UNWIRE, {}, fds=[fd])


class LoopbackPorts:
    """Ports of a capsule's loopback that lead to the same ports of the host's."""

    def __init__(
        self, site: Site, wirer: Resident, key: str, handle: Callable[[Destination, trio.SocketStream], Awaitable[None]]
    ) -> None:
        self._site = site
        self._wirer = wirer
        self._prefix = f"{key} loopback "
        self._handle = handle
        # By the address inside: the entry of the allowlist that it stands for, and the scope of its task.
        self._wanted: dict[Destination, Destination] = {}
        self._serving: dict[Destination, trio.CancelScope] = {}
        self._kept: dict[Destination, int] = {}
        held = site.sandbox.held
        for name in [name for name in held if name.startswith(self._prefix)]:
            address, port = name.removeprefix(self._prefix).split()
            self._kept[Destination(address, int(port))] = held.pop(name)[0]

    async def set(self, wanted: dict[Destination, Destination], inside: int) -> None:
        """Listen at exactly these addresses, in the namespace of the socket `inside`."""
        # The new ones come first, so that no old one is lost if that fails.
        for address in [each for each in wanted if each not in self._serving]:
            fd = self._kept.pop(address, None) or await self._listen(address, inside)
            if fd is not None:
                self._wanted[address] = wanted[address]
                self._serve(address, fd)
        self._wanted = wanted
        for address in [each for each in (*self._serving, *self._kept) if each not in wanted]:
            self._stop(address)
            self._site.sandbox.drop(f"{self._prefix}{address.host} {address.port}")

    async def _listen(self, address: Destination, inside: int) -> int | None:
        fields: messages.ListenInside = {"address": address.host, "port": address.port or 0}
        try:
            (fd,) = (await self._wirer.call(messages.LISTEN_INSIDE, fields, fds=[inside])).fds
        except RpcError as error:
            if error.errno == errno.errorcode[errno.EADDRINUSE]:
                message = f"a server in the capsule listens on port {address.port}, so that cannot lead to the host's"
                raise Conflict(message, field="network.allow") from None
            # The host may have no IPv6.
            if ":" in address.host:
                return None
            raise
        self._site.sandbox.hold(f"{self._prefix}{address.host} {address.port}", fd)
        return fd

    def _serve(self, address: Destination, fd: int) -> None:
        async def handle(stream: trio.SocketStream) -> None:
            with contextlib.suppress(KeyError):
                await self._handle(self._wanted[address], stream)

        listener = trio.socket.socket(fileno=fd)
        self._serving[address] = self._site.tasks.start_cancellable(serve_connections, listener, handle)

    def _stop(self, address: Destination) -> None:
        if address in self._kept:
            os.close(self._kept.pop(address))
        else:
            self._serving.pop(address).cancel()

    def close(self) -> None:
        for address in [*self._serving, *self._kept]:
            self._stop(address)
