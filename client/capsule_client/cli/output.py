"""Prints errors and JSON."""

import sys
from collections.abc import Callable, Iterable

import msgspec

from .._exit_status import OWN_FAILURE
from ..wire.errors import CapsuleError, RpcError

# For each parameter that the daemon may blame in an error, what the CLI calls it.
HINTS = {
    "defaultUser": "--user",
    "user": "--user; `capsule user add` adds one",
    "asHostRoot": "--as-host-root",
    "limits.memoryBytes": "--memory, in bytes",
    "limits.diskBytes": "--disk, in bytes",
    "limits.processes": "--pids-limit",
    "limits.cpus": "--cpus",
}
CONFLICT_HINT = "--skip-conflicts writes the rest, and `capsule sync --prefer-host PATH` drops the capsule's side"


def harmless(text: str, keep: str = "") -> str:
    """Escape the control characters that are not in `keep`, so that a capsule's text cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def explain(error: Exception) -> str:
    """Put an error into words, adding the option to change if the daemon blamed a parameter."""
    if isinstance(error, RpcError) and error.field in HINTS:
        return f"{error} (here, that is {HINTS[error.field]})"
    if isinstance(error, RpcError) and error.field == "skipConflicts":
        return f"{error}. Or: {CONFLICT_HINT}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def complain(message: str) -> None:
    """Print a message on standard error, under the program's name."""
    print(f"capsule: {harmless(message, keep='\n')}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    """Print a value as indented JSON."""
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def for_each(names: Iterable[str], act: Callable[[str], object]) -> int:
    """Call `act` for each name, reporting failures without stopping, and return the exit status."""
    status = 0
    for name in names:
        try:
            act(name)
        except CapsuleError as error:
            complain(explain(error))
            status = OWN_FAILURE
    return status
