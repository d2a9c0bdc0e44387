"""The store's queries. Records are opaque JSON here, and an owner of None means any."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .database import Database

BATCH = 200


class Row(NamedTuple):
    number: int
    record: bytes


class EntryRow(NamedTuple):
    number: int
    capsule: int
    # None once retention has removed it.
    record: bytes | None


class CapsuleTable:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._numbers = itertools.count(int(database.rows("SELECT coalesce(max(number), 0) + 1 FROM capsules")[0][0]))

    def new_number(self) -> int:
        return next(self._numbers)

    def put(self, number: int, owner: int, id: str, name: str | None, ended: int | None, record: bytes | None) -> None:
        statement = (
            "INSERT INTO capsules VALUES (?, ?, ?, ?4, ?5, ?6)"
            " ON CONFLICT DO UPDATE SET name = ?4, ended = ?5, record = ?6"
        )
        self._database.write(statement, number, owner, id, name, ended, record)

    def get(self, number: int) -> Row | None:
        return next(iter(self._select("number = ?", number)), None)

    def with_id(self, owner: int | None, id: str) -> list[Row]:
        return self._select("id = ?1 AND (?2 IS NULL OR owner = ?2) ORDER BY owner", id, owner)

    def with_prefix(self, owner: int | None, prefix: str) -> list[Row]:
        return self._select("id >= ?1 AND id < ?1 || '~' AND (?2 IS NULL OR owner = ?2) LIMIT 2", prefix, owner)

    def with_name(self, owner: int, name: str) -> list[Row]:
        return self._select("name = ? AND owner = ? ORDER BY ended IS NOT NULL, number DESC LIMIT 1", name, owner)

    def after(self, owner: int | None, number: int) -> list[Row]:
        return self._select(f"number > ?1 AND (?2 IS NULL OR owner = ?2) ORDER BY number LIMIT {BATCH}", number, owner)

    def unsettled(self) -> list[Row]:
        """List the capsules that have not ended, or have an entry whose result is not stored."""
        return self._select("(ended IS NULL OR number IN (SELECT capsule FROM entries WHERE NOT finished))")

    def ended_before(self, time: int, after: int) -> list[Row]:
        return self._select(f"ended < ? AND number > ? ORDER BY number LIMIT {BATCH}", time, after)

    def _select(self, condition: str, *values: object) -> list[Row]:
        statement = f"SELECT number, record FROM capsules WHERE record IS NOT NULL AND {condition}"
        return [Row(*row) for row in self._database.rows(statement, *values)]

    def audited(self, owner: int | None, key: str) -> int | None:
        """Return the number of the newest capsule with this id or name, deleted or not."""
        statement = (
            "SELECT max(number) FROM capsules WHERE (id = lower(?1) OR name = ?1) AND (?2 IS NULL OR owner = ?2)"
        )
        number: int | None = self._database.rows(statement, key, owner)[0][0]
        return number

    def deleted(self, before: int) -> list[int]:
        rows = self._database.rows("SELECT number FROM capsules WHERE record IS NULL AND ended < ?", before)
        return [number for (number,) in rows]

    def remove(self, number: int) -> None:
        self._database.write("DELETE FROM capsules WHERE number = ?", number)


class EntryTable:
    _RECORDS = "SELECT number, record FROM entries WHERE capsule = ? AND record IS NOT NULL"
    _JOINED = "FROM entries e JOIN capsules c ON c.number = e.capsule WHERE (?2 IS NULL OR c.owner = ?2)"

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, capsule: int, id: str, audit: bytes, record: bytes) -> int:
        statement = "INSERT INTO entries VALUES (NULL, ?, ?, 0, 0, ?, ?)"
        return self._database.write(statement, capsule, id, audit, record).lastrowid or 0

    def update(self, number: int, finished: bool, size: int, audit: bytes, record: bytes) -> None:
        statement = "UPDATE entries SET finished = ?, size = ?, audit = ?, record = ? WHERE number = ?"
        self._database.write(statement, finished, size, audit, record, number)

    def put_audit(self, number: int | None, capsule: int, id: str, audit: bytes) -> int:
        """Store an audit entry that belongs to no entry of a queue, and return the number by which to replace it."""
        statement = "INSERT INTO entries VALUES (?, ?, ?, 1, 0, ?4, NULL) ON CONFLICT DO UPDATE SET audit = ?4"
        added = self._database.write(statement, number, capsule, id, audit).lastrowid
        return number or added or 0

    def remove(self, number: int) -> None:
        self._database.write("DELETE FROM entries WHERE number = ?", number)

    def find(self, owner: int | None, id: str, *, prefix: bool = False) -> list[EntryRow]:
        match = "e.id >= ?1 AND e.id < ?1 || '~'" if prefix else "e.id = ?1"
        statement = f"SELECT e.number, e.capsule, e.record {self._JOINED} AND {match} AND c.record IS NOT NULL LIMIT 9"
        return [EntryRow(*row) for row in self._database.rows(statement, id, owner)]

    def after(self, capsule: int, number: int) -> list[Row]:
        statement = f"{self._RECORDS} AND number > ? ORDER BY number LIMIT {BATCH}"
        return [Row(*row) for row in self._database.rows(statement, capsule, number)]

    def newest(self, capsule: int, count: int) -> list[Row]:
        statement = f"{self._RECORDS} ORDER BY number DESC LIMIT ?"
        return [Row(*row) for row in reversed(self._database.rows(statement, capsule, count))]

    def unfinished(self) -> list[EntryRow]:
        statement = "SELECT number, capsule, record FROM entries WHERE NOT finished AND record IS NOT NULL ORDER BY 1"
        return [EntryRow(*row) for row in self._database.rows(statement)]

    def sizes(self) -> Sequence[tuple[int, int]]:
        """List each capsule's number with the bytes that its finished entries take."""
        return self._database.rows("SELECT capsule, sum(size) FROM entries NOT INDEXED GROUP BY capsule")

    def oldest_finished(self, capsule: int) -> Sequence[tuple[int, str, int]]:
        """List the number, id and size of a capsule's oldest finished entries, but never of its newest."""
        statement = f"SELECT number, id, size FROM entries WHERE capsule = ? AND size > 0 ORDER BY 1 LIMIT {BATCH}"
        return self._database.rows(statement, capsule)[:-1]

    def forget(self, number: int) -> None:
        """Drop an entry's record, and keep its audit entry."""
        self._database.write("UPDATE entries SET record = NULL, size = 0 WHERE number = ?", number)

    def audit(self, owner: int | None, id: str) -> Sequence[tuple[bytes]]:
        return self._database.rows(f"SELECT audit {self._JOINED} AND e.id = ?1 ORDER BY e.number DESC", id, owner)

    def audits_after(self, capsule: int, number: int) -> list[Row]:
        statement = f"SELECT number, audit FROM entries WHERE capsule = ? AND number > ? ORDER BY number LIMIT {BATCH}"
        return [Row(*row) for row in self._database.rows(statement, capsule, number)]

    def strip(self, capsule: int, after: int) -> int | None:
        """Drop a batch of a capsule's records, keep their audit entries, and say where the batch ended."""
        batch = f"SELECT number FROM entries WHERE capsule = ? AND number > ? ORDER BY number LIMIT {BATCH}"
        statement = f"UPDATE entries SET record = NULL, finished = 1 WHERE number IN ({batch}) RETURNING number"
        done = self._database.write(statement, capsule, after).fetchall()
        return max(done)[0] if len(done) == BATCH else None

    def purge(self, capsule: int) -> bool:
        """Remove a batch of a capsule's entries, and say whether any may be left."""
        batch = f"SELECT number FROM entries WHERE capsule = ? LIMIT {BATCH}"
        return self._database.write(f"DELETE FROM entries WHERE number IN ({batch})", capsule).rowcount == BATCH


