"""The one way out of a network namespace: the daemon takes each connection, checks it, and dials for it."""

import contextlib
import socket
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import trio

from ..link.conventions import RESOLVER
from ..sandbox.channel import LinkClosed
from .allowlist import Allowlist, Destination, is_loopback, is_name
from .connection_log import ConnectionLog
from .dialling import Dialled, Dialler, OutOfReach, Reach, is_within
from .name_table import NameTable, is_named_address
from .relay import relay, reset_on_close, serve_connections
from .resolver import Resolver, Verdict
from .services import Services
from .site import Site
from .upstream import Unreachable
from .wiring import LoopbackPorts, unwire, wire

SO_ORIGINAL_DST = 80
NOT_LISTED = "it is not on the allowlist"
NOT_PUBLIC = "it is private, and so must be allowed by its very name"


class Rules(NamedTuple):
    """What may pass an outlet."""

    allowlist: Allowlist
    # The names of the secrets that are filled in for each destination.
    secrets: Mapping[Destination, frozenset[str]] = {}
    # Finds a name's addresses on the capsule's private networks, if it is on any.
    neighbours: Callable[[str], list[str]] | None = None
    # In the mode `full`, only the hosts of secrets are reached this way, and other names are looked up outside.
    is_full: bool = False

    def reach(self, destination: Destination) -> Reach | None:
        """Say at which addresses a destination may be reached, if at any."""
        if self.allowlist.permits(destination, is_public=False):
            return "any"
        if self.allowlist.permits(destination, is_public=True):
            return "public"
        return "outside" if self.is_full and self.allowlist.lists_host(destination.host) else None


class Open(NamedTuple):
    """A connection that is being carried."""

    destination: Destination
    address: str | None
    secrets: frozenset[str]


