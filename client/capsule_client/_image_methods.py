"""The methods of a client that work with images."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import IO

import msgspec

from ._transport.paging import collect
from ._transport.requests import absolute_source, new_id
from ._transport.session import Exchange, Session
from .options import Path
from .wire import images as wire
from .wire.base import Call
from .wire.images import BuildEvent, ImageDetails, ImageInfo, ImportProgress
from .wire.settings import Limits, Network


def _absolute(path: Path | None) -> str | None:
    return None if path is None else os.path.abspath(path)


class ImageMethods:
    """The part of `AsyncClient` that works with images. Paths are on the daemon's host."""

    _session: Session

    async def _observe[R, N](self, call: Call[R], kind: type[N], observe: Callable[[N], object] | None) -> R:
        exchange = Exchange(self._session, call)
        if observe:
            exchange.on_notification = lambda raw: observe(msgspec.json.decode(raw, type=kind))
        return await exchange.complete()

    def _login_variables(self) -> dict[str, str]:
        """Return the variables by which skopeo finds the logins that this user has stored."""
        names = () if self._session.dialer.is_remote else wire.LOGIN_VARIABLES
        return {name: os.environ[name] for name in names if os.environ.get(name)}

    async def import_image(
        self,
        name: str,
        source: Path,
        *,
        auth_file: Path | None = None,
        progress: Callable[[ImportProgress], object] | None = None,
    ) -> ImageInfo:
        """Import an image under a new name, and return its details.

        `source` is a root folder, a tar of one, or starts with `oci:`, `oci-archive:`, `docker-archive:` or
        `docker://`. `auth_file` holds a registry's credentials. `progress` is called as the source is read.
        """
        source = absolute_source(os.fspath(source))
        logins = self._login_variables() if source.startswith("docker://") else {}
        call = wire.ImportImage(name, source, _absolute(auth_file), progress is not None, new_id(), logins)
        return await self._observe(call, ImportProgress, progress)

    async def pull_image(
        self,
        name: str,
        *,
        if_missing: bool = False,
        auth_file: Path | None = None,
        progress: Callable[[ImportProgress], object] | None = None,
    ) -> ImageInfo:
        """Pull an image, such as `python:3.13`, in the place of any that has its name, or only `if_missing`."""
        call = wire.PullImage(name, if_missing, _absolute(auth_file), self._login_variables(), progress is not None)
        return await self._observe(call, ImportProgress, progress)

    async def build(
        self,
        context: Path,
        name: str | Sequence[str] = (),
        *,
        dockerfile: Path | None = None,
        text: str | None = None,
        arguments: Mapping[str, str] | None = None,
        target: str | None = None,
        secrets: Mapping[str, bytes | str] | None = None,
        stored_secrets: Mapping[str, str] | None = None,
        no_cache: bool = False,
        network: Network | None = None,
        limits: Limits | None = None,
        progress: Callable[[BuildEvent], object] | None = None,
    ) -> ImageInfo:
        """Build an image from a Dockerfile, and give it one name or several. Raises `BuildFailed` if a step fails.

        The Dockerfile is the one in the folder `context`, unless `dockerfile` names another or `text` holds it.
        `secrets` has values by id, and `stored_secrets` the names of stored ones. `progress` hears of each step.
        """
        call = wire.BuildImage(
            os.path.abspath(context),
            [name] if isinstance(name, str) else list(name),
            _absolute(dockerfile),
            text,
            dict(arguments or {}),
            target,
            {id: value.encode() if isinstance(value, str) else value for id, value in (secrets or {}).items()},
            dict(stored_secrets or {}),
            no_cache,
            network,
            limits,
            self._login_variables(),
            progress is not None,
        )
        return await self._observe(call, BuildEvent, progress)

    async def images(self) -> list[ImageInfo]:
        """List the images and the snapshots."""
        return await collect(self._session, wire.ListImages())

    async def inspect_image(self, name: str) -> ImageDetails:
        """Return an image with its settings, such as its entrypoint and command."""
        return await self._session.call(wire.GetImage(name))

    async def tag_image(self, name: str, new_name: str) -> ImageInfo:
        """Give an image one more name, which any other image then loses."""
        return await self._session.call(wire.TagImage(name, new_name))

    async def export_image(self, name: str, file: IO[bytes]) -> None:
        """Write an image to an open file, as an archive that podman and Docker load."""
        await self._observe(wire.ExportImage(name), wire.ArchivePiece, lambda piece: file.write(piece.data))

    async def delete_image(self, name: str, *, owner: int | None = None) -> None:
        """Delete an image that no live capsule uses. Root can give another user's uid as `owner`."""
        await self._session.remove(wire.DeleteImage(name, owner))

    async def prune_build_cache(self) -> int:
        """Empty the caller's cache of built steps, and return its size. What images have of it stays on the disk."""
        return (await self._session.call(wire.PruneBuildCache())).size_bytes