class NamedTable:
    """Things that an owner knows by name: images, volumes, networks and checkpoints."""

    def __init__(self, database: Database, kind: str) -> None:
        self._database = database
        self._kind = kind

    def put(self, owner: int, name: str, record: bytes) -> None:
        self._database.write("REPLACE INTO named VALUES (?, ?, ?, ?)", self._kind, owner, name, record)

    def find(self, owner: int | None, name: str) -> list[bytes]:
        statement = (
            "SELECT record FROM named WHERE kind = ?1 AND name = ?2 AND (?3 IS NULL OR owner = ?3) ORDER BY owner"
        )
        return [record for (record,) in self._database.rows(statement, self._kind, name, owner)]

    def containing(self, owner: int, text: str) -> list[bytes]:
        statement = "SELECT record FROM named WHERE kind = ? AND owner = ? AND instr(record, ?)"
        return [record for (record,) in self._database.rows(statement, self._kind, owner, text.encode())]

    def all(self, owner: int | None) -> list[bytes]:
        statement = "SELECT record FROM named WHERE kind = ?1 AND (?2 IS NULL OR owner = ?2) ORDER BY name, owner"
        return [record for (record,) in self._database.rows(statement, self._kind, owner)]

    def remove(self, owner: int, name: str) -> None:
        self._database.write("DELETE FROM named WHERE kind = ? AND owner = ? AND name = ?", self._kind, owner, name)

    def clear(self) -> None:
        self._database.write("DELETE FROM named WHERE kind = ?", self._kind)
