"""Turns requests into bytes, and bytes into messages, with no I/O."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ..wire.base import Call, answer_type
from ..wire.commands import OutputChunk
from ..wire.errors import ErrorObject, InvalidParams, LimitExceeded, from_wire
from ..wire.framing import LONGEST_REQUEST, Lines

CALL_ID = 1
PING_ID = 0
BYTES = bytes, bytearray, memoryview


class Message(msgspec.Struct):
    """An answer or a notification from the daemon, with its content not yet decoded."""

    id: int | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: ErrorObject | None = None
    method: str | None = None
    params: msgspec.Raw = msgspec.Raw(b"null")


def _plain(value: object) -> object:
    """Convert a path or a mapping, which msgspec cannot encode, to a string or a dict."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _as_text(value: Any) -> Any:
    """Decode any bytes within a value as UTF-8. They would be sent as base64, which only `data` is read as."""
    if isinstance(value, dict):
        return {_as_text(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return str(value, "utf-8", "surrogateescape") if isinstance(value, BYTES) else value


_encode = msgspec.json.Encoder().encode
decode_chunk = msgspec.json.Decoder(OutputChunk).decode
_decode = msgspec.json.Decoder(Message).decode


def encode_call(call: Call[Any], id: int | None = CALL_ID) -> bytes:
    """Encode a request as one line. With no id it is a notification, which gets no answer."""
    params = msgspec.to_builtins(call, builtin_types=BYTES, enc_hook=_plain)
    for name, value in params.items():
        if name not in ("data", "secrets") and not isinstance(value, str | int):
            params[name] = _as_text(value)
    request = {"jsonrpc": "2.0", "method": call.method, "params": params}
    if id is not None:
        request["id"] = id
    try:
        line = _encode(request)
    except UnicodeEncodeError as error:
        raise InvalidParams(f"{error.object[:100]!r} is not valid Unicode, which a request must be") from None
    if len(line) > LONGEST_REQUEST:
        raise LimitExceeded("a request holds at most 16 MiB; send large input with `input`, or as a file")
    return line + b"\n"


@functools.cache
def _answer_decoder(call: type[Call[Any]]) -> Callable[[msgspec.Raw], Any]:
    return msgspec.json.Decoder(answer_type(call)).decode


def decode_answer[R](call: Call[R], message: Message) -> R:
    """Return the result in the answer to a request, or raise its error."""
    if message.error:
        raise from_wire(message.error)
    answer: R = _answer_decoder(type(call))(message.result)
    return answer


class MessageReader:
    """Collects the bytes of one connection into messages."""

    def __init__(self) -> None:
        self._lines = Lines()

    def feed(self, data: bytes) -> list[Message]:
        """Return the messages that `data` completes."""
        return [_decode(line) for line in self._lines.feed(data) if line]
