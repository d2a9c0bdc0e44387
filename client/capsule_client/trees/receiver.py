"""Writing a tree from a stream.

Names are single components, and everything goes through folder descriptors with no link followed, so no stream can
write outside its destination. Each new file or folder appears whole, so a copy that is cut short can be repeated.
"""

import contextlib
import os
import stat
from io import BufferedIOBase

from ..wire.descriptors import closing
from . import records
from .records import DEEPEST, BrokenStream, Progress, name_in_error, read_content, read_record
from .removal import FOLDER
from .staging import clear_leftover, create, parent_of, staged
from .writing import fill, replace_entry, write_file

MALFORMED = "the tree's stream is malformed"
WRITTEN_IN_PLACE = (stat.S_IFREG, stat.S_IFCHR, stat.S_IFIFO)


def _look(parent: int, name: str | bytes, *, follow: bool = False) -> os.stat_result | None:
    """Return an entry's `stat`, or None if there is no such entry."""
    try:
        return os.stat(name, dir_fd=parent, follow_symlinks=follow)
    except FileNotFoundError:
        return None


def _kept_mode(old: os.stat_result | None, mode: int) -> int:
    """Return the mode of the file that is being replaced or, if there is none, `mode`."""
    return old.st_mode & 0o1777 if old and stat.S_ISREG(old.st_mode) else mode


def _make_special(parent: int, name: bytes, mode: int, target: bytes | None) -> None:
    """Make a link to `target`, or else a FIFO."""
    if target is None:
        os.mkfifo(name, mode, dir_fd=parent)
    else:
        os.symlink(target, name, dir_fd=parent)


def _move_in(source: int, source_name: str | bytes, parent: int, name: str | bytes) -> None:
    """Rename a finished entry into place. A folder merges with one that someone has made there meanwhile."""
    old = _look(parent, name)
    if not (old and stat.S_ISDIR(old.st_mode)):
        os.rename(source_name, name, src_dir_fd=source, dst_dir_fd=parent)
        return
    with (
        closing(os.open(source_name, FOLDER, dir_fd=source)) as ours,
        closing(os.open(name, FOLDER, dir_fd=parent)) as theirs,
    ):
        for child in os.listdir(ours):
            _move_in(ours, child, theirs, child)


class Receiver:
    """Writes the tree that a stream holds.

    It merges into folders that exist, and replaces links and files; a replaced file keeps its mode. Set-id bits are
    dropped.
    """

    def __init__(self, stream: BufferedIOBase, progress: Progress, *, follows: bool = False) -> None:
        """Prepare to read a stream. `follows` lets a lone file be written through a link at the destination."""
        self._stream = stream
        self._progress = progress
        self._follows = follows

    def receive(self, path: bytes) -> None:
        """Write the stream's file or folder at a path. Raises `InterruptedError` if the sender could not go on."""
        kind, mode, _ = read_record(self._stream)
        if kind not in (records.FILE, records.FOLDER):
            raise BrokenStream(MALFORMED)
        try:
            with parent_of(path) as (parent, name):
                if kind == records.FOLDER:
                    self._merge_folder(parent, name, mode, path, 0)
                else:
                    self._receive_named_file(parent, name, mode, path)
        except OSError as error:
            name_in_error(error, path)
            raise

    def _receive_named_file(self, parent: int, name: bytes, mode: int, path: bytes) -> None:
        """Write a stream's lone file to the path that the caller named, which may be a device or a FIFO."""
        old = _look(parent, name, follow=self._follows)
        content = read_content(self._stream, self._progress)
        if old and stat.S_IFMT(old.st_mode) in WRITTEN_IN_PLACE:
            is_ours = stat.S_ISREG(old.st_mode) and os.geteuid() in (0, old.st_uid)
            write_file(path, old, content, _kept_mode(old, mode) if is_ours else None, follow=self._follows)
        else:
            replace_entry(parent, name, content, mode)

    def _receive_entries(self, folder: int, path: bytes, depth: int, *, is_new: bool) -> None:
        """Receive what a folder holds. One that `is_new` is still under a temporary name, or within such a one."""
        while (record := read_record(self._stream))[0] != records.END:
            kind, mode, label = record
            name, *targets = label.split(b"\0")
            is_valid = b"/" not in name and name not in (b"", b".", b"..") and len(targets) == (kind == records.LINK)
            if not is_valid or kind not in (records.FILE, records.FOLDER, records.LINK, records.FIFO):
                raise BrokenStream(MALFORMED)
            if kind == records.FOLDER and depth >= DEEPEST:
                raise BrokenStream(MALFORMED)
            receive = self._create if is_new else self._replace
            try:
                receive(folder, kind, name, mode, targets[0] if targets else None, path + b"/" + name, depth + 1)
            except OSError as error:
                name_in_error(error, path + b"/" + name)
                raise

    def _create(
        self, parent: int, kind: bytes, name: bytes, mode: int, target: bytes | None, path: bytes, depth: int
    ) -> None:
        """Write an entry into a new folder, which nobody sees yet."""
        if kind in (records.LINK, records.FIFO):
            _make_special(parent, name, mode, target)
            return
        with closing(create(parent, name, 0o700, folder=kind == records.FOLDER)) as fd:
            if kind == records.FOLDER:
                self._receive_entries(fd, path, depth, is_new=True)
            else:
                fill(fd, read_content(self._stream, self._progress))
            os.fchmod(fd, mode)

    def _replace(
        self, parent: int, kind: bytes, name: bytes, mode: int, target: bytes | None, path: bytes, depth: int
    ) -> None:
        """Write an entry into a folder that others can see, so that it appears in one step."""
        if kind == records.FOLDER:
            self._merge_folder(parent, name, mode, path, depth)
        elif kind == records.FILE:
            content = read_content(self._stream, self._progress)
            replace_entry(parent, name, content, _kept_mode(_look(parent, name), mode))
        else:
            # Only a folder around it can be locked.
            with staged(parent, name, 0o700, folder=True) as (around, _):
                _make_special(around, name, mode, target)
                os.rename(name, name, src_dir_fd=around, dst_dir_fd=parent)

    def _merge_folder(self, parent: int, name: bytes, mode: int, path: bytes, depth: int) -> None:
        """Receive a folder's entries into the one that exists, or else into a new one that then appears whole."""
        if (old := _look(parent, name)) is None:
            with staged(parent, name, 0o700, folder=True) as (fd, temporary):
                self._receive_entries(fd, path, depth, is_new=True)
                os.fchmod(fd, mode)
                _move_in(parent, temporary, parent, name)
            return
        clear_leftover(parent, name)
        with closing(os.open(name, FOLDER, dir_fd=parent)) as fd, contextlib.ExitStack() as stack:
            is_an_earlier_copy = depth and old.st_uid == os.geteuid() and old.st_mode & 0o1777 | 0o200 == mode | 0o200
            if is_an_earlier_copy and not mode & 0o200:
                # A read-only folder is opened for the copy. If we are killed, the repeat closes it.
                os.fchmod(fd, stat.S_IMODE(old.st_mode) | 0o200)
                stack.callback(os.fchmod, fd, stat.S_IMODE(old.st_mode) & ~0o200)
            self._receive_entries(fd, path, depth, is_new=False)