class Outlet:
    """Serves one wired namespace of a capsule."""

    def __init__(self, site: Site, services: Services, log: ConnectionLog, key: str) -> None:
        """Take over the sockets in `sandbox.held`, if a spare or an earlier daemon has left any. `set` serves them."""
        self._site = site
        self._services = services
        self._log = log
        self._key = key
        self._rules = Rules(Allowlist([]))
        self._dialler = Dialler(services.upstream, site.socket_owner)
        self._resolver = Resolver(services.gateways.of(site.owner), self._dialler, self._judge)
        self._loopback = LoopbackPorts(site, services.wirer, key, self._carry)
        self._open: dict[trio.CancelScope, Open] = {}
        self._serving: trio.CancelScope | None = None
        self._sockets: list[trio.socket.SocketType] = []
        self._take_sockets()

    def _take_sockets(self) -> None:
        if fds := self._site.sandbox.held.pop(self._key, None):
            self._sockets = [trio.socket.socket(fileno=fd) for fd in fds[:2]]
            self._names = NameTable(fds[2])

    @property
    def is_wired(self) -> bool:
        return bool(self._sockets)

    @property
    def inside(self) -> int:
        """A socket of the namespace, by which the wirer finds it."""
        return self._sockets[0].fileno()

    async def set(self, rules: Rules) -> None:
        """Serve by these rules from now on, and cut the connections that they do not allow."""
        if not self.is_wired:
            await wire(self._services.wirer, self._site.sandbox, self._key, everything=not rules.is_full)
            self._take_sockets()
        self._set_rules(rules)
        if self._serving is None:
            self._stopped = trio.Event()
            self._serving = self._site.tasks.start_cancellable(
                self._serve, self._sockets[0], self._sockets[1], self._stopped
            )
        await self._loopback.set(rules.allowlist.on_loopback(), self.inside)

    async def _serve(
        self, listener: trio.socket.SocketType, queries: trio.socket.SocketType, stopped: trio.Event
    ) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve_connections, listener, self._take)
                nursery.start_soon(self._resolver.serve_datagrams, queries)
        finally:
            stopped.set()

    def _set_rules(self, rules: Rules) -> None:
        self._rules = rules
        for scope, connection in self._open.items():
            if not self._still_allows(connection):
                scope.cancel()

    def _still_allows(self, connection: Open) -> bool:
        destination, address, secrets = connection
        reach = self._rules.reach(destination)
        is_reached = reach is not None and (address is None or is_within(reach, address))
        return is_reached and secrets == self._rules.secrets.get(destination, frozenset())

    async def remove(self) -> None:
        """Leave the namespace as if it had never had a network."""
        if self.is_wired:
            await self.set(Rules(Allowlist([])))
            self.close()
            # The programs must hear that their connections have ended while there is still a route for that.
            await self._stopped.wait()
            self._site.sandbox.drop(self._key)
            await unwire(self._services.wirer, self._site.sandbox, self._key)

    def close(self) -> None:
        self._loopback.close()
        if self._serving:
            self._serving.cancel()
        else:
            for each in self._sockets:
                each.close()
        if self._sockets:
            self._names.close()
        self._serving, self._sockets = None, []

    def _judge(self, name: str) -> Verdict:
        """Choose the answer to a name query.

        A name that is not allowed gets an address too, so that the refusal can name the port. On a private network,
        one with no dot does not: it may be that of a neighbour which is yet to start.
        """
        rules = self._rules
        if rules.neighbours and (addresses := rules.neighbours(name)):
            return addresses
        if is_loopback(name):
            return ["127.0.0.1"]
        is_listed = rules.allowlist.lists_host(name)
        if rules.is_full and not is_listed:
            return "outside"
        is_unknown = name.endswith(".arpa") or ("." not in name and rules.neighbours)
        if self.is_wired and is_name(name) and (is_listed or not is_unknown):
            return [self._names.address_of(name)]
        return None

    async def _take(self, stream: trio.SocketStream) -> None:
        """Serve a connection that was meant for another address."""
        port, packed = struct.unpack(">2xH4s8x", stream.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16))
        address = socket.inet_ntoa(packed)
        if (address, port) == (RESOLVER, 53):
            await self._resolver.serve_stream(stream)
        elif is_loopback(address):
            # A program has come upon the listener's own port.
            reset_on_close(stream)
        elif is_named_address(address):
            await self._carry(Destination(self._names.name_of(address) or address, port), stream)
        else:
            await self._carry(Destination(address, port), stream)

    async def _carry(self, destination: Destination, inner: trio.SocketStream) -> None:
        """Connect a capsule's connection to its destination if that is allowed, and otherwise reset it."""
        reset_on_close(inner)
        secrets = self._rules.secrets.get(destination, frozenset())
        if not (dialled := await self._dial(destination, needs_tunnel=bool(secrets))):
            return
        connection = Open(destination, dialled.address, secrets)
        with dialled.stream.socket, trio.CancelScope() as scope:
            self._open[scope] = connection
            try:
                # The rules may have changed while we dialled.
                if not self._still_allows(connection):
                    return
                self._log.add(destination, is_allowed=True)
                if secrets or dialled.proxy_headers is not None:
                    await self._carry_through_gateway(connection, inner, dialled)
                else:
                    await relay(inner, dialled.stream)
            finally:
                del self._open[scope]

    async def _dial(self, destination: Destination, *, needs_tunnel: bool) -> Dialled | None:
        # A look-up would itself carry data out, so the name is checked first.
        if (reach := self._rules.reach(destination)) is None:
            self._log.add(destination, is_allowed=False, problem=NOT_LISTED)
            return None
        try:
            return await self._dialler.dial(destination, reach, needs_tunnel=needs_tunnel)
        except OutOfReach:
            self._log.add(destination, is_allowed=False, problem=NOT_PUBLIC)
        except Unreachable as error:
            self._log.add(destination, is_allowed=True, problem=str(error))
        return None

    async def _carry_through_gateway(self, connection: Open, inner: trio.SocketStream, dialled: Dialled) -> None:
        streams = inner, dialled.stream
        try:
            problem = await self._services.gateways.carry(
                self._site.owner, streams, connection.destination, connection.secrets, dialled.proxy_headers
            )
        except LinkClosed:
            problem = "the gateway ended"
        except trio.Cancelled:
            # The gateway has the sockets too, so closing ours would not end them.
            for stream in streams:
                with contextlib.suppress(OSError):
                    stream.socket.shutdown(socket.SHUT_RDWR)
            raise
        if problem:
            self._log.add(connection.destination, is_allowed=True, problem=problem[:300])
