"""The method table. A handler's second parameter says which method it serves."""

import dataclasses
import typing
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import trio

from capsule_client.wire.base import Call

from ..base.caller import Caller
from ..capsules.capsule import Capsule
from ..capsules.registry import Registry
from ..services import Services
from .stream import Stream


@dataclasses.dataclass
class Context:
    """What the requests of one connection share."""

    registry: Registry
    services: Services
    caller: Caller
    stream: Stream
    # By capsule: this connection's file calls take turns, so that they keep their order.
    file_turns: weakref.WeakValueDictionary[int, trio.StrictFIFOLock] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )

    def capsule(self, key: str) -> Capsule:
        return self.registry.find(self.caller, key)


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
    *, only_waits: bool = False, stops_with_caller: bool = False, bulk: bool = False
) -> Callable[[H], H]:
    """A handler runs up to its first wait before the connection's next request is looked at."""

    def register(handler: H) -> H:
        annotation = typing.get_type_hints(handler)["call"]
        for call in typing.get_args(annotation) or [annotation]:
            METHODS[call.method] = Method(
                call, msgspec.json.Decoder(call).decode, handler, only_waits, stops_with_caller, bulk
            )
        return handler

    return register
