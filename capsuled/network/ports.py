"""Ports of the host's loopback that lead into a capsule."""

import contextlib
import errno
import functools
import os
import socket
import struct

import structlog
import trio

from capsule_client.wire.capsules import ForwardedPort
from capsule_client.wire.errors import Conflict, Denied, RpcError
from capsule_client.wire.network import Address

from ..link import init_messages
from ..sandbox.sandbox import Sandbox
from .relay import relay, serve_connections
from .site import Site

log = structlog.get_logger()
MOST_PORTS = 64
HOST = "127.0.0.1"
FIRST_UNPRIVILEGED_PORT = 1024
NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
ANY = 0xFFFFFFFF


def open_listener(port: int, caller_uid: int) -> socket.socket:
    if caller_uid and 0 < port < FIRST_UNPRIVILEGED_PORT:
        raise Denied(f"only root may have a hostPort below {FIRST_UNPRIVILEGED_PORT}")
    try:
        return socket.create_server((HOST, port), backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Conflict(f"hostPort {port} is in use; choose another, or leave it out") from None
        raise


def peer_uid(connection: trio.socket.SocketType) -> int | None:
    """Find who owns the other end of a loopback connection, by sock_diag(7)."""
    (their_host, their_port) = connection.getpeername()
    (host, port) = connection.getsockname()
    wanted = struct.pack(">HH16s16s", their_port, port, socket.inet_aton(their_host), socket.inet_aton(host))
    body = struct.pack("BBxxI", socket.AF_INET, socket.IPPROTO_TCP, ANY) + wanted + struct.pack("3I", 0, ANY, ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0) + body)
        answer = kernel.recv(4096)
    if struct.unpack_from("H", answer, 4)[0] != SOCK_DIAG_BY_FAMILY or answer[20:24] != wanted[:4]:
        return None
    uid, inode = struct.unpack_from("II", answer, 16 + 64)
    # A socket that was already closed has no owner, and reads as root's.
    return int(uid) if inode else None


async def connect_inside(sandbox: Sandbox, port: int) -> trio.SocketStream | None:
    """Connect to a port on the sandbox's loopback, if anything listens there."""
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError, RpcError), contextlib.ExitStack() as on_failure:
            (fd,) = (await sandbox.channel.call(init_messages.MAKE_SOCKET, {"family": family.value})).fds
            inner = on_failure.enter_context(trio.socket.socket(fileno=fd))
            await inner.connect((host, port))
            on_failure.pop_all()
            return trio.SocketStream(inner)
    return None


class Ports:
    """The forwarded ports of one sandbox."""

    def __init__(self, site: Site) -> None:
        self._site = site
        # By the host's port: the capsule's, the listener, and the scope of the task that serves it.
        self._open: dict[int, tuple[int, trio.socket.SocketType, trio.CancelScope]] = {}

    def forward(self, port: int, host_port: int | None, caller_uid: int) -> Address:
        """Forward a port of the host to `port`, unless one is forwarded already, and return the host's address."""
        for outer, (inner, _, _) in self._open.items():
            if inner == port and host_port in (None, 0, outer):
                return Address(HOST, outer)
        if len(self._open) >= MOST_PORTS:
            raise Conflict(f"a capsule has at most {MOST_PORTS} forwarded ports")
        return self._add(open_listener(host_port or 0, caller_uid), port)

    def listed(self) -> list[ForwardedPort]:
        return [ForwardedPort(HOST, outer, inner) for outer, (inner, _, _) in self._open.items()]

    def take_over(self, other: Ports) -> None:
        """Forward the host ports of a capsule's previous sandbox to this one."""
        for inner, listener, _ in other._open.values():
            self._add(socket.socket(fileno=os.dup(listener.fileno())), inner)

    def recover(self) -> None:
        """Serve the listeners that the init kept from an earlier daemon."""
        held = self._site.sandbox.held
        for key in [key for key in held if key.startswith("port ")]:
            (fd,) = held.pop(key)
            self._serve(socket.socket(fileno=fd), int(key.split()[2]))

    def close(self) -> None:
        while self._open:
            _, (_, _, serving) = self._open.popitem()
            serving.cancel()

    def _add(self, listener: socket.socket, port: int) -> Address:
        outer = listener.getsockname()[1]
        # With the init holding it too, nobody else can take the port during a restart.
        self._site.sandbox.hold(f"port {outer} {port}", listener.fileno())
        self._serve(listener, port)
        return Address(HOST, outer)

    def _serve(self, plain: socket.socket, port: int) -> None:
        listener = trio.socket.from_stdlib_socket(plain)
        handle = functools.partial(self._forward_connection, port)
        serving = self._site.tasks.start_cancellable(serve_connections, listener, handle)
        self._open[listener.getsockname()[1]] = port, listener, serving

    async def _forward_connection(self, port: int, outer: trio.SocketStream) -> None:
        if (uid := peer_uid(outer.socket)) not in (0, self._site.socket_owner or os.geteuid()):
            why = "its client closed before its owner could be checked" if uid is None else f"it is user {uid}'s"
            log.warning("forwarded connection refused", capsule=self._site.capsule_id, port=port, why=why)
            return
        with self._site.in_use():
            if inner := await connect_inside(self._site.sandbox, port):
                with inner.socket:
                    await relay(outer, inner)
