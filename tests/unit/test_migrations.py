"""The store's migrations, without a daemon. `tests/upgrades` tries them on what the release really wrote."""

import contextlib
import json
import sqlite3

import pytest

from capsuled.store import migrations


@pytest.fixture
def first_format():
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        migrations.MIGRATIONS[0](connection)
        connection.execute("PRAGMA user_version = 1")
        yield connection


def insert(connection, record):
    connection.execute("INSERT INTO capsules (owner, id, record) VALUES (0, '', ?)", [record])


def records(connection):
    return [record for (record,) in connection.execute("SELECT record FROM capsules ORDER BY number")]


@pytest.mark.parametrize(
    ("flags", "state"),
    [
        ({}, "starting"),
        ({"status": "Running"}, "running"),
        ({"ending": {"status": "Error"}}, "ending"),
        ({"status": "Running", "ending": {"status": "Killed"}}, "ending"),
        ({"status": "Finished", "ending": {"status": "Finished"}, "ended": 1}, "ended"),
        ({"status": "Killed", "ending": {"status": "Killed"}, "ended": 1, "discarded": True}, "discarded"),
    ],
)
def test_the_first_formats_flags_become_a_state(first_format, flags, state):
    insert(first_format, json.dumps({"name": "é", **flags}).encode())
    insert(first_format, None)
    migrations.migrate(first_format, 1)
    migrated, deleted = records(first_format)
    assert (json.loads(migrated)["state"], json.loads(migrated)["name"], deleted) == (state, "é", None)


def test_a_migration_that_fails_leaves_the_store_as_it_was(first_format):
    before = [b'{"status": "Running"}', b"{broken"]
    for record in before:
        insert(first_format, record)
    with pytest.raises(ValueError, match="Expecting"):
        migrations.migrate(first_format, 1)
    assert records(first_format) == before
    assert first_format.execute("PRAGMA user_version").fetchone() == (1,)
