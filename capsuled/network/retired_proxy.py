"""Telling programs that version 0.1.0 started, and that still use its HTTP proxy, that the proxy is gone."""

import trio

from ..link import init_messages
from .relay import CHUNK, serve_connections
from .site import Site

HELD = "retired proxy"
ADVICE = "capsuled's proxy is gone: unset http_proxy and https_proxy, or start the program again"
NOTICE = f"HTTP/1.1 502 {ADVICE}\r\nContent-Length: {len(ADVICE) + 1}\r\nConnection: close\r\n\r\n{ADVICE}\n".encode()


async def _tell(stream: trio.SocketStream) -> None:
    await stream.send_all(NOTICE)
    await stream.send_eof()
    # Closing with the request unread would reset the connection, and lose the notice.
    with trio.move_on_after(1):
        while await stream.receive_some(CHUNK):
            pass


def unset_variables(site: Site) -> None:
    """Take the proxy's variables from all later commands."""
    site.sandbox.channel.send(init_messages.SET_NETWORK_VARIABLES, {"variables": {}})


async def take_socket(site: Site) -> int:
    """Return the socket on which the proxy listened, which the init then holds like any other."""
    channel = site.sandbox.channel
    (fd,) = (await channel.call(init_messages.LISTEN, {"apart": False})).fds
    site.sandbox.hold(HELD, fd)
    channel.send(init_messages.UNLISTEN, {"apart": False})
    return fd


def serve_notice(site: Site, fd: int) -> trio.CancelScope:
    return site.tasks.start_cancellable(serve_connections, trio.socket.socket(fileno=fd), _tell)
