"""Passing on what a helper writes to a pipe."""

import os
from collections.abc import Awaitable, Callable, Mapping

import trio

from ..link.ops import Op
from ..linux.descriptors import closing
from ..linux.pipes import enlarge
from .launcher import Helper


async def stream_from[Fields: Mapping[str, object]](
    helper: Helper, op: Op[Fields, None], fields: Fields, send: Callable[[bytes], Awaitable[None]], piece_bytes: int
) -> None:
    """Make a request that takes a pipe, and give `send` what comes through it, in pieces of at most this size."""
    reading, writing = os.pipe()
    enlarge(reading)
    with closing(writing):
        pending = helper.channel.request(op, fields, fds=[writing])
    async with trio.lowlevel.FdStream(reading) as pipe:
        while piece := await pipe.receive_some(piece_bytes):
            await send(piece)
    await pending.get()
