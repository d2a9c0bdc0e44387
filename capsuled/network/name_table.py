"""The addresses that stand for names in a capsule. By the one that is dialled, the daemon knows the name."""

import ipaddress
import os
import struct

from ..link.conventions import NAMED_ADDRESSES

_RANGE = ipaddress.IPv4Network(NAMED_ADDRESSES)
# Far fewer than there are addresses, so one that a program has kept for too long is refused, not given another meaning.
MOST_NAMES = 16384
# The name's number, which counts from 1, and the name.
_SLOT = struct.Struct("Q256s")


def is_named_address(address: str) -> bool:
    return ipaddress.IPv4Address(address) in _RANGE


def _address(number: int) -> str:
    return str(_RANGE[1 + number % (_RANGE.num_addresses - 2)])


class NameTable:
    """The newest names that a capsule has looked up. They are also in a file in memory, for the next daemon."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._last = 0
        size = min(os.fstat(fd).st_size // _SLOT.size, MOST_NAMES) * _SLOT.size
        for number, name in sorted(_SLOT.iter_unpack(os.pread(fd, size, 0))):
            self._enter(number, name.rstrip(b"\0").decode())

    def _enter(self, number: int, name: str) -> None:
        if oldest := self._names.pop(_address(number - MOST_NAMES), None):
            del self._addresses[oldest]
        self._last = number
        self._addresses[name] = _address(number)
        self._names[_address(number)] = name

    def address_of(self, name: str) -> str:
        """Return the address that stands for a name, and give it one if it has none."""
        if name not in self._addresses:
            os.pwrite(self._fd, _SLOT.pack(self._last + 1, name.encode()), self._last % MOST_NAMES * _SLOT.size)
            self._enter(self._last + 1, name)
        return self._addresses[name]

    def name_of(self, address: str) -> str | None:
        return self._names.get(address)

    def close(self) -> None:
        os.close(self._fd)
