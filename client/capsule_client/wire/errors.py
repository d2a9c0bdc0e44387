"""The errors of the protocol. Each means that the request was not carried out."""

from typing import Any, ClassVar

from msgspec import Struct


class ErrorObject(Struct, omit_defaults=True):
    """An error as JSON-RPC carries it."""

    code: int
    message: str
    data: dict[str, Any] | None = None


class CapsuleError(Exception):
    """The base of everything that the client raises."""


class RpcError(CapsuleError):
    """An error of the protocol: the request was not carried out.

    `field` names the parameter at fault, if one is. `errno` names the system's error, if there was one.
    """

    code: ClassVar[int] = -32603
    kind: ClassVar[str | None] = None

    def __init__(self, message: str, errno: str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.errno = errno
        # The parameter to change, where one is at fault, as a path such as `limits.memoryBytes`.
        self.field = field

    def to_wire(self) -> ErrorObject:
        """Return the error as the daemon sends it."""
        data = {
            name: value for name, value in (("kind", self.kind), ("errno", self.errno), ("field", self.field)) if value
        }
        return ErrorObject(self.code, str(self), data or None)


class ParseError(RpcError):
    """The request was not valid JSON."""

    code = -32700


class InvalidRequest(RpcError):
    """The request was not JSON-RPC 2.0."""

    code = -32600


class MethodNotFound(RpcError):
    """The daemon has no method of that name."""

    code = -32601


class InvalidParams(RpcError, ValueError):
    """A parameter is unknown, missing or has a value that is not allowed."""

    code = -32602


class NotFound(RpcError):
    """The capsule, command, image or other thing that was named does not exist."""

    code = -32001
    kind = "notFound"


class Conflict(RpcError):
    """The request clashes with what is there, such as a name that is taken or a file that the host changed."""

    code = -32002
    kind = "conflict"


class CapsuleEnded(RpcError):
    """The request needs a live capsule, and this one has ended or is ending."""

    code = -32003
    kind = "capsuleEnded"


class Denied(RpcError):
    """The policy, or the caller's rights, do not allow the request."""

    code = -32004
    kind = "denied"


class LimitExceeded(RpcError):
    """The request would pass a limit of the daemon's, or the disk is full."""

    code = -32005
    kind = "limitExceeded"


class Unsupported(RpcError):
    """The daemon cannot do this on this host, or for this capsule. The message gives the remedy."""

    code = -32006
    kind = "unsupported"


class StartFailed(RpcError):
    """The capsule's sandbox could not be set up."""

    code = -32007
    kind = "startFailed"


class FileError(RpcError):
    """A file operation failed. `errno` names the cause, such as `"ENOENT"`."""

    code = -32008
    kind = "fileError"


class BuildFailed(RpcError):
    """A step of a build failed. The message has its line, and the end of its output."""

    code = -32009
    kind = "buildFailed"


BY_CODE = {error.code: error for error in RpcError.__subclasses__()}
BY_KIND = {error.kind: error for error in BY_CODE.values() if error.kind}


def from_wire(error: ErrorObject) -> RpcError:
    """Turn an error that the daemon sent into the exception of its kind."""
    data = error.data or {}
    return BY_CODE.get(error.code, RpcError)(error.message, data.get("errno"), data.get("field"))
