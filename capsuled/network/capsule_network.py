"""One capsule's connections to the outside: its proxies, forwarded ports and pasta."""

import contextlib
import functools
import os
import shutil
import socket
from collections.abc import AsyncIterator, Awaitable, Callable

import structlog
import trio

from capsule_client.wire.errors import Conflict, InvalidParams, Unsupported
from capsule_client.wire.network import Address
from capsule_client.wire.settings import Network

from ..base.concurrency import Tasks
from ..link.conventions import PROXY
from ..sandbox.sandbox import Sandbox
from . import forwarding
from .allowlist import Allowlist
from .proxy import Proxy
from .relay import relay, serve_connections

log = structlog.get_logger()
PROXY_URL = f"http://{PROXY[0]}:{PROXY[1]}"
OWN_HOSTS = "localhost,127.0.0.1,::1,capsule"
FULL_REMEDY = "install the system packages passt and nftables, and let the daemon's user open /dev/net/tun"
MOST_PORTS = 64


def proxy_variables(direct: str = OWN_HOSTS) -> dict[str, str]:
    lower = {"http_proxy": PROXY_URL, "https_proxy": PROXY_URL, "no_proxy": direct}
    return lower | {name.upper(): value for name, value in lower.items()}


def full_programs() -> dict[str, str] | None:
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    found = {name: program for name in ("pasta", "nft") if (program := shutil.which(name, path=path))}
    return found if len(found) == 2 and os.access("/dev/net/tun", os.R_OK | os.W_OK) else None


def check_network(network: Network) -> None:
    if network.allow and network.mode != "allowlist":
        raise InvalidParams("`allow` needs the mode allowlist")
    Allowlist(network.allow)
    if network.mode == "full" and full_programs() is None:
        raise Unsupported(f"the network mode full is not available; {FULL_REMEDY}")


class Wiring:
    def __init__(
        self,
        tasks: Tasks,
        sandbox: Sandbox,
        name: str,
        owner: int | None,
        in_use: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._tasks = tasks
        self._sandbox = sandbox
        self._name = name
        self._owner = owner
        self._in_use = in_use
        self._proxy: Proxy | None = None
        self._running: dict[object, trio.CancelScope] = {}
        self._forwarded: dict[int, int] = {}
        self._changing = trio.Lock()

    def _run(self, key: object, serve: Callable[[], Awaitable[object]]) -> None:
        scope = self._running[key] = trio.CancelScope()

        async def run() -> None:
            with scope:
                await serve()

        self._tasks.start(run)

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].cancel()

    async def _listen(self, *, apart: bool) -> trio.socket.SocketType:
        (fd,) = (await self._sandbox.channel.call("listen", apart=apart)).fds
        return trio.socket.socket(fileno=fd)

    async def set(self, network: Network) -> None:
        """For `none` and `allowlist`."""
        async with self._changing:
            channel = self._sandbox.channel
            if network.mode == "allowlist" and self._proxy:
                self._proxy.allow(Allowlist(network.allow))
            elif network.mode == "allowlist":
                listener = await self._listen(apart=False)
                self._proxy = Proxy(self._name, self._owner, Allowlist(network.allow))
                self._run("proxy", functools.partial(self._proxy.serve, listener))
                await channel.call("proxy", variables=proxy_variables())
            elif self._proxy:
                self._proxy = None
                self._running.pop("proxy").cancel()
                channel.send("unlisten", {"apart": False})
                await channel.call("proxy", variables={})

    @contextlib.asynccontextmanager
    async def package_proxy(self, sources: list[str]) -> AsyncIterator[None]:
        """Serve the package operations' own namespace, for the length of one."""
        listener = await self._listen(apart=True)
        self._run("packages", functools.partial(Proxy(self._name, self._owner, Allowlist(sources)).serve, listener))
        try:
            yield
        finally:
            self._running.pop("packages", trio.CancelScope()).cancel()

    def forward(self, port: int, host_port: int | None, caller_uid: int) -> Address:
        for outer, inner in self._forwarded.items():
            if inner == port and host_port in (None, 0, outer):
                return Address(forwarding.HOST, outer)
        if len(self._forwarded) >= MOST_PORTS:
            raise Conflict(f"a capsule has at most {MOST_PORTS} forwarded ports")
        listener = forwarding.open_listener(host_port or 0, caller_uid)
        outer = listener.getsockname()[1]
        # With the init holding it too, nobody else can take the port during a restart.
        self._sandbox.hold(f"port {outer} {port}", listener.fileno())
        self._serve_port(listener, port)
        return Address(forwarding.HOST, outer)

    def recover_ports(self) -> None:
        for key in [key for key in self._sandbox.held if key.startswith("port ")]:
            (fd,) = self._sandbox.held.pop(key)
            self._serve_port(socket.socket(fileno=fd), int(key.split()[2]))

    def _serve_port(self, listener: socket.socket, port: int) -> None:
        outer = listener.getsockname()[1]
        self._forwarded[outer] = port
        handle = functools.partial(self._forward_connection, port)
        self._run(outer, functools.partial(serve_connections, trio.socket.from_stdlib_socket(listener), handle))

    async def _forward_connection(self, port: int, outer: trio.SocketStream) -> None:
        if (uid := forwarding.peer_uid(outer.socket)) not in (0, self._owner or os.geteuid()):
            why = "its client closed before its owner could be checked" if uid is None else f"it is user {uid}'s"
            log.warning("forwarded connection refused", capsule=self._name, port=port, why=why)
            return
        with self._in_use():
            if inner := await forwarding.connect_inside(self._sandbox, port):
                with inner.socket:
                    await relay(outer, inner)
