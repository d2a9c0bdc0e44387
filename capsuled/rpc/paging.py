"""Pages of a list."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import trio

from capsule_client.wire.base import MIB, Listing, Page
from capsule_client.wire.errors import InvalidParams

from ..store.tables import Row

# A page ends early once it is this large, whatever its limit.
PAGE_BYTES = 16 * MIB
ITEMS_PER_TURN = 50
BAD_POSITION = "`after` must be the `next` of an earlier page"


def position(call: Listing[Any]) -> int:
    """Return the number of the row after which a page starts."""
    after = call.after or "0"
    if not (after.isascii() and after.isdigit() and len(after) < 18):
        raise InvalidParams(BAD_POSITION, field="after")
    return int(after)


def hex_position(call: Listing[Any]) -> str:
    """Return where a page of paths starts. That is in hex, since a name need not be UTF-8."""
    try:
        return bytes.fromhex(call.after or "").hex()
    except ValueError:
        raise InvalidParams(BAD_POSITION, field="after") from None


def rows_after(fetch: Callable[[int], list[Row]], number: int) -> Iterator[Row]:
    while rows := fetch(number):
        yield from rows
        number = rows[-1].number


async def page[T](call: Listing[T], items: Iterable[tuple[object, T | None]]) -> Page[Any]:
    """Fill a page from pairs of a position and an item. An item of None is one that does not match."""
    encoded: list[msgspec.Raw] = []
    size = 0
    last = None
    for count, (place, item) in enumerate(items, 1):
        if count % ITEMS_PER_TURN == 0:
            await trio.lowlevel.checkpoint()
        if item is None:
            continue
        if len(encoded) == call.limit or size > PAGE_BYTES:
            return Page(encoded, str(last))
        encoded.append(msgspec.Raw(msgspec.json.encode(item)))
        size = size + len(encoded[-1])
        last = place
    return Page(encoded, None)


async def page_by_name[T](call: Listing[T], items: dict[str, T]) -> Page[Any]:
    return await page(call, ((name, items[name]) for name in sorted(items) if name > (call.after or "")))
