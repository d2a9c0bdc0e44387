"""Prints errors and JSON."""

import sys
from collections.abc import Callable, Iterable

import msgspec

from .._exit_status import OWN_FAILURE
from ..wire.errors import CapsuleError

# The daemon's advice, in our words.
OWN_WORDS = {
    "set defaultUser": "give --user",
    "set asHostRoot": "give --as-host-root",
    "with addUser": "with `capsule user add`",
    "- at `$.limits.memoryBytes`": "bytes for --memory",
    "- at `$.limits.diskBytes`": "bytes for --disk",
    "- at `$.limits.processes`": "for --pids-limit",
    "- at `$.limits.cpus`": "for --cpus",
}


def harmless(text: str, keep: str = "") -> str:
    """Text from a capsule must not steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def complain(message: str) -> None:
    for theirs, ours in OWN_WORDS.items():
        message = message.replace(theirs, ours)
    print(f"capsule: {harmless(message, keep=chr(10))}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def for_each(names: Iterable[str], act: Callable[[str], object]) -> int:
    """One failure does not spare the rest."""
    status = 0
    for name in names:
        try:
            act(name)
        except CapsuleError as error:
            complain(str(error))
            status = OWN_FAILURE
    return status
