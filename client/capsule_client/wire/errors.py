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

    def __init__(self, message: str, errno: str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.errno = errno
        # The parameter to change, where one is at fault, as a path such as `limits.memoryBytes`.
        self.field = field

    def to_wire(self) -> ErrorObject:
        data = {
            name: value for name, value in (("kind", self.kind), ("errno", self.errno), ("field", self.field)) if value
        }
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
    code = -32001
    kind = "notFound"


class Conflict(RpcError):
    code = -32002
    kind = "conflict"


class CapsuleEnded(RpcError):
    code = -32003
    kind = "capsuleEnded"


class Denied(RpcError):
    code = -32004
    kind = "denied"


class LimitExceeded(RpcError):
    code = -32005
    kind = "limitExceeded"


class Unsupported(RpcError):
    code = -32006
    kind = "unsupported"


class StartFailed(RpcError):
    code = -32007
    kind = "startFailed"


class FileError(RpcError):
    """`errno` is the cause's name, such as `"ENOENT"`."""

    code = -32008
    kind = "fileError"


BY_CODE = {error.code: error for error in RpcError.__subclasses__()}
BY_KIND = {error.kind: error for error in BY_CODE.values() if error.kind}


def from_wire(error: ErrorObject) -> RpcError:
    data = error.data or {}
    return BY_CODE.get(error.code, RpcError)(error.message, data.get("errno"), data.get("field"))
