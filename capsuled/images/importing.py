"""Importing an image. One helper reads the source as the caller; one for each layer unpacks as a capsule's root."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from capsule_client.wire.errors import InvalidParams, RpcError
from capsule_client.wire.images import ImportImage, ImportProgress

from ..base.caller import Caller
from ..link import layer_messages as messages
from ..link.layer_names import layer_name
from ..link.ops import IdRows
from ..link.state_paths import PULLS
from ..linux.descriptors import close_all
from ..linux.pipes import enlarge
from ..sandbox import events
from ..sandbox.ids import Ids
from ..sandbox.launcher import Helper, Launcher
from ..store.disk_space import Disk
from ..store.layout import new_key
from ..store.trash import Trash
from .catalog import Image
from .finishing import Finisher
from .layers import Layers
from .locating import locate
from .oci_config import OciConfig, from_oci

# Mount options hold one page, which must also have room for the layers of snapshots.
MOST_LAYERS = 140
# Part of each layer's name. Those of version 0.1.0 do not record which folders they left unlisted.
UNPACKED = 2


class SourceImage(Struct):
    digest: str
    settings: OciConfig
    # Of each layer's plain tar, bottom first. None where the source is a bare root.
    diff_ids: list[str | None]


class Importer(NamedTuple):
    launcher: Launcher
    ids: Ids
    layers: Layers
    trash: Trash
    disk: Disk

    async def run(
        self, caller: Caller, call: ImportImage, stack: contextlib.ExitStack, progress: Callable[[ImportProgress], None]
    ) -> Image:
        """Unpack a source into layers, which stay in use until the stack closes, and describe the image."""

        def report(event: events.AnyEvent, fds: list[int]) -> None:
            close_all(fds)
            if isinstance(event, events.Progress):
                progress(ImportProgress(event.done, event.total))

        download = f"{PULLS}/{new_key()}"
        stack.callback(self.trash.discard, download)
        request = locate(caller, self.ids.rights_of(caller), call, download, self.disk.bytes.floor)
        async with self.launcher.helper() as reader, self.launcher.helper() as finisher:
            reader.channel.on_event = report
            source = _check((await reader.call(messages.OPEN_SOURCE, request)).value)
            return await Unpacking(self, reader, finisher, stack).run(source)


def _check(found: messages.SourceContents) -> SourceImage:
    try:
        source = msgspec.convert(found, SourceImage)
    except msgspec.ValidationError as error:
        raise InvalidParams(f"cannot import the source: its config is malformed ({error})") from None
    if len(set(source.diff_ids)) > MOST_LAYERS:
        raise InvalidParams(f"cannot import the source: it has more than {MOST_LAYERS} layers")
    settings = source.settings
    if "\0" in "".join(
        [*(settings.env or []), *(settings.volumes or ()), settings.working_dir or "", settings.user or ""]
    ):
        raise InvalidParams("cannot import the source: its config has a NUL character")
    return source


class Unpacking:
    """One import, from its open source to its published layers."""

    def __init__(self, importer: Importer, reader: Helper, finisher: Helper, stack: contextlib.ExitStack) -> None:
        """Prepare an import with two helpers: `reader` has the caller's rights, and `finisher` the launcher's."""
        self._importer = importer
        self._layers = importer.layers
        self._reader = reader
        self._finisher = finisher
        self._stack = stack
        # From each scratch folder to the name that its layer will have.
        self._unpublished: dict[str, str] = {}
        self._size = 0
        self._digest = ""

    async def run(self, source: SourceImage) -> Image:
        ids = self._importer.ids
        folders = await self._unpack_all(source, ids.rows_for_files(0))
        finisher = Finisher(self._finisher, ids, self._layers, self._stack)
        settings = from_oci(source.settings)
        _, uid = await finisher.find_user(folders, settings.user)
        daemon_uid = ids.choose_daemon_uid(uid)
        if ids.rows_for_files(daemon_uid) != ids.rows_for_files(0):
            # Only now do we know which id must be the daemon's user.
            self._unpublished.clear()
            folders = await self._unpack_all(source, ids.rows_for_files(daemon_uid))
        folders = await self._restore_folders(folders, ids.rows_for_files(daemon_uid)) + folders
        image = await finisher.publish(folders, settings, daemon_uid, self._unpublished)
        return msgspec.structs.replace(image, digest=source.digest or self._digest, size=self._size)

    async def _unpack_all(self, source: SourceImage, ids: IdRows) -> list[str]:
        """Unpack every layer, and return their folders, top first."""
        folders: list[str] = []
        self._size = 0
        for index, diff_id in enumerate(source.diff_ids):
            folder = await self._unpack(index, diff_id, ids)
            # An overlay refuses the same folder twice, and the upper use makes the lower one needless.
            beneath = [] if self._layers.hides_those_beneath(folder) else [each for each in folders if each != folder]
            folders = [folder, *beneath]
        return folders

    async def _unpack(self, index: int, diff_id: str | None, ids: IdRows) -> str:
        """Unpack one layer unless it is there already, and return its folder."""
        name = self._layers.keep(layer_name([UNPACKED, ids, diff_id]), self._stack)
        known = name if self._layers.exists(name) else {new: old for old, new in self._unpublished.items()}.get(name)
        if diff_id and known:
            # It is read all the same: naming a digest must not be enough to get at another caller's layer.
            self._digest, size = (await self._reader.call(messages.COPY_LAYER, {"index": index})).value
            self._size += size
            return known
        scratch, disk = self._layers.scratch(self._stack), self._importer.disk
        floor = disk.bytes.floor, disk.inodes.floor
        marks = await self._pipe(
            index, {"scratch": scratch, "ids": ids, "vouched": diff_id is not None, "floor": floor}
        )
        await self._finisher.call(messages.MARK_FOLDERS, {"scratch": scratch, "marks": marks})
        self._unpublished[scratch] = self._layers.keep(layer_name([UNPACKED, ids, self._digest]), self._stack)
        return scratch

    async def _pipe(self, index: int, fields: messages.UnpackLayer) -> list[tuple[str, str]]:
        """Pipe a layer from the reader to a new helper that unpacks it, and return the marks for `MARK_FOLDERS`."""
        async with self._importer.launcher.helper() as unpacker:
            reading, writing = os.pipe()
            try:
                enlarge(reading)
                copying = self._reader.channel.request(messages.COPY_LAYER, {"index": index}, fds=[writing])
                unpacking = unpacker.channel.request(messages.UNPACK_LAYER, fields, fds=[reading])
            finally:
                close_all([reading, writing])
            try:
                self._digest, size = (await copying.get()).value
            except RpcError as error:
                # When one side fails so does the other, and the first cause is the one to tell.
                if error.errno == "EPIPE":
                    await unpacking.get()
                raise
            self._size += size
            return (await unpacking.get()).value

    async def _restore_folders(self, folders: list[str], ids: IdRows) -> list[str]:
        """Make a layer, if one is needed, for the folders that a layer uses without listing them."""
        scratch = self._layers.scratch(self._stack)
        fields: messages.RestoreFolders = {"scratch": scratch, "layers": folders, "ids": ids}
        if (name := (await self._finisher.call(messages.RESTORE_FOLDERS, fields)).value) is None:
            return []
        self._unpublished[scratch] = self._layers.keep(name, self._stack)
        return [scratch]
