"""Pulling an image by its name."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from capsule_client.wire.errors import InvalidParams, NotFound, Unsupported
from capsule_client.wire.images import ImportImage, ImportProgress

from ..base.caller import Caller
from .build_cache import BuildCache
from .catalog import Image, Images
from .importing import Importer
from .names import is_reference, long_form


class Puller(NamedTuple):
    images: Images
    importer: Importer
    cache: BuildCache
    # Waits for an image to be made, and refuses it if it takes its owner past the disk cap.
    within_share: Callable[[int, Awaitable[Image]], Awaitable[Image]]

    async def pull(
        self,
        caller: Caller,
        call: ImportImage,
        progress: Callable[[ImportProgress], None],
        announce: Callable[[], Awaitable[None]] | None = None,
        *,
        if_missing: bool,
    ) -> Image:
        """Pull the image that a call names, in the place of any that has its name. Pulls of one name take turns."""
        async with self.cache.turn(caller.uid, long_form(call.name)):
            if if_missing and (found := self.images.own(caller.uid, call.name)):
                return found
            if not is_reference(call.name):
                raise NotFound(
                    f"no image {call.name!r}, and no registry has such a name; `capsule image ls` lists yours"
                )
            self.importer.disk.check_room(caller.uid)
            if announce:
                await announce()
            with contextlib.ExitStack() as stack:
                try:
                    image = await self.within_share(caller.uid, self.importer.run(caller, call, stack, progress))
                except (InvalidParams, Unsupported) as error:
                    cause = str(error).removeprefix("cannot import the source: ")
                    lack = f"no image {call.name!r} is here, and it" if if_missing else f"the image {call.name!r}"
                    raise NotFound(f"{lack} could not be pulled: {cause}") from None
                return await self.images.put(caller.uid, call.name, image)

    async def find_or_pull(
        self, caller: Caller, name: str, login_variables: dict[str, str], announce: Callable[[], Awaitable[None]]
    ) -> Image:
        return await self.pull(
            caller, pull_call(name, None, login_variables), lambda _: None, announce, if_missing=True
        )


def pull_call(name: str, auth_file: str | None, login_variables: dict[str, str]) -> ImportImage:
    return ImportImage(name, f"docker://{long_form(name)}", auth_file, login_variables=login_variables)
