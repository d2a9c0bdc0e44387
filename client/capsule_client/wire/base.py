"""The base classes and constrained types that every method's parameters and results are made from."""

import functools
from typing import Annotated, Any, ClassVar, get_args

from msgspec import Meta, Struct

MIB = 1024 * 1024
LARGEST_READ = 4 * MIB

# `$` would also match before a last newline, and JSON Schema has no `\Z`.
END = r"$(?!\n)"
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Word = Annotated[str, Meta(pattern=r"^[^\x00]*$", min_length=1, max_length=4096)]
Name = Annotated[str, Meta(pattern=rf"^[A-Za-z0-9_][A-Za-z0-9_.-]*{END}", max_length=128)]
Uuid = Annotated[str, Meta(pattern=rf"^[0-9a-fA-F]{{8}}(-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}{END}")]
Identifier = Annotated[str, Meta(pattern=rf"^[A-Za-z_][A-Za-z0-9_]*{END}")]
Count = Annotated[int, Meta(ge=0, le=2**53)]
ReadLength = Annotated[int, Meta(ge=0, le=LARGEST_READ)]
Variables = dict[Identifier, Text]
# Services have names such as `discovery.type`, which no shell could.
CapsuleVariables = dict[Annotated[str, Meta(pattern=rf"^[A-Za-z_][A-Za-z0-9_.-]*{END}")], Text]

Owner = Annotated[int, Meta(ge=0, lt=2**32)]
"""The uid of the user it belongs to; by default, the caller's. Only root may name another."""
CapsuleId = Word
"""The capsule's id, the start of its id, or its name."""
RequestId = Uuid
"""A UUID that makes the request safe to repeat: a repeat answers the first one's result."""


class Params(Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    """The base of what a client sends. An unknown field is an error."""


class Answer(Struct, rename="camel"):
    """The base of what the daemon sends back."""


class Call[R](Params):
    """The base of each method's request: its fields are the parameters, and `R` is the result."""

    method: ClassVar[str]

    def is_repeatable(self) -> bool:
        """Say whether a client may send the request again when the connection drops before the answer."""
        return True


class OnCapsule[R](Call[R]):
    """The base of requests about one capsule."""

    capsule_id: CapsuleId


class Page[T](Answer):
    """One page of a list."""

    items: list[T]
    """The items of this page."""
    next: str | None
    """What to pass as `after` to get the next page. Null on the last one."""


class Listing[T](Call[Page[T]], kw_only=True):
    """The base of requests that answer a list, one page at a time."""

    after: Text | None = None
    """The `next` of the previous page. Leave it out for the first."""
    limit: Annotated[int, Meta(ge=1, le=100_000)] = 100
    """The most items to answer. A page of large items may have fewer."""


@functools.cache
def answer_type(call: type[Call[Any]]) -> Any:
    """Return the type of a method's result, as its request class declares it."""
    (argument,) = get_args(call.__orig_bases__[0])  # type: ignore[attr-defined]
    if issubclass(call, Listing):
        return Page[argument]  # type: ignore[valid-type]
    return argument
