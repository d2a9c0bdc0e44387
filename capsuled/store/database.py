"""SQLite in WAL mode. A commit survives the daemon's death; only `sync` makes it survive a power cut."""

import contextlib
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import trio

from ..base.config import StartupError

FORMAT = 1
WRITES_PER_CHECKPOINT = 1000

SCHEMA = f"""
BEGIN;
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
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Database:
    def __init__(self, path: str) -> None:
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        # One lock for the life of the process, instead of a dozen system calls for each write.
        address = f"{Path(path).as_uri()}?vfs=unix-excl"
        try:
            self._connection = sqlite3.connect(address, uri=True, isolation_level=None)
            self._check_format(path)
        except sqlite3.DatabaseError as error:
            raise StartupError(f"cannot open {path}: {error}") from error
        self._cursor = self._connection.cursor()
        # Checkpoints wait for the disk, so they run in a thread, on a connection of their own.
        self._background = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        self._checkpointing = trio.Lock()
        self._writes = 0
        self._due = trio.Event()

    def _check_format(self, path: str) -> None:
        (found,) = self._connection.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise StartupError(f"{path} has format {found}, and this capsuled knows {FORMAT}; upgrade capsuled")
        self._connection.executescript(
            "PRAGMA page_size = 2048; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 33554432;"
        )
        if found == 0:
            self._connection.executescript(SCHEMA)

    def write(self, statement: str, *values: object) -> sqlite3.Cursor:
        self._writes += 1
        if self._writes == WRITES_PER_CHECKPOINT:
            self._due.set()
        return self._cursor.execute(statement, values)

    def rows(self, statement: str, *values: object) -> Sequence[Any]:
        return self._cursor.execute(statement, values).fetchall()

    def remember(self, name: str, value: object) -> Any:
        """The value that was first given under this name."""
        found = self.rows("SELECT value FROM meta WHERE name = ?", name)
        if not found:
            self.write("INSERT INTO meta VALUES (?, ?)", name, value)
        return found[0][0] if found else value

    async def sync(self) -> None:
        async with self._checkpointing:
            await trio.to_thread.run_sync(self._checkpoint, self._background)

    @staticmethod
    def _checkpoint(connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    async def serve_checkpoints(self) -> NoReturn:
        while True:
            await self._due.wait()
            with contextlib.suppress(sqlite3.OperationalError):
                # The log starts over only after a checkpoint that no write overtook. Each round has less
                # to do than the last, and the final one, which nothing can overtake, has next to nothing.
                for _ in range(3):
                    before = self._writes
                    await self.sync()
                    if before == self._writes:
                        break
                else:
                    self._checkpoint(self._connection)
            self._writes = 0
            self._due = trio.Event()
