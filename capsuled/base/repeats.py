"""Telling a request that is sent again from another one under the same id."""

import hashlib
import uuid

import msgspec

from capsule_client.wire.errors import Conflict

_canonical = msgspec.json.Encoder(order="deterministic").encode


def new_id(given: str | None) -> str:
    """Return the id that a request gave, in lower case, or make one up."""
    return given.lower() if given else str(uuid.uuid4())


def fingerprint_of(call: msgspec.Struct, **replaced: object) -> str:
    """Hash a request, so that it need not be kept. `replaced` evens out the fields that may differ in a repeat."""
    call = msgspec.structs.replace(call, **replaced)
    return hashlib.blake2b(type(call).__name__.encode() + _canonical(call), digest_size=16).hexdigest()


def require_repeat(id: str, original: str, fingerprint: str) -> None:
    """Refuse a request under a used id, unless it has the fingerprint of the original."""
    if fingerprint != original:
        raise Conflict(f"id {id} was used for a request with other parameters; use a new id", field="id")
