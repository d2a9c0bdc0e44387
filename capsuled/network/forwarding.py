"""Ports of the host's loopback that lead into a capsule."""

import contextlib
import errno
import socket
import struct

import trio

from capsule_client.wire.errors import Conflict, Denied, RpcError

from ..sandbox.sandbox import Sandbox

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
    """Who owns the other end of a loopback connection, by sock_diag(7)."""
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
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError, RpcError), contextlib.ExitStack() as on_failure:
            (fd,) = (await sandbox.channel.call("socket", family=family.value)).fds
            inner = on_failure.enter_context(trio.socket.socket(fileno=fd))
            await inner.connect((host, port))
            on_failure.pop_all()
            return trio.SocketStream(inner)
    return None
