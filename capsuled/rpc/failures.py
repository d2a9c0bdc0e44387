"""Error answers."""

import re
import sqlite3

import msgspec
import structlog
from msgspec import Raw, Struct

from capsule_client.wire import errors
from capsule_client.wire.messages import clarify

from ..link.failures import FULL, explain

log = structlog.get_logger()
LONGEST_MESSAGE = 2000

Id = str | int | float | None


class JustId(Struct):
    id: Id = None


def failure(id: Id, error: errors.RpcError) -> bytes:
    wire = error.to_wire()
    wire.message = wire.message[:LONGEST_MESSAGE].encode(errors="replace").decode()
    return msgspec.json.encode({"jsonrpc": "2.0", "id": id, "error": wire})


def unreadable(error: Exception) -> errors.RpcError:
    if isinstance(error, RecursionError):
        return errors.ParseError("the request is nested too deeply")
    if isinstance(error, UnicodeError):
        return errors.ParseError("the request is not valid UTF-8")
    return errors.ParseError(f"the request is not valid JSON: {error}")


def invalid(message: bytes | Raw, error: msgspec.ValidationError) -> bytes:
    """Build the answer to a line that is not a JSON-RPC request, with its id if that can be read."""
    try:
        # A field of the wrong type can come before the fault that makes the whole line unreadable.
        msgspec.json.decode(message, type=Raw)
        id = msgspec.json.decode(message, type=JustId).id
    except msgspec.ValidationError:
        id = None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as worse:
        return failure(None, unreadable(worse))
    return failure(id, errors.InvalidRequest(f"not a JSON-RPC 2.0 request: {error}"))


def invalid_params(error: msgspec.ValidationError) -> errors.RpcError:
    """Put msgspec's complaint about a parameter into words, and name the parameter."""
    path = re.search(r"at `\$\.([^`]+)`$", str(error))
    return errors.InvalidParams(clarify(str(error)), field=path[1] if path else None)


def as_rpc_error(error: Exception, method: str) -> errors.RpcError:
    if isinstance(error, errors.RpcError):
        return error
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL or getattr(error, "errno", None) in FULL:
        return errors.LimitExceeded("the disk of the daemon's state folder is full; delete capsules or free some space")
    log.exception("request failed", method=method)
    return errors.RpcError(f"the daemon failed, and its log says more: {explain(error)}")
