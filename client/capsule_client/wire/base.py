"""What every method's types are made from."""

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
# Names are per caller, so root says whose it means.
Owner = Annotated[int, Meta(ge=0, lt=2**32, description="Whose it is, as a uid; by default, the caller's.")]
ReadLength = Annotated[int, Meta(ge=0, le=LARGEST_READ)]
Variables = dict[Identifier, Text]


class Params(Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    pass


class Answer(Struct, rename="camel"):
    pass


class Call[R](Params):
    """One method: its fields are the parameters, and `R` is the answer."""

    method: ClassVar[str]

    def is_repeatable(self) -> bool:
        """Whether a client may send it again when the connection drops before the answer."""
        return True


class OnCapsule[R](Call[R]):
    capsule_id: Word


class Page[T](Answer):
    items: list[T]
    next: str | None


class Listing[T](Call[Page[T]], kw_only=True):
    after: Text | None = None
    limit: Annotated[int, Meta(ge=1, le=100_000)] = 100


@functools.cache
def answer_type(call: type[Call[Any]]) -> Any:
    (argument,) = get_args(call.__orig_bases__[0])  # type: ignore[attr-defined]
    if issubclass(call, Listing):
        return Page[argument]  # type: ignore[valid-type]
    return argument
