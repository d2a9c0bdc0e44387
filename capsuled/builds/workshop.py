"""Doing one step in a capsule of its own, and keeping what it wrote as a layer."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import trio

from capsule_client.wire.capsules import Start
from capsule_client.wire.commands import Run
from capsule_client.wire.errors import BuildFailed, RpcError
from capsule_client.wire.images import ImageSettings
from capsule_client.wire.refusals import explain_problems
from capsule_client.wire.settings import Limits, Network

from ..base.caller import Caller
from ..base.repeats import new_id
from ..capsules.bring_up import Volatile
from ..capsules.capsule import Capsule
from ..capsules.operations.secrets import start_masking
from ..capsules.start import Starter
from ..commands.entry import Entry
from ..commands.requests import from_run
from ..images.finishing import Finisher
from ..link import build_messages as messages
from ..link import init_messages
from ..link.conventions import PROVIDED
from ..link.layer_messages import WriteLayer
from ..linux.descriptors import close_all, closing
from ..linux.pipes import enlarge
from ..sandbox.launcher import Helper
from .steps import Download, RunCommand

SCRIPT = "script"
LABEL = "capsuled.build"
PIECE_BYTES = 128 * 1024
SHOWN_BYTES = 2000
# The programs of a step use these, but no step runs again because they change.
PROXY_ARGUMENTS = {
    case(f"{name}_proxy") for name in ("http", "https", "ftp", "no", "all") for case in (str.lower, str.upper)
}

type Show = Callable[[bytes], Awaitable[None]]


class Files(NamedTuple):
    """A stage's files after some of its steps."""

    # Top first, without the layer that a capsule needs on top.
    layers: list[str]
    # Stands for all that they came from.
    id: str
    daemon_uid: int
    size: int = 0


class Made(NamedTuple):
    """What a step wrote. The layer is None if that was nothing."""

    layer: str | None
    size: int


