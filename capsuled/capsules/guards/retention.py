"""Removing what has been kept long enough."""

import sqlite3
import time
from typing import NamedTuple, NoReturn

import structlog
import trio

from capsule_client.wire.errors import RpcError
from capsule_client.wire.times import parse_timespan

from ...base.config import Retention
from ...store.events import EventTable
from ...store.tables import CapsuleTable, EntryTable
from ..capsule import Capsule
from ..copies.review import Review
from ..ending import Closer
from ..registry import Registry

log = structlog.get_logger()
SHORTEST_WAIT = 0.1
LONGEST_WAIT = 3600


class Expiry(NamedTuple):
    """Deletes ended capsules and old events, and later their audit entries, when the config's retention is over."""

    retention: Retention
    capsule_table: CapsuleTable
    entry_table: EntryTable
    events: EventTable
    registry: Registry
    closer: Closer
    review: Review

    async def serve(self) -> NoReturn:
        capsules_ns, audit_ns = (parse_timespan(span) * 100 for span in (self.retention.capsules, self.retention.audit))
        while True:
            try:
                await self._delete_capsules(max(0, time.time_ns() - capsules_ns))
                while self.events.expire(max(0, time.time_ns() - min(capsules_ns, audit_ns))):
                    await trio.lowlevel.checkpoint()
                await self._delete_audits(max(0, time.time_ns() - audit_ns))
            except sqlite3.OperationalError as error:
                log.error("cannot remove what has expired", error=str(error))
            await trio.sleep(min(LONGEST_WAIT, max(SHORTEST_WAIT, min(capsules_ns, audit_ns) / 4e9)))

    async def _holds_work(self, capsule: Capsule) -> bool:
        """Say whether a capsule has changes to an overlay that were never applied, or may have."""
        if not capsule.record.has_files or capsule.record.started is None:
            return False
        if any(mounted.mount.own_copy for mounted in capsule.record.overlays):
            # It is a project's, and what was installed in it is to last.
            return True
        try:
            return any([await self.review.has_unapplied(capsule, mounted) for mounted in capsule.record.overlays])
        except RpcError, OSError:
            # The host folder has moved or gone, so the capsule may have the only copy.
            return True

    async def _delete_capsules(self, ended_before: int) -> None:
        after = 0
        while rows := self.capsule_table.ended_before(ended_before, after):
            after = rows[-1].number
            for number, _ in rows:
                # It may have been deleted while another was looked at.
                if row := self.capsule_table.get(number):
                    capsule = self.registry.load(row)
                    if not await self._holds_work(capsule) and capsule.record.ended:
                        await self.closer.delete(capsule)
                await trio.lowlevel.checkpoint()

    async def _delete_audits(self, deleted_before: int) -> None:
        for number in self.capsule_table.deleted(deleted_before):
            while self.entry_table.purge(number):
                await trio.lowlevel.checkpoint()
            self.capsule_table.remove(number)
            await trio.lowlevel.checkpoint()
