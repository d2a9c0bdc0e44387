"""The streams that a caller connects to a command."""

from typing import IO, Any, NamedTuple


class Terminal(NamedTuple):
    """Streams to connect to a command, as bytes or text. The client never closes them."""

    input: IO[Any] | None = None
    output: IO[Any] | None = None
    error: IO[Any] | None = None
