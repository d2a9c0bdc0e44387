"""The errors of the protocol. Each means that the request was not carried out."""

from typing import Any, ClassVar

from msgspec import Struct


class ErrorObject(Struct, omit_defaults=True):
    code: int
    message: str
    data: dict[str, Any] | None = None


class CapsuleError(Exception):
    """The base of everything that the client raises."""


class RpcError(CapsuleError):
    code: ClassVar[int] = -32603
    kind: ClassVar[str | None] = None

    def __init__(self, message: str, errno: str | None = None) -> None:
        super().__init__(message)
        self.errno = errno

    def to_wire(self) -> ErrorObject:
        data = {name: value for name, value in (("kind", self.kind), ("errno", self.errno)) if value}
        return ErrorObject(self.code, str(self), data or None)


class ParseError(RpcError):
    code = -32700


class InvalidRequest(RpcError):
    code = -32600


class MethodNotFound(RpcError):
    code = -32601


class InvalidParams(RpcError, ValueError):
    code = -32602


class NotFound(RpcError):
    code, kind = -32001, "notFound"


class Conflict(RpcError):
    code, kind = -32002, "conflict"


class CapsuleEnded(RpcError):
    code, kind = -32003, "capsuleEnded"


class Denied(RpcError):
    code, kind = -32004, "denied"


class LimitExceeded(RpcError):
    code, kind = -32005, "limitExceeded"


class Unsupported(RpcError):
    code, kind = -32006, "unsupported"


class StartFailed(RpcError):
    code, kind = -32007, "startFailed"


class FileError(RpcError):
    """`errno` is the cause's name, such as `"ENOENT"`."""

    code, kind = -32008, "fileError"


BY_CODE = {error.code: error for error in RpcError.__subclasses__()}
BY_KIND = {error.kind: error for error in BY_CODE.values() if error.kind}


def from_wire(error: ErrorObject) -> RpcError:
    return BY_CODE.get(error.code, RpcError)(error.message, (error.data or {}).get("errno"))
