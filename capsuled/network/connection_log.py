"""A capsule's connections, in its audit: one entry for each destination and outcome, with a count."""

import contextlib
import sqlite3
import time

import msgspec
import structlog
import trio

from capsule_client.wire.results import AuditEntry, Connections
from capsule_client.wire.times import format_date

from ..base.repeats import new_id
from ..store.tables import EntryTable
from .allowlist import Destination
from .site import Site

log = structlog.get_logger()
MOST_ENTRIES = 10_000
# All that come after those are counted under this.
OTHERS = Destination("*", 0)


class Logged(msgspec.Struct):
    """An audit entry, with its row and when it last counted, on trio's clock."""

    entry: AuditEntry
    connections: Connections
    row: int | None = None
    last: float = 0


class ConnectionLog:
    def __init__(self, site: Site, table: EntryTable) -> None:
        self._site = site
        self._table = table
        self._logged: dict[tuple[Destination, bool, str | None], Logged] = {}

    def add(self, destination: Destination, *, is_allowed: bool, problem: str | None = None) -> None:
        """Count a connection. `problem` says why it was refused, or failed."""
        key = destination, is_allowed, problem
        if key not in self._logged and len(self._logged) >= MOST_ENTRIES:
            key = OTHERS, is_allowed, None
        if key not in self._logged:
            self._logged[key] = self._begin(*key)
        logged = self._logged[key]
        logged.last = trio.current_time()
        logged.connections.count += 1
        logged.connections.date_last = format_date(time.time_ns())
        # On a full disk the count is stored with a later connection.
        with contextlib.suppress(sqlite3.OperationalError):
            audit = msgspec.json.encode(logged.entry)
            logged.row = self._table.put_audit(logged.row, self._site.number, logged.entry.audit_id, audit)

    def _begin(self, destination: Destination, is_allowed: bool, problem: str | None) -> Logged:
        site = self._site
        if not is_allowed:
            log.warning("connection refused", capsule=site.capsule_id, destination=str(destination))
        now, id = format_date(time.time_ns()), new_id(None)
        connections = Connections(destination.host, destination.port or 0, is_allowed, problem, 0, now)
        entry = AuditEntry(
            audit_id=id,
            command_id=id,
            capsule_id=site.capsule_id,
            caller_uid=site.owner,
            caller_pid=0,
            date=now,
            descriptor=f"connect {destination}",
            user="",
            variable_names=[],
            decision="allowed" if is_allowed else "blocked",
            rule=None if is_allowed else problem,
            end_reason=None,
            connections=connections,
        )
        return Logged(entry, connections)

    def problems(self, seconds: float) -> list[Connections]:
        """List the connections that were refused or failed in the last so many seconds."""
        since = trio.current_time() - seconds
        return [each.connections for each in self._logged.values() if each.connections.problem and each.last >= since]
