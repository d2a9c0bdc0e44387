"""The methods of a capsule that list its changes, and carry them between its overlays and the host."""

import os
from collections.abc import Sequence

import msgspec

from ._transport.paging import collect
from ._transport.requests import listed
from ._transport.session import Exchange, Session
from .options import Path
from .wire import changes as wire


def _paths(name: str, paths: Sequence[Path] | None) -> list[str] | None:
    return None if paths is None else [os.fspath(path) for path in listed(name, paths)]


class ChangeMethods:
    """The part of `AsyncCapsule` that works with changes. These calls bypass the queue."""

    _session: Session
    id: str

    async def diff(
        self, path: Path = "/", mount_name: str | None = None, *, since: str | None = None, until: str | None = None
    ) -> list[wire.Change]:
        """List what the capsule has added, modified or deleted at or beneath a path.

        That covers its image and its overlay mounts, or only the overlay `mount_name`. `since` and `until` name
        checkpoints to compare, in the place of the start and the present.
        """
        return await collect(self._session, wire.Diff(self.id, os.fspath(path), mount_name, since, until))

    async def review_changes(
        self, mount_name: str, only: Sequence[Path] | None = None, *, skip_ignored: bool = False
    ) -> wire.Review:
        """Return what `apply_changes` would write and leave out, with a summary of git's commits and branches."""
        return await self._session.call(wire.ReviewChanges(self.id, mount_name, _paths("only", only), skip_ignored))

    async def patch(self, mount_name: str, only: Sequence[Path] | None = None, *, skip_ignored: bool = False) -> bytes:
        """Return what `apply_changes` would write, but for git's own files, as a patch for `git apply`."""
        pieces: list[bytes] = []
        exchange = Exchange(self._session, wire.Patch(self.id, mount_name, _paths("only", only), skip_ignored))
        exchange.on_notification = lambda raw: pieces.append(msgspec.json.decode(raw, type=wire.PatchPiece).data)
        await exchange.complete()
        return b"".join(pieces)

    async def apply_changes(
        self,
        mount_name: str,
        only: Sequence[Path] | None = None,
        *,
        skip_conflicts: bool = False,
        skip_ignored: bool = False,
    ) -> wire.Applied:
        """Write an overlay mount's changes to its host folder: all, or those at and beneath the paths in `only`.

        If the host has changed any of them too, it raises `Conflict` and writes nothing, or with `skip_conflicts`
        writes the rest. What the host's git would run is left out, unless `only` names it.
        """
        call = wire.ApplyChanges(self.id, mount_name, _paths("only", only), skip_ignored, skip_conflicts)
        return await self._session.call(call)

    async def sync_changes(
        self, mount_name: str | None = None, *, prefer_host: Sequence[Path] = (), skip_ignored: bool = False
    ) -> wire.Synced:
        """Bring the host's later changes into one overlay, or into all, and keep the capsule's own.

        Where both have changed a file, the capsule keeps its copy and the result names it, unless it is at or beneath a
        path in `prefer_host`.
        """
        paths = _paths("prefer_host", prefer_host) or []
        return await self._session.call(wire.SyncChanges(self.id, mount_name, paths, skip_ignored))
