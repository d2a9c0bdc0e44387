"""Doing several things at once."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import anyio


async def together[T](work: Callable[[T], Coroutine[Any, Any, object]], items: Iterable[T]) -> None:
    """Call `work` for all items at once. The first failure stops the others, and is raised as it is."""
    try:
        async with anyio.create_task_group() as group:
            for item in items:
                group.start_soon(work, item)
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None
