"""Which destinations a proxy lets through."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from capsule_client.wire.errors import InvalidParams

DEFAULT_PORTS = (80, 443)
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:/@\[\]]+))(?::([0-9]{1,5}))?")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Destination(NamedTuple):
    host: str
    port: int | None

    def __str__(self) -> str:
        return f"{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def parse_authority(text: str) -> Destination:
    """Parse `host` or `host:port`, into one spelling for each host. Raises `ValueError`."""
    match = _AUTHORITY.fullmatch(text.lower())
    if match is None or not 0 < int(match[3] or 1) < 65536:
        raise ValueError(text)
    port = int(match[3]) if match[3] else None
    if match[1]:
        return Destination(str(ipaddress.IPv6Address(match[1])), port)
    host = match[2].removesuffix(".").encode("idna").decode()
    if len(host) > 253 or not _NAME.fullmatch(host):
        raise ValueError(text)
    return Destination(host, port)


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    return address.is_global and not address.is_multicast


class Allowlist:
    def __init__(self, entries: Iterable[str]) -> None:
        self._exact: set[Destination] = set()
        self._domains: set[Destination] = set()
        for entry in entries:
            try:
                host, port = parse_authority(entry.strip().removeprefix("*."))
            except ValueError:
                raise InvalidParams(
                    f"{entry!r} in `allow` is not a host or *.domain, with or without :port; leave out scheme and path"
                ) from None
            chosen = self._domains if entry.strip().startswith("*.") else self._exact
            chosen.update(Destination(host, each) for each in ([port] if port else DEFAULT_PORTS))

    def names(self, destination: Destination) -> bool:
        """Say whether an entry matches a destination, before its address is known."""
        labels = destination.host.split(".")
        parents = (Destination(".".join(labels[index:]), destination.port) for index in range(1, len(labels)))
        return destination in self._exact or not self._domains.isdisjoint(parents)

    def permits(self, destination: Destination, address: str) -> bool:
        """Say whether a destination may be reached at an address.

        A wildcard allows only public ones: whoever controls a name under it could point that at the host's own network.
        """
        return destination in self._exact or (self.names(destination) and is_public(address))
