"""Telling systemd how the daemon is doing."""

import contextlib
import os
import socket

import trio


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle, contextlib.suppress(OSError):
            handle.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


async def serve_watchdog() -> None:
    interval = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6
    while interval:
        notify("WATCHDOG=1")
        await trio.sleep(interval / 3)