class Workshop:
    """Does the steps of one stage."""

    def __init__(self, starter: Starter, finisher: Finisher, caller: Caller, limits: Limits | None) -> None:
        self._starter = starter
        self.finisher = finisher
        self._helper = finisher.helper
        self._caller = caller
        self._limits = limits

    @contextlib.asynccontextmanager
    async def _capsule(self, files: Files, network: Network | None = None, user: str = "") -> AsyncIterator[Capsule]:
        """Provide a capsule on these files for the block. Its default user is root, wherever that can differ."""
        with contextlib.ExitStack() as stack:
            settings = ImageSettings(user=user, directory="/")
            image = await self.finisher.dress(files.layers, settings, files.daemon_uid, stack)
            image.variables = {}
            default_user = str(image.daemon_uid) if self.finisher.ids.mode == "single" else "0"
            labels = {LABEL: "step"}
            call = Start(new_id(None), labels=labels, default_user=default_user, network=network, limits=self._limits)
            call.image = "build"
            record = self._starter.new_record(self._caller, call, image, "")
            record.is_build_step = True
            with trio.CancelScope(shield=True):
                capsule = await self._starter.launch(self._caller, record, call, Volatile({}, []))
            try:
                yield capsule
            finally:
                with trio.CancelScope(shield=True):
                    await self._starter.closer.delete(capsule)

    async def _seal(self, capsule: Capsule, mount_points: Sequence[str] = ()) -> Made:
        """End a capsule, and make a layer of what it wrote, without the folders that were made only to mount on."""
        sandbox, record = capsule.live_sandbox(), capsule.record
        capsule.end("Finished", "its step is done")
        await capsule.wait()
        await sandbox.dead.wait()
        layer = self.finisher.new_layer()
        fields: WriteLayer = {
            "scratch": layer,
            "disks": record.disks,
            "parts": self._starter.bring_up.mounter.describe_root(record),
            "merged": [],
            "omitted": list(mount_points),
        }
        size = (await self._helper.call(messages.SEAL, fields)).value
        return Made(None, 0) if size is None else Made(layer, size)

    async def missing(self, files: Files, paths: list[str]) -> list[str]:
        """List the paths, and the folders above them, that are not among these files."""
        return (await self._helper.call(messages.FIND_MISSING, {"layers": files.layers, "paths": paths})).value

    async def copy(
        self, files: Files, reader: Helper, selection: messages.Selection, placement: messages.Placement
    ) -> tuple[Made, str]:
        """Copy what a reader selects, and return the digest of that too."""
        async with self._capsule(files) as capsule:
            async with capsule.files.own_helper() as writer:
                reading, writing = os.pipe()
                try:
                    enlarge(reading)
                    sending = reader.channel.request(messages.READ_SELECTION, selection, fds=[writing])
                    placing = writer.channel.request(messages.PLACE, placement, fds=[reading])
                finally:
                    close_all([reading, writing])
                try:
                    digest = (await sending.get()).value
                except RpcError as error:
                    # When one side fails so does the other, and the first cause is the one to tell.
                    if error.errno == "EPIPE":
                        await placing.get()
                    raise
                await placing.get()
            return await self._seal(capsule), digest

    async def download(self, download: Download, files: Files, network: Network | None) -> Made:
        """Fetch a file through a capsule's network, into a layer that has nothing else."""
        layer = self.finisher.new_layer()
        async with self._capsule(files._replace(layers=[]), network) as capsule:
            sandbox, ids = capsule.live_sandbox(), self.finisher.ids.rows(capsule.record.base.daemon_uid)
            trusted = self._starter.networks.services.trust.trusted
            fields: messages.Fetch = {
                "scratch": layer,
                "ids": ids,
                "url": download.url,
                "checksum": download.checksum,
                "name": download.name,
                "trusted": trusted,
                "floor": self._starter.disk.bytes.floor,
            }
            async with self._starter.bring_up.factory.launcher.helper() as helper:
                try:
                    return Made(layer, (await helper.call(messages.FETCH, fields, fds=[sandbox.live_pidfd()])).value)
                except RpcError as error:
                    raise BuildFailed("\n".join([str(error), *_problems(capsule)])) from None

    async def run(
        self,
        files: Files,
        action: RunCommand,
        network: Network | None,
        mounts: list[tuple[str, messages.StepMountSource, bytes]],
        variables: Mapping[str, str],
        show: Show,
    ) -> Made:
        """Run a command with these variables, and with mounts: each a target, a source and perhaps a secret."""
        points = await self.missing(files, [target for target, _, _ in mounts if target])
        async with self._capsule(files, None if action.is_offline else network, action.user) as capsule:
            for number, (target, source, secret) in enumerate(sorted(mounts, key=lambda each: each[0].count("/"))):
                await self._mount(capsule, str(number), target, source, secret)
            argv = action.argv
            if action.script:
                provide = init_messages.PROVIDE_FILE
                await capsule.live_sandbox().channel.call(provide, {"name": SCRIPT}, action.script.encode())
                argv = [*argv, f"{PROVIDED}/{SCRIPT}"]
            call = Run("", argv[0], argv[1:], directory=action.directory, user=capsule.record.base.user, deadline_ms=0)
            call = msgspec.structs.replace(call, variables=dict(variables), grace_ms=0, kill_leftovers=True)
            entry = self._starter.admission.admit(capsule, *from_run(call, self._caller))
            last = await _follow(entry, show)
            if entry.record.exit_code != 0:
                raise BuildFailed("\n".join(filter(None, [entry.record.details, last, *_problems(capsule)])))
            return await self._seal(capsule, points)

    async def _mount(
        self, capsule: Capsule, name: str, target: str, source: messages.StepMountSource, secret: bytes
    ) -> None:
        channel = capsule.live_sandbox().channel
        if secret:
            await start_masking(capsule)
            channel.send(init_messages.MASK, {}, secret)
        if target:
            ids = self.finisher.ids.rows(capsule.record.base.daemon_uid)
            fields: messages.BuildStepMount = {**source, "ids": ids, "capsule": capsule.record.key, "name": name}
            async with self._starter.bring_up.factory.launcher.helper() as helper:
                (tree,) = (await helper.call(messages.BUILD_STEP_MOUNT, fields, secret)).fds
            with closing(tree):
                await channel.call(
                    init_messages.ATTACH, {"name": name, "target": target, "key": name, "note": None}, fds=[tree]
                )


def _problems(capsule: Capsule) -> list[str]:
    return explain_problems(capsule.network.log.problems(float("inf"))) if capsule.network else []


async def _follow(entry: Entry, show: Show) -> str:
    """Show a command's output until it has ended, and return the end of that."""
    output, offset, last = entry.output, 0, b""
    while not output.closed or offset < output.size:
        await output.changed.until(lambda offset=offset: output.closed or offset < output.size)  # type: ignore[misc]
        if data := b"".join(piece for _, _, piece in output.chunks(offset, PIECE_BYTES)):
            offset += len(data)
            last = (last + data)[-SHOWN_BYTES:]
            await show(data)
    await entry.wait()
    return last.decode(errors="replace").strip()
