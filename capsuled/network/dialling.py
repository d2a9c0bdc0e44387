"""Connecting to a destination for a capsule, directly or through a company's proxy."""

import contextlib
import functools
import ipaddress
import os
import socket
from typing import Literal, NamedTuple

import trio

from .allowlist import Destination, is_public, looks_private
from .upstream import Unreachable, Upstream, UpstreamProxy, open_tunnel

CONNECT_SECONDS = 20
HEAD_START_SECONDS = 0.25
# No wildcard covers it.
UNKNOWN = "0.0.0.0"
TUNNEL_SECONDS = 30
# Behind a proxy, the host often cannot look up outside names at all.
ADVISORY_SECONDS = 2
MOST_LOOK_UPS = 8

# An address family, and an address with its port.
type Found = tuple[int, tuple[object, ...]]


# At which addresses a name may be reached: any, only public ones, or all that the mode `full` reaches.
type Reach = Literal["any", "public", "outside"]


class OutOfReach(Exception):
    """A name has no address at which it may be reached."""


class Dialled(NamedTuple):
    """An open connection to a server, or to the proxy that stands for it."""

    stream: trio.SocketStream
    # The server's. Through a proxy it is None for a name that seems public, and otherwise `UNKNOWN`.
    address: str | None
    # If it leads to a proxy that takes plain HTTP requests, the headers that those need.
    proxy_headers: dict[str, str] | None = None


def is_within(reach: Reach, address: str) -> bool:
    if reach == "outside":
        parsed = ipaddress.ip_address(address)
        parsed = getattr(parsed, "ipv4_mapped", None) or parsed
        return not (parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified)
    return reach == "any" or is_public(address)


def _address(found: Found) -> str:
    return str(found[1][0])


def _close_all(made: list[tuple[trio.socket.SocketType, str]]) -> None:
    for each, _ in made:
        each.close()


class Dialler:
    """Makes one capsule's connections."""

    def __init__(self, upstream: Upstream, socket_owner: int | None) -> None:
        self._upstream = upstream
        self._socket_owner = socket_owner
        # Slow look-ups must not take the threads that the rest of the daemon shares.
        self._look_ups = trio.CapacityLimiter(MOST_LOOK_UPS)

    async def dial(self, destination: Destination, reach: Reach, *, needs_tunnel: bool) -> Dialled:
        """Connect to a destination. Its name is looked up once, so the address that was checked is the one used."""
        if proxy := self._upstream.proxy_for(destination):
            if reach == "public" and not await self._seems_public(destination):
                raise OutOfReach
            dialled = await self._dial_proxy(proxy, destination, needs_tunnel or destination.port != 80)
            return dialled._replace(address=UNKNOWN if reach == "any" else None)
        found = [each for each in await self._look_up(destination) if is_within(reach, _address(each))]
        if not found:
            raise OutOfReach
        return Dialled(*await self._connect(found))

    async def _seems_public(self, destination: Destination) -> bool:
        """Say whether nothing that the host can find out shows a name to be private. The proxy looks it up again."""
        found: list[Found] = []
        with trio.move_on_after(ADVISORY_SECONDS), contextlib.suppress(Unreachable):
            found = await self._look_up(destination)
        return all(is_public(_address(each)) for each in found) and not looks_private(destination.host)

    async def _dial_proxy(self, proxy: UpstreamProxy, target: Destination, tunnels: bool) -> Dialled:
        try:
            stream, _ = await self._connect(await self._look_up(proxy.address))
        except Unreachable as error:
            raise Unreachable(f"the daemon's proxy cannot be reached: {error}") from None
        if not tunnels:
            # Most proxies refuse a tunnel to port 80.
            return Dialled(stream, None, proxy.headers)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(stream.socket)
            with trio.move_on_after(TUNNEL_SECONDS), contextlib.suppress(trio.BrokenResourceError):
                await open_tunnel(stream, proxy, target)
                on_failure.pop_all()
                return Dialled(stream, None)
        raise Unreachable("the daemon's proxy did not answer")

    async def _look_up(self, destination: Destination) -> list[Found]:
        look_up = functools.partial(
            socket.getaddrinfo, destination.host.encode(), destination.port, type=socket.SOCK_STREAM
        )
        try:
            found = await trio.to_thread.run_sync(look_up, abandon_on_cancel=True, limiter=self._look_ups)
        except OSError as error:
            raise Unreachable(f"the host cannot look it up: {error.strerror}") from None
        return [(family, address) for family, *_, address in found]

    async def _connect(self, found: list[Found]) -> tuple[trio.SocketStream, str]:
        """Connect to whichever address answers first. Each has a head start on the next."""
        problem = "it timed out"
        made: list[tuple[trio.socket.SocketType, str]] = []

        async def attempt(each: Found, failed: trio.Event) -> None:
            nonlocal problem
            try:
                made.append((await self.open_socket(*each), _address(each)))
                nursery.cancel_scope.cancel()
            except OSError as error:
                problem = os.strerror(error.errno or 0)
                failed.set()

        with contextlib.ExitStack() as unused:
            unused.callback(_close_all, made)
            with trio.move_on_after(CONNECT_SECONDS):
                async with trio.open_nursery() as nursery:
                    for each in found:
                        nursery.start_soon(attempt, each, failed := trio.Event())
                        with trio.move_on_after(HEAD_START_SECONDS):
                            await failed.wait()
            if not made:
                raise Unreachable(problem)
            chosen, address = made.pop()
        # A server that vanishes would otherwise keep one of the capsule's connections for ever.
        chosen.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        return trio.SocketStream(chosen), address

    async def open_socket(
        self, family: int, address: tuple[object, ...], kind: int = socket.SOCK_STREAM
    ) -> trio.socket.SocketType:
        """Connect a socket to an address, with no check and no proxy."""
        with contextlib.ExitStack() as on_failure:
            made = on_failure.enter_context(trio.socket.socket(family, kind))
            if self._socket_owner:
                # A local server that asks who connected must hear of the caller, not of root.
                os.fchown(made.fileno(), self._socket_owner, -1)
            await made.connect(address)
            on_failure.pop_all()
        return made
