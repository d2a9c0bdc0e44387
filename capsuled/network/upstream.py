"""A company's proxy, through which the daemon reaches the outside."""

import base64
import contextlib
import ipaddress
import os
import urllib.parse
import urllib.request
from typing import NamedTuple

import h11
import trio

from ..base.config import ProxySettings
from .allowlist import Destination, is_loopback

LONGEST_ANSWER = 16 * 1024


class Unreachable(Exception):
    """A connection that is allowed could not be made. The message never has the proxy's password."""


class UpstreamProxy(NamedTuple):
    address: Destination
    # What each request to it must have.
    headers: dict[str, str]


def export_proxy_settings(settings: ProxySettings) -> None:
    """Put the config's settings in the place of the usual variables, which the daemon and skopeo both go by."""
    given = {"https_proxy": settings.url, "http_proxy": settings.url, "no_proxy": ",".join(settings.direct)}
    for name, value in given.items():
        if value:
            os.environ[name] = os.environ[name.upper()] = value


def _parse(url: str) -> UpstreamProxy:
    try:
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        address = Destination(parts.hostname, parts.port or 80)
    except ValueError:
        raise Unreachable("the daemon's proxy setting is not of the form http://[USER:PASSWORD@]HOST:PORT") from None
    login = b":".join(urllib.parse.unquote_to_bytes(part or "") for part in (parts.username, parts.password))
    headers = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}
    return UpstreamProxy(address, headers if parts.username else {})


class Upstream:
    """Chooses the proxy for a destination, by the daemon's `https_proxy`, `http_proxy` and `no_proxy`."""

    def __init__(self) -> None:
        self._settings = urllib.request.getproxies_environment()

    def _is_direct(self, destination: Destination) -> bool:
        entries = [entry.strip().removeprefix("*.") for entry in self._settings.get("no", "").split(",")]
        for entry in entries:
            with contextlib.suppress(ValueError):
                if ipaddress.ip_address(destination.host) in ipaddress.ip_network(entry, strict=False):
                    return True
        names = {"no": ",".join(entries)}
        return "*" in entries or bool(urllib.request.proxy_bypass_environment(str(destination), names))  # type: ignore[attr-defined]

    def proxy_for(self, destination: Destination) -> UpstreamProxy | None:
        url = self._settings.get("http" if destination.port == 80 else "https")
        return _parse(url) if url and not (is_loopback(destination.host) or self._is_direct(destination)) else None


async def open_tunnel(stream: trio.SocketStream, proxy: UpstreamProxy, destination: Destination) -> None:
    """Ask the proxy at the end of a stream to connect it to a destination."""
    http = h11.Connection(h11.CLIENT, LONGEST_ANSWER)
    headers = [("Host", str(destination)), *proxy.headers.items()]
    await stream.send_all(http.send(h11.Request(method="CONNECT", target=str(destination), headers=headers)))
    try:
        while (answer := http.next_event()) is h11.NEED_DATA:
            # A byte at a time, since what follows the answer is the server's.
            http.receive_data(await stream.receive_some(1))
    except h11.ProtocolError:
        raise Unreachable("the daemon's proxy gave no valid answer") from None
    if not isinstance(answer, h11.Response) or answer.status_code >= 300:
        raise Unreachable(f"the daemon's proxy answered {getattr(answer, 'status_code', 'nothing')}")
