"""Reads a whole list from the daemon."""

import msgspec

from ..wire.base import Listing
from .session import Session

PAGE = 20_000


async def collect[T](session: Session, call: Listing[T]) -> list[T]:
    """Request every page of a list, and return all of the items."""
    page = await session.call(msgspec.structs.replace(call, limit=PAGE))
    items = page.items
    while page.next is not None:
        page = await session.call(msgspec.structs.replace(call, limit=PAGE, after=page.next))
        items += page.items
    return items
