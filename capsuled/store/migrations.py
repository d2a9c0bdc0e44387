"""The store's formats. Each migration makes the next one, and an empty store goes through them all.

A migration that has been released never changes, and uses no type that may. To change what is stored, add one.
"""

import json
import re
import sqlite3
from collections.abc import Callable
from typing import Any

from capsule_client.wire.times import format_timespan

FIRST_SCHEMA = """
CREATE TABLE meta (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
-- A deleted capsule keeps its row, with no record, for as long as its audit entries last.
CREATE TABLE capsules (
    number INTEGER PRIMARY KEY, owner INTEGER NOT NULL, id TEXT NOT NULL, name TEXT,
    ended INTEGER, record BLOB
);
CREATE INDEX capsules_by_id ON capsules (id);
CREATE INDEX capsules_by_name ON capsules (name) WHERE name IS NOT NULL;
CREATE TABLE entries (
    number INTEGER PRIMARY KEY, capsule INTEGER NOT NULL, id TEXT NOT NULL,
    finished INTEGER NOT NULL, size INTEGER NOT NULL, audit BLOB NOT NULL, record BLOB
);
CREATE INDEX entries_by_id ON entries (id);
CREATE INDEX entries_by_capsule ON entries (capsule);
CREATE TABLE named (
    kind TEXT NOT NULL, owner INTEGER NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL,
    PRIMARY KEY (kind, name, owner)
) WITHOUT ROWID;
"""


def _create_tables(connection: sqlite3.Connection) -> None:
    for statement in FIRST_SCHEMA.split(";"):
        connection.execute(statement)


def _state_of(record: dict[str, Any]) -> str:
    if record.get("ended"):
        return "discarded" if record.get("discarded") else "ended"
    if record.get("ending"):
        return "ending"
    return "running" if record.get("status") == "Running" else "starting"


def _add_state_and_options(connection: sqlite3.Connection) -> None:
    """Replace a capsule's flags by its state, and gather what its forks inherit under `options`."""
    numbers = connection.execute("SELECT number FROM capsules WHERE record IS NOT NULL").fetchall()
    for (number,) in numbers:
        record = json.loads(connection.execute("SELECT record FROM capsules WHERE number = ?", [number]).fetchone()[0])
        record["state"] = _state_of(record)
        options = {name: record.pop(name) for name in ("image", "labels", "ephemeral") if name in record}
        for old, new in (("maximum_duration", "maximumDuration"), ("idle_timeout", "idleTimeout")):
            if old in record:
                options[new] = format_timespan(record.pop(old))
        record["options"] = options | {"endsWithClient": "client" in record}
        record.pop("status", None)
        record.pop("discarded", None)
        connection.execute("UPDATE capsules SET record = ? WHERE number = ?", [json.dumps(record).encode(), number])


NOW = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
# Triggers write the events, so that none can be missed: each is stored together with the change that it tells of.
EVENTS_SCHEMA = f"""
CREATE TABLE events (
    number INTEGER PRIMARY KEY, time INTEGER NOT NULL, capsule INTEGER NOT NULL, kind TEXT NOT NULL, command TEXT,
    outcome TEXT
);
CREATE TRIGGER capsule_added AFTER INSERT ON capsules BEGIN
    INSERT INTO events VALUES (NULL, {NOW}, NEW.number, 'created', NULL, NULL);
END;
CREATE TRIGGER capsule_changed AFTER UPDATE ON capsules BEGIN
    INSERT INTO events SELECT NULL, {NOW}, NEW.number, kind, NULL,
        iif(kind = 'ended', json_extract(now, '$.ending.status', '$.service.exitStatus'), NULL)
    FROM (
        SELECT now, CASE
            WHEN now IS NULL THEN 'deleted'
            WHEN OLD.ended IS NULL AND NEW.ended IS NOT NULL THEN 'ended'
            WHEN json_extract(now, '$.state') = 'running' AND json_extract(was, '$.state') IS NULL THEN 'started'
            WHEN json_extract(now, '$.state') = 'running' AND json_extract(was, '$.state') = 'renewing' THEN 'restored'
            WHEN json_extract(now, '$.is_paused') IS NOT json_extract(was, '$.is_paused')
                THEN iif(json_extract(now, '$.is_paused'), 'paused', 'unpaused')
        END AS kind FROM (SELECT CAST(OLD.record AS TEXT) AS was, CAST(NEW.record AS TEXT) AS now)
    ) WHERE kind IS NOT NULL;
END;
CREATE TRIGGER entry_added AFTER INSERT ON entries
WHEN NEW.record IS NOT NULL AND json_extract(CAST(NEW.record AS TEXT), '$.is_passing') IS NULL BEGIN
    INSERT INTO events VALUES (NULL, {NOW}, NEW.capsule, 'commandQueued', NEW.id, NULL);
END;
CREATE TRIGGER entry_finished AFTER UPDATE OF finished ON entries WHEN NEW.finished AND NOT OLD.finished BEGIN
    INSERT INTO events VALUES (
        NULL, {NOW}, NEW.capsule, 'commandEnded', NEW.id,
        json_extract(CAST(NEW.record AS TEXT), '$.end_reason', '$.exit_code')
    );
END;
"""


def _add_events(connection: sqlite3.Connection) -> None:
    for statement in re.split(r"\n(?=CREATE)", EVENTS_SCHEMA):
        connection.execute(statement)


MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_create_tables, _add_state_and_options, _add_events]
FORMAT = len(MIGRATIONS)


def migrate(connection: sqlite3.Connection, found: int) -> None:
    """Bring a store from the format `found` to the newest. Each step happens whole or not at all."""
    for number, migration in enumerate(MIGRATIONS[found:], found + 1):
        with connection:
            connection.execute("BEGIN")
            migration(connection)
            connection.execute(f"PRAGMA user_version = {number}")
