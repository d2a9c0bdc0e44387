"""Making an image of layers: adding the one that every capsule needs on top, and finding its user."""

import contextlib
import os
from typing import NamedTuple

from capsule_client.wire.images import ImageSettings

from ..link import layer_messages as messages
from ..sandbox.ids import Ids
from ..sandbox.launcher import Helper
from ..store.layout import new_key
from .catalog import WORKSPACE, Image
from .host import PATH
from .layers import Layers
from .sources import read_package_sources


class Finisher(NamedTuple):
    """Finishes images with a helper that has the launcher's privileges. Its layers last until `stack` closes."""

    helper: Helper
    ids: Ids
    layers: Layers
    stack: contextlib.ExitStack

    def keep(self, layer: str) -> str:
        return self.layers.keep(layer, self.stack)

    def new_layer(self) -> str:
        """Make up the name of a layer that is not named by its content."""
        return self.keep(f"run-{new_key()}")

    async def find_user(self, folders: list[str], user: str) -> tuple[str, int]:
        """Return an image's user as a capsule should name it, and its uid."""
        return (await self.helper.call(messages.FIND_IMAGE_USER, {"layers": folders, "user": user or "root"})).value

    async def _dress(
        self, folders: list[str], settings: ImageSettings, daemon_uid: int, stack: contextlib.ExitStack
    ) -> tuple[Image, str]:
        user, uid = await self.find_user(folders, settings.user)
        if self.ids.mode == "single":
            # All files are the one id's, so that can be any user.
            daemon_uid = self.ids.choose_daemon_uid(uid)
        scratch = self.layers.scratch(stack)
        ids = self.ids.rows_for_files(daemon_uid)
        fields: messages.MakeRuntimeLayer = {
            "scratch": scratch,
            "layers": folders,
            "ids": ids,
            "volumes": settings.volumes,
        }
        name = (await self.helper.call(messages.MAKE_RUNTIME_LAYER, fields)).value
        directory = os.path.join("/", settings.directory or WORKSPACE)
        variables = {"PATH": PATH} | settings.variables
        return Image([scratch, *folders], False, daemon_uid, user, directory, variables, settings=settings), name

    async def dress(
        self, folders: list[str], settings: ImageSettings, daemon_uid: int, stack: contextlib.ExitStack
    ) -> Image:
        """Return an image of these layers that is fit for a capsule, and that lasts until this stack closes."""
        return (await self._dress(folders, settings, daemon_uid, stack))[0]

    async def publish(
        self, folders: list[str], settings: ImageSettings, daemon_uid: int, names: dict[str, str], *, sync: bool = True
    ) -> Image:
        """Return an image that is whole on the disk. `names` has the final name of each folder that is scratch."""
        image, name = await self._dress(folders, settings, daemon_uid, self.stack)
        is_new = not self.layers.exists(self.keep(name))
        names = names | {image.layers[0]: name}
        image.package_sources = await read_package_sources(self.helper, folders)
        await self.helper.call(messages.PUBLISH, {"names": names, "sync": sync or is_new})
        # An overlay refuses the same folder twice, and the upper use makes the lower one needless.
        image.layers = list(dict.fromkeys(names.get(folder, folder) for folder in image.layers))
        return image
