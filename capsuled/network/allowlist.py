"""Which destinations a capsule may reach."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from capsule_client.wire.errors import InvalidParams

DEFAULT_PORTS = (80, 443)
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:/@\[\]]+))(?::([0-9]{1,5}))?")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
PRIVATE_DOMAINS = "arpa corp home internal intranet lan local localdomain localhost private".split()
MOST_LOOPBACK_PORTS = 128
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Destination(NamedTuple):
    host: str
    # In an allowlist, None is every port.
    port: int | None

    def __str__(self) -> str:
        return f"{f'[{self.host}]' if ':' in self.host else self.host}:{'*' if self.port is None else self.port}"


def parse_authority(text: str) -> Destination:
    """Parse `host` or `host:port`, into one spelling for each host. Raises `ValueError`."""
    match = _AUTHORITY.fullmatch(text.lower())
    if match is None or not 0 < int(match[3] or 1) < 65536:
        raise ValueError(text)
    port = int(match[3]) if match[3] else None
    if match[1]:
        return Destination(str(ipaddress.IPv6Address(match[1])), port)
    host = match[2].removesuffix(".").encode("idna").decode()
    if not is_name(host):
        raise ValueError(text)
    return Destination(host, port)


def parse_secret_host(text: str) -> Destination:
    try:
        host, port = parse_authority(text.strip())
    except ValueError:
        raise InvalidParams(
            f"{text!r} in a secret's `hosts` is not one host, with or without :port; leave out scheme, path and *",
            field="hosts",
        ) from None
    return Destination(host, port or 443)


def is_name(text: str) -> bool:
    return len(text) <= 253 and bool(_NAME.fullmatch(text))


def is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdigit()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rpartition(".")[2] == "localhost"


def looks_private(host: str) -> bool:
    """Say whether a host's spelling alone shows that it is not on the public internet."""
    try:
        return not is_public(host)
    except ValueError:
        last = host.rpartition(".")[2]
        return last == host or last in PRIVATE_DOMAINS or last[0].isdigit()


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    return address.is_global and not address.is_multicast


def _parse_entry(entry: str) -> list[Destination]:
    """Parse an entry into one destination for each port. A wildcard stays in the host, as `*` or `*.domain`."""
    text = entry.strip()
    every_port = text.endswith(":*")
    wildcard = "*." if text.startswith("*.") else "*" if text.partition(":")[0] == "*" else ""
    rest = text.removesuffix(":*").removeprefix(wildcard)
    try:
        host, port = parse_authority(f"any{rest}" if wildcard == "*" else rest)
        if every_port and port:
            raise ValueError
    except ValueError:
        raise InvalidParams(
            f"{entry!r} in `allow` is not a host, *.domain or *, perhaps with :port or :*; leave out scheme and path",
            field="network.allow",
        ) from None
    ports = [None] if every_port else [port] if port else DEFAULT_PORTS
    return [Destination("*" if wildcard == "*" else wildcard + host, each) for each in ports]


def check_entries(entries: list[str]) -> None:
    """Refuse an allowlist with an entry that is malformed, or that no program could use."""
    for entry in entries:
        for host, port in _parse_entry(entry):
            if is_loopback(host) and port is None:
                problem = "would take every port of the capsule's own; name the ports"
            elif ":" in host and not is_loopback(host):
                problem = "is an IPv6 address, which a capsule cannot dial; allow the host by a name"
            else:
                continue
            raise InvalidParams(f"{entry!r} {problem}", field="network.allow")
    if len({each.port for each in Allowlist(entries).on_loopback()}) > MOST_LOOPBACK_PORTS:
        raise InvalidParams(f"`allow` has more than {MOST_LOOPBACK_PORTS} ports of the loopback", field="network.allow")


def _wildcards_over(host: str) -> list[str]:
    labels = host.split(".")
    return ["*", *(f"*.{'.'.join(labels[index:])}" for index in range(1, len(labels)))]


class Allowlist:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {destination for entry in entries for destination in _parse_entry(entry)}
        self._hosts = {each.host for each in self._entries}

    def lists_host(self, host: str) -> bool:
        """Say whether an entry has this very host, on whatever port."""
        return host in self._hosts

    def permits(self, destination: Destination, is_public: bool) -> bool:
        """Say whether a destination may be reached at an address that is public, or is not.

        A wildcard allows only public ones: whoever controls a name under it could point that at the host's own network.
        """
        hosts = [destination.host, *_wildcards_over(destination.host) * is_public]
        return any(Destination(host, port) in self._entries for host in hosts for port in (destination.port, None))

    def on_loopback(self) -> dict[Destination, Destination]:
        """Map each address of the capsule's loopback that is to lead to the host's to the entry that says so."""
        found = {}
        # An address comes after a name, and so wins.
        for entry in sorted((each for each in self._entries if each.port), key=lambda each: each.host[-1].isdigit()):
            if is_loopback(entry.host) and not entry.host.startswith("*"):
                for address in [entry.host] if entry.host[-1].isdigit() else ["127.0.0.1", "::1"]:
                    found[Destination(address, entry.port)] = entry
        return found
