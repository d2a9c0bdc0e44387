"""The method table, which handlers fill through the decorator `method`."""

import typing
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from capsule_client.wire.base import Call

from .context import Context

Handler = Callable[[Context, Any], Awaitable[Any]]


class Method(NamedTuple):
    call: type[Call[Any]]
    decode: Callable[[Any], Any]
    handler: Handler
    # Whether it only waits once it is admitted, and so may be dropped when the client has gone.
    only_waits: bool
    # Whether it is long work that is given up when nobody waits for its answer any more.
    stops_with_caller: bool
    # Whether its parameters are bulk data, which a client must not pile up in our memory.
    bulk: bool


METHODS: dict[str, Method] = {}


def method[H: Handler](
    *,
    only_waits: bool = False,
    stops_with_caller: bool = False,
    bulk: bool = False,
    calls: Iterable[type[Call[Any]]] = (),
) -> Callable[[H], H]:
    """Register a handler for the method that its `call` parameter's type names, or for each of `calls`.

    A handler runs up to its first wait before the connection's next request is looked at. It runs to its end even if
    the client leaves, unless one of the first two flags is set; `Method` explains them.
    """

    def register(handler: H) -> H:
        for call in calls or [typing.get_type_hints(handler)["call"]]:
            decode = msgspec.json.Decoder(call).decode
            METHODS[call.method] = Method(call, decode, handler, only_waits, stops_with_caller, bulk)
        return handler

    return register
