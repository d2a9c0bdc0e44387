"""The methods of a capsule that work with its files."""

import contextlib
import os
import posixpath

from ._transport.paging import collect
from ._transport.session import Session
from .options import Path
from .trees.records import Progress
from .wire import files as wire
from .wire.base import LARGEST_READ
from .wire.errors import FileError

NameOrUid = str | int | None


def _last_part(path: str) -> str:
    """Return the name that a copy gets within a folder. It is empty where `cp` would copy only the contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


class FileMethods:
    """The part of `AsyncCapsule` that works with files. These calls bypass the queue."""

    _session: Session
    id: str

    async def read_file(
        self, path: Path, offset: int = 0, length: int | None = None, *, user: NameOrUid = None
    ) -> bytes:
        """Return a file's bytes: all of them, or at most `length` from `offset`."""
        pieces = []
        remaining = 2**63 if length is None else length
        while True:
            call = wire.ReadFile(self.id, os.fspath(path), offset, min(remaining, LARGEST_READ), user)
            piece = await self._session.call(call)
            pieces.append(piece.data)
            offset += len(piece.data)
            remaining = min(remaining - len(piece.data), piece.total_bytes - offset)
            if remaining <= 0 or not piece.data:
                return b"".join(pieces)

    async def write_file(
        self, path: Path, data: bytes | str, *, append: bool = False, mode: int | None = None, user: NameOrUid = None
    ) -> None:
        """Replace a file's content, or add to it. Missing parents are made, and a failure leaves the old content."""
        content = data.encode() if isinstance(data, str) else data
        if len(content) <= LARGEST_READ:
            await self._session.call(wire.WriteFile(self.id, os.fspath(path), content, append, None, mode, user))
        else:
            from ._transport import transfer  # Only copies need the code for trees, which is slow to import.

            call = wire.WriteStream(self.id, os.fspath(path), append, mode, user)
            await transfer.write(self._session, call, content)

    async def stat(self, path: Path, *, user: NameOrUid = None) -> wire.FileStatus:
        """Return a path's kind, size, mode and real path. If it is a link, describe the link itself."""
        return await self._session.call(wire.StatFile(self.id, os.fspath(path), user))

    async def list_files(self, path: Path = ".", *, user: NameOrUid = None) -> list[wire.FileEntry]:
        """List a folder's entries, sorted by name."""
        return await collect(self._session, wire.ListFiles(self.id, os.fspath(path), user))

    async def mkdir(self, path: Path, *, user: NameOrUid = None) -> None:
        """Make a folder and any missing parents."""
        await self._session.call(wire.MakeFolder(self.id, os.fspath(path), user))

    async def remove(self, path: Path, *, recursive: bool = False, user: NameOrUid = None) -> None:
        """Remove a file, a link or an empty folder. With `recursive`, remove a folder and all that is in it."""
        await self._session.remove(wire.RemoveFile(self.id, os.fspath(path), recursive, user))

    async def move(self, path: Path, destination: Path, *, user: NameOrUid = None) -> None:
        """Rename a file or folder, even from one mount to another."""
        await self._session.remove(wire.MoveFile(self.id, os.fspath(path), os.fspath(destination), user))

    async def symlink(self, path: Path, target: Path, *, user: NameOrUid = None) -> None:
        """Make a link at `path` that leads to `target`."""
        await self._session.call(wire.MakeLink(self.id, os.fspath(path), os.fspath(target), user))

    async def upload(
        self, source: Path, destination: Path = ".", *, user: NameOrUid = None, progress: Progress | None = None
    ) -> None:
        """Copy a file or tree into the capsule, as `cp -r` does. `progress` gets the length of each piece."""
        from ._transport import transfer  # Only copies need the code for trees, which is slow to import.

        source = os.fspath(source)
        target = os.fspath(destination)
        os.stat(source)
        if await self._is_folder(target, user) or target.endswith("/"):
            target = posixpath.join(target, _last_part(source))
        await transfer.upload(self._session, wire.Upload(self.id, target, user), source, progress)

    async def download(
        self, source: Path, destination: Path = ".", *, user: NameOrUid = None, progress: Progress | None = None
    ) -> None:
        """Copy a file or tree out of the capsule, as `cp -r` does. `progress` gets the length of each piece.

        Nothing is written outside the destination.
        """
        from ._transport import transfer  # Only copies need the code for trees, which is slow to import.

        source = os.fspath(source)
        target = os.path.realpath(destination)
        if os.path.islink(destination) and os.path.exists(destination) and not os.path.isdir(destination):
            # As for /dev/stdout, what a link leads to may have no other name.
            target = os.path.abspath(destination)
        await self.stat(source, user=user)
        if os.fspath(destination).endswith("/"):
            os.makedirs(target, exist_ok=True)
        if os.path.isdir(target) and _last_part(source):
            target = os.path.join(target, _last_part(source))
        await transfer.download(self._session, wire.Download(self.id, source, user), target, progress)

    async def _is_folder(self, path: str, user: NameOrUid) -> bool:
        with contextlib.suppress(FileError):
            return (await self.stat(f"{path}/.", user=user)).kind == "directory"
        return False
