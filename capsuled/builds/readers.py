"""The helpers that read a build's context, its finished stages and other images."""

import contextlib

import trio

from capsule_client.wire.images import BuildImage

from ..base.caller import Caller
from ..link import build_messages as messages
from ..sandbox.ids import Ids
from ..sandbox.launcher import Helper, Launcher
from .workshop import Files

MOST_REMEMBERED = 10_000


class Readers:
    """Opens each tree once, and keeps its helper until the build ends."""

    def __init__(self, launcher: Launcher, ids: Ids, stack: contextlib.AsyncExitStack, digests: dict[str, str]) -> None:
        """`digests` remembers, from build to build, those of what was selected in layers."""
        self._launcher = launcher
        self._ids = ids
        self._stack = stack
        self._digests = digests
        self._opening = trio.Lock()
        self._of_layers: dict[str, Helper] = {}

    async def open_context(self, caller: Caller, call: BuildImage) -> bytes:
        """Open the context with the caller's rights, and return the Dockerfile's bytes unless the call has its text."""
        self._context = await self._stack.enter_async_context(self._launcher.helper())
        fields: messages.OpenContext = {
            "caller": self._ids.rights_of(caller),
            "path": call.context,
            "dockerfile": call.dockerfile,
            "has_text": call.text is not None,
        }
        return (await self._context.call(messages.OPEN_CONTEXT, fields)).data

    async def of(self, files: Files | None) -> Helper:
        """Return the reader of these files, or with None that of the context."""
        if files is None:
            return self._context
        async with self._opening:
            if files.id not in self._of_layers:
                helper = await self._stack.enter_async_context(self._launcher.helper())
                ids = self._ids.rows_for_files(files.daemon_uid)
                await helper.call(messages.OPEN_LAYERS, {"layers": files.layers, "ids": ids})
                self._of_layers[files.id] = helper
        return self._of_layers[files.id]

    async def digest(self, files: Files | None, selection: messages.Selection) -> str:
        """Hash what a selection holds: names, contents, modes and owners, but no times."""
        key = files and repr((files.layers, files.daemon_uid, selection))
        if key in self._digests:
            return self._digests[key]
        digest = (await (await self.of(files)).call(messages.READ_SELECTION, selection)).value
        if key and len(key) < 10_000:
            if len(self._digests) >= MOST_REMEMBERED:
                self._digests.clear()
            self._digests[key] = digest
        return digest
