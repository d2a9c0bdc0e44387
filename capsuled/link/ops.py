"""`Op`, which ties a request's name to the types of its fields and of its reply."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

# Rows of (first id inside, first id outside, count).
IdRows = Sequence[Sequence[int]]


class Op[Fields: Mapping[str, object], Result]:
    """One kind of request. mypy checks the daemon's calls and the worker's handler against it."""

    def __init__(self, name: str) -> None:
        self.name = name


class NoFields(TypedDict):
    """The fields of a request that has none."""
