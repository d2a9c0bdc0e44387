"""Rewriting the head of a capsule's request for the server, or for a company's proxy."""

import h11

from ..link.network_messages import Carry
from .filling import Filler

type Headers = list[tuple[bytes, bytes]]

DROPPED = (b"proxy-authorization", b"proxy-connection", b"max-forwards", b"sec-websocket-extensions", b"http2-settings")
# Any other word in `Connection` would have a proxy drop the header of that name.
CONNECTION_WORDS = (b"close", b"keep-alive", b"upgrade")


class Unfit(Exception):
    """A request that cannot be passed on."""


def values(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def _unambiguous(headers: Headers) -> Headers:
    """Leave out what two readers could take differently, and what would turn the connection into another protocol."""
    words = [word.strip().lower() for value in values(headers, b"connection") for word in value.split(b",")]
    headers = without(headers, b"connection", *DROPPED)
    if kept := [word for word in words if word in CONNECTION_WORDS]:
        headers.append((b"Connection", b", ".join(kept)))
    if [value.lower() for value in values(headers, b"upgrade")] != [b"websocket"]:
        headers = without(headers, b"upgrade")
    return without(headers, b"content-length") if values(headers, b"transfer-encoding") else headers


class Rewriter:
    """Rewrites the requests of one connection."""

    def __init__(self, fields: Carry, filler: Filler) -> None:
        self._filler = filler
        self._host = (f"[{fields['host']}]" if ":" in fields["host"] else fields["host"]).encode()
        self._port = fields["port"]
        self._to_proxy = fields["proxy_headers"] is not None
        self._proxy_headers = [(name.encode(), text.encode()) for name, text in (fields["proxy_headers"] or {}).items()]
        for _, login in self._proxy_headers:
            filler.hide(login.rpartition(b" ")[2])

    def _is_for_our_host(self, request: h11.Request, headers: Headers) -> bool:
        """Say whether a request names the host that was dialled. An absolute target would outrank its `Host`."""
        names = [self._host, self._host + b"."]
        names += [b"%b:%d" % (name, self._port) for name in names]
        asked = values(headers, b"host")
        return request.target.startswith(b"/") and len(asked) == 1 and asked[0].lower() in names

    def __call__(self, request: h11.Request) -> h11.Request:
        if request.method.upper() in (b"CONNECT", b"TRACE"):
            raise Unfit
        headers = _unambiguous(request.headers.raw_items())
        target = request.target
        if self._filler.values:
            headers = [*without(headers, b"accept-encoding", b"te"), (b"Accept-Encoding", b"identity")]
            if self._is_for_our_host(request, headers):
                headers = self._filler.fill(headers)
        if self._to_proxy:
            # The proxy goes where the target says, so that is built from what was dialled.
            target = b"http://%b/%b" % (self._host, target.removeprefix(b"/"))
            headers = [*without(headers, b"host"), *self._proxy_headers]
        if not values(headers, b"host"):
            headers.insert(0, (b"Host", self._host))
        return h11.Request(method=request.method, target=target, headers=headers)
