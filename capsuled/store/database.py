"""SQLite in WAL mode. A commit survives the daemon's death; only `sync` makes it survive a power cut."""

import contextlib
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import trio

from ..base.concurrency import Notifier
from ..base.config import StartupError
from .migrations import FORMAT, migrate

WRITES_PER_CHECKPOINT = 1000


class Database:
    def __init__(self, path: str) -> None:
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        # One lock for the life of the process, instead of a dozen system calls for each write.
        address = f"{Path(path).as_uri()}?vfs=unix-excl"
        try:
            self._connection = sqlite3.connect(address, uri=True, isolation_level=None)
            self._set_up(path)
        except sqlite3.DatabaseError as error:
            raise StartupError(f"cannot open {path}: {error}") from error
        self._cursor = self._connection.cursor()
        # Checkpoints wait for the disk, so they run in a thread, on a connection of their own.
        self._background = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        self._checkpointing = trio.Lock()
        self._writes = 0
        self._due = trio.Event()
        self.written = Notifier()

    def _set_up(self, path: str) -> None:
        (found,) = self._connection.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise StartupError(f"{path} has format {found}, and this capsuled knows {FORMAT}; upgrade capsuled")
        self._connection.executescript(
            "PRAGMA page_size = 2048; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 33554432;"
        )
        migrate(self._connection, found)

    def write(self, statement: str, *values: object) -> sqlite3.Cursor:
        self._writes += 1
        self.written.notify()
        if self._writes == WRITES_PER_CHECKPOINT:
            self._due.set()
        return self._cursor.execute(statement, values)

    def rows(self, statement: str, *values: object) -> Sequence[Any]:
        return self._cursor.execute(statement, values).fetchall()

    def remember(self, name: str, value: object) -> Any:
        """Store a value under a name unless it has one, and return the value that it then has."""
        found = self.rows("SELECT value FROM meta WHERE name = ?", name)
        if not found:
            self.write("INSERT INTO meta VALUES (?, ?)", name, value)
        return found[0][0] if found else value

    async def sync(self) -> None:
        """Wait until all that was written would survive a power cut."""
        async with self._checkpointing:
            await trio.to_thread.run_sync(self._checkpoint, self._background)

    @staticmethod
    def _checkpoint(connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    async def serve_checkpoints(self) -> NoReturn:
        """Move the write-ahead log into the database now and then, so that it stays short."""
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
