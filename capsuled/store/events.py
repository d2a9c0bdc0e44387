"""Reading the events that the store's triggers write."""

import msgspec

from capsule_client.wire.errors import NotFound
from capsule_client.wire.events import Event
from capsule_client.wire.times import format_date

from .database import Database

BATCH = 1000


class EventTable:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.written = database.written

    def newest(self) -> int:
        return int(self._database.rows("SELECT coalesce(max(number), 0) FROM events")[0][0])

    def after(self, owner: int | None, cursor: int) -> tuple[list[Event], int]:
        """Look at a batch of events after a cursor. Return an owner's among them, and where the batch ended."""
        oldest, newest = self._database.rows("SELECT min(number) FROM events")[0][0] or 1, self.newest()
        if cursor > newest or 0 < cursor < oldest - 1:
            raise NotFound(f"the events after {cursor} have expired, or are another daemon's", field="after")
        cursor = max(cursor, oldest - 1)
        statement = (
            "SELECT e.number, time, kind, c.id, c.name, command, outcome FROM events e JOIN capsules c"
            " ON c.number = capsule WHERE e.number > ?1 AND e.number <= ?1 + ?2 AND (?3 IS NULL OR owner = ?3)"
            " ORDER BY 1"
        )
        events = [
            Event(number, format_date(time * 10**6), *facts, *msgspec.json.decode(outcome or "[null, null]"))
            for number, time, *facts, outcome in self._database.rows(statement, cursor, BATCH, owner)
        ]
        return events, min(newest, cursor + BATCH)

    def expire(self, before_ns: int) -> bool:
        """Remove a batch of old events, and say whether more may be left. The newest stays, to number the next."""
        statement = (
            f"DELETE FROM events WHERE time < ? AND number < (SELECT min(number) + {BATCH} FROM events) AND number < ?"
        )
        return self._database.write(statement, before_ns // 10**6, self.newest()).rowcount == BATCH
