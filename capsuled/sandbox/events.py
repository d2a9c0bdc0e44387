"""What an init or a helper may say. It is untrusted, so every packet is decoded into one of these."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from capsule_client.wire.results import CleanedChild

from ..link.init_messages import StopReason

Time = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Event(Struct, tag_field="op", tag=str.lower):
    pass


class Problem(Struct):
    message: str
    kind: str | None = None
    errno: str | None = None
    field: str | None = None


class Reply(Event):
    n: int
    value: msgspec.Raw = msgspec.Raw(b"null")
    error: Problem | None = None


class Progress(Event):
    done: int
    total: int | None = None


class Hello(Event):
    version: int
    ops: list[str] | None = None


class Held(Event):
    key: str


class Found(Event):
    """A command that an earlier daemon started. Its pipes come with it."""

    id: str
    pid: int | None
    time: Time
    relayed: bool


class Ready(Event):
    pass


class Failed(Event):
    message: str


class Started(Event):
    id: str
    pid: int


class SpawnFailure(Struct):
    step: Literal["program", "directory", "user", "policy"]
    errno: str | None
    message: str


class Cleanup(Struct):
    signals: list[str]
    children: list[CleanedChild]


class Ended(Event):
    id: str
    time: Time
    pid: int | None = None
    # The exit code, or a signal's number negated.
    status: Annotated[int, Meta(ge=-128, le=255)] | None = None
    cpu_ms: int | None = None
    peak_bytes: int | None = None
    failure: SpawnFailure | None = None
    stopped: StopReason | None = None
    last_signal: str | None = None
    cleanup: Cleanup | None = None


AnyEvent = Reply | Progress | Hello | Held | Found | Ready | Failed | Started | Ended
decode_event = msgspec.json.Decoder(AnyEvent).decode
