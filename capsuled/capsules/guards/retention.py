"""Removing what has been kept long enough."""

import sqlite3
import time
from typing import NoReturn

import structlog
import trio

from capsule_client.wire.errors import RpcError
from capsule_client.wire.times import parse_timespan

from ..capsule import Capsule
from ..files.changes import has_unapplied
from ..registry import Registry

log = structlog.get_logger()
SHORTEST_WAIT = 0.1
LONGEST_WAIT = 3600


async def serve_retention(registry: Registry) -> NoReturn:
    settings = registry.services.config.retention
    capsules_ns, audit_ns = (parse_timespan(span) * 100 for span in (settings.capsules, settings.audit))
    while True:
        try:
            await _expire(registry, max(0, time.time_ns() - capsules_ns), max(0, time.time_ns() - audit_ns))
        except sqlite3.OperationalError as error:
            log.error("cannot remove what has expired", error=str(error))
        await trio.sleep(min(LONGEST_WAIT, max(SHORTEST_WAIT, min(capsules_ns, audit_ns) / 4e9)))


async def _holds_work(capsule: Capsule) -> bool:
    """Say whether a capsule has changes to an overlay that were never applied, or may have."""
    if capsule.record.discarded or capsule.record.started is None:
        return False
    try:
        return any([await has_unapplied(capsule, mounted) for mounted in capsule.record.overlays])
    except RpcError, OSError:
        # The host folder has moved or gone, so the capsule may have the only copy.
        return True


async def _expire(registry: Registry, capsules_before: int, audit_before: int) -> None:
    capsules = registry.services.capsule_table
    entries = registry.services.entry_table
    after = 0
    while rows := capsules.ended_before(capsules_before, after):
        after = rows[-1].number
        for number, _ in rows:
            # It may have been deleted while another was looked at.
            if (row := capsules.get(number)) and not await _holds_work(capsule := registry.load(row)):
                await registry.delete(capsule)
            await trio.lowlevel.checkpoint()
    for number in capsules.deleted(audit_before):
        while entries.purge(number):
            await trio.lowlevel.checkpoint()
        capsules.remove(number)
        await trio.lowlevel.checkpoint()
