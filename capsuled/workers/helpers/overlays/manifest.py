"""The manifest: what the host folder and the capsule's copy held when they last agreed, entry by entry.

It is a SQLite file with a row for each folder. An overlay on a stored copy keeps only the rows that differ from that
copy's manifest. Capsules outlive upgrades, so this format is stored data.
"""

import contextlib
import json
import os
import sqlite3
import stat
from typing import NamedTuple

from ....link.state_paths import manifest_file
from .paths import above

# The two sides, as indexes into `Agreed.stamps` and `Keys`.
HOST = 0
COPY = 1
SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS keys (path BLOB PRIMARY KEY, host INT, copy INT, stored INT, subfolders BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS folders (path BLOB PRIMARY KEY, entries TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS repositories (path BLOB PRIMARY KEY, refs TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS hidden (path BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS writing (side INT NOT NULL, paths TEXT NOT NULL);
"""


class Agreed(NamedTuple):
    """A file, folder or link on which both sides agreed."""

    mode: int
    size: int
    digest: int
    # For each side, the stamp that the entry had there. While it has that still, it need not be read. 0 matches none.
    stamps: list[int]


def unknown() -> Agreed:
    """Stand in for an entry of which it is not known what both sides agreed on. It is equal to none."""
    return Agreed(0, 0, 0, [0, 0])


class Keys(NamedTuple):
    """What lets a scan pass over a folder. 0 matches nothing."""

    # For each side, a hash of all of the folder's stamps at a time when it had no change.
    host: int = 0
    copy: int = 0
    # The stamp of the folder in the stored copy, while that and all beneath it are still what was agreed on.
    stored: int = 0
    # Their names, with a slash between each two.
    subfolders: str = ""


NO_KEYS = Keys()


class Manifest:
    """Reads an overlay's manifest. Changes are kept in memory until `commit`."""

    def __init__(self, folder: str, stored: str | None = None) -> None:
        """`stored` is the folder of the stored copy beneath the overlay, if there is one."""
        self._own = sqlite3.connect(manifest_file(folder))
        self._own.executescript(SCHEMA)
        self._sources = [self._own]
        if stored:
            self._sources.append(sqlite3.connect(f"file:{manifest_file(stored)}?immutable=1", uri=True))
        self._folders: dict[str, dict[str, Agreed]] = {}
        self._changed_folders: set[str] = set()
        self._changed_keys: set[str] = set()
        self._changed_refs: set[str] = set()
        self.keys: dict[str, Keys] = {}
        # For each git repository, by its git folder: the value of each ref.
        self.repositories: dict[str, dict[str, str]] = {}
        # The files that were once hidden for being ignored. They stay so, whatever git says later.
        self.hidden: set[str] = set()
        self._is_writing_over = False
        for source in reversed(self._sources):
            self.hidden.update(os.fsdecode(path) for (path,) in source.execute("SELECT path FROM hidden"))
            for path, host, copy, in_store, subfolders in source.execute("SELECT * FROM keys"):
                self.keys[os.fsdecode(path)] = Keys(host, copy, in_store, os.fsdecode(subfolders))
            for path, refs in source.execute("SELECT * FROM repositories"):
                self.repositories[os.fsdecode(path)] = json.loads(refs)
        self._stored_hidden = set(self.hidden)

    def folder(self, path: str) -> dict[str, Agreed]:
        """Return a folder's entries by name."""
        if path not in self._folders:
            self._folders[path] = self._load(path) if path in self.keys else {}
        return self._folders[path]

    def _load(self, path: str) -> dict[str, Agreed]:
        for source in self._sources:
            for (text,) in source.execute("SELECT entries FROM folders WHERE path = ?", [os.fsencode(path)]):
                return {name: Agreed._make(fields) for name, fields in json.loads(text).items()}
        return {}

    def get(self, path: str) -> Agreed | None:
        folder, _, name = path.rpartition("/")
        return self.folder(folder).get(name)

    def set_keys(self, folder: str, **keys: int) -> None:
        self.keys[folder] = self.keys.get(folder, NO_KEYS)._replace(**keys)  # type: ignore[arg-type]
        self._changed_keys.add(folder)

    def agree(self, path: str, entry: Agreed | None) -> None:
        """Record that both sides now have this entry at a path, or none."""
        folder, _, name = path.rpartition("/")
        entries = self.folder(folder)
        if entry:
            entries[name] = entry
        else:
            entries.pop(name, None)
        self._changed_folders.add(folder)
        if self.keys.get(folder, NO_KEYS)[:3] != (0, 0, 0) or folder not in self.keys:
            self.set_keys(folder, host=0, copy=0, stored=0)
            for outer in above(folder):
                self.set_keys(outer, stored=0)

    def restamp(self, path: str, side: int, stamp: int) -> None:
        """Record a new stamp for an entry that was found unchanged on one side."""
        folder, _, name = path.rpartition("/")
        stamps = self.folder(folder)[name].stamps
        if stamps[side] != stamp:
            stamps[side] = stamp
            self._changed_folders.add(folder)

    def agree_on_refs(self, repository: str, refs: dict[str, str]) -> None:
        if self.repositories.get(repository) != refs:
            self.repositories[repository] = refs
            self._changed_refs.add(repository)

    def begin_writing(self, side: int, paths: list[str]) -> None:
        """Store at once which paths are about to be written on a side, in case the outcome never is."""
        if paths:
            with contextlib.suppress(sqlite3.OperationalError), self._own as own:
                own.execute("INSERT INTO writing VALUES (?, ?)", [side, json.dumps(paths)])

    def unfinished_writing(self) -> list[tuple[int, list[str]]]:
        return [(side, json.loads(paths)) for side, paths in self._own.execute("SELECT * FROM writing")]

    def end_writing(self) -> None:
        """Have the next commit say that the outcome of all writing is known."""
        self._is_writing_over = True

    def commit(self) -> None:
        """Store all changes, or none."""
        for path in self._changed_folders:
            names = "/".join(name for name, entry in self._folders[path].items() if stat.S_ISDIR(entry.mode))
            self.keys[path] = self.keys[path]._replace(subfolders=names)
        keys = [(path, self.keys[path]) for path in self._changed_keys | self._changed_folders]
        with self._own as own:
            rows = ((os.fsencode(path), *key[:3], os.fsencode(key.subfolders)) for path, key in keys)
            own.executemany("REPLACE INTO keys VALUES (?, ?, ?, ?, ?)", rows)
            folders = ((os.fsencode(path), json.dumps(self._folders[path])) for path in self._changed_folders)
            own.executemany("REPLACE INTO folders VALUES (?, ?)", folders)
            refs = ((os.fsencode(path), json.dumps(self.repositories[path])) for path in self._changed_refs)
            own.executemany("REPLACE INTO repositories VALUES (?, ?)", refs)
            hidden = ([os.fsencode(path)] for path in self.hidden - self._stored_hidden)
            own.executemany("REPLACE INTO hidden VALUES (?)", hidden)
            if self._is_writing_over:
                own.execute("DELETE FROM writing")
        self._is_writing_over = False
        for changed in (self._changed_keys, self._changed_folders, self._changed_refs):
            changed.clear()

    def commit_if_there_is_room(self) -> None:
        """Store all changes, unless the disk is full. The next scan then finds the two sides equal, and notes that."""
        with contextlib.suppress(sqlite3.OperationalError):
            self.commit()

    def close(self) -> None:
        for source in self._sources:
            source.close()
