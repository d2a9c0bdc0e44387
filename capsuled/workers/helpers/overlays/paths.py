"""Paths within an overlay. They are relative to its top, which is the empty path."""

from collections.abc import Iterable, Iterator

from ....link.failures import printable

SHOWN_PATHS = 10


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def above(path: str) -> Iterator[str]:
    """Yield the folders above a path, nearest first, down to the top."""
    while path:
        path = parent_of(path)
        yield path


def is_within(path: str, folder: str) -> bool:
    """Say whether a path is at or beneath another."""
    return not folder or path == folder or path.startswith(f"{folder}/")


def relative(path: str, top: str) -> str | None:
    """Return an absolute path as one within `top`, or None if it lies outside."""
    top = top.rstrip("/")
    return path[len(top) + 1 :] if f"{path}/".startswith(f"{top}/") else None


def shown(paths: Iterable[str]) -> str:
    """Name the first few of some paths, for a message."""
    names = list(paths)
    more = [f"and {len(names) - SHOWN_PATHS} more"] if len(names) > SHOWN_PATHS else []
    return ", ".join([*map(printable, names[:SHOWN_PATHS]), *more])
