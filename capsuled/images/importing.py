"""Importing an image. One helper reads the source as the caller; one for each layer unpacks as a capsule's root."""

import contextlib
import os
import pwd
import re
import shutil
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from capsule_client.wire.errors import InvalidParams, RpcError, Unsupported
from capsule_client.wire.images import LOCAL_KINDS, ImportImage, ImportProgress

from ..base.caller import Caller
from ..link.layer_names import layer_name
from ..link.packets import Json
from ..linux.descriptors import close_all
from ..linux.pipes import enlarge
from ..sandbox import events
from ..sandbox.channel import Pending, Response
from ..sandbox.launcher import Helper
from ..services import Services
from ..store.layout import new_key
from .catalog import WORKSPACE, Image
from .host import PATH
from .sources import read_package_sources

# Mount options hold one page, which must also have room for the layers of snapshots.
MOST_LAYERS = 140
SKOPEO_REMEDY = "install the system package skopeo"
LOOPBACK_REGISTRY = re.compile(r"docker://(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?/")
PASSED_TO_SKOPEO = re.compile(r"PATH|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)")


class Settings(Struct, rename="pascal"):
    env: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None


class Contents(Struct):
    digest: str
    settings: Settings
    diff_ids: list[str | None]


def _registry_fields(services: Services, caller: Caller, call: ImportImage) -> Json:
    if (skopeo := shutil.which("skopeo")) is None:
        raise Unsupported(f"`docker://` needs skopeo; {SKOPEO_REMEDY}")
    argv = [skopeo, "copy", "--quiet", "--remove-signatures", "--retry-times=2"]
    argv += [f"--src-authfile={call.auth_file}"] if call.auth_file else []
    # As Docker does, for a registry on this host.
    argv += ["--src-tls-verify=false"] if LOOPBACK_REGISTRY.match(call.source) else []
    environment = {name: value for name, value in os.environ.items() if PASSED_TO_SKOPEO.fullmatch(name)}
    if caller.uid not in (0, os.geteuid()):
        # A proxy's address may hold the operator's password, and the caller can read skopeo's environment.
        environment = {name: value for name, value in environment.items() if "@" not in value}
    environment["HOME"] = "/nonexistent"
    with contextlib.suppress(KeyError):
        environment["HOME"] = pwd.getpwuid(caller.uid).pw_dir
    # skopeo refuses a tag beside a digest, where Docker goes by the digest.
    source = re.sub(r":[^:/@]+(?=@)", "", call.source)
    return {"kind": "docker", "reference": "", "argv": [*argv, source], "environment": environment}


def _local_fields(source: str) -> Json:
    kind, _, rest = source.partition(":")
    if kind not in LOCAL_KINDS:
        kind = "root"
        rest = source
    path, _, reference = (rest, "", "") if kind == "root" else rest.partition(":")
    if not path.startswith("/"):
        raise InvalidParams(f"`source` must be an absolute path or start with docker://, and {source!r} does not")
    return {"kind": kind, "path": path, "reference": reference}


class Import:
    def __init__(self, services: Services, caller: Caller, call: ImportImage, stack: contextlib.ExitStack) -> None:
        self._services = services
        self._caller = caller
        self._call = call
        self._stack = stack
        self._rootless = services.ids.rootless
        # From each scratch folder to the name that its layer will have.
        self._unpublished: dict[str, str] = {}
        self._size = 0
        self._digest = ""

    async def run(self, progress: Callable[[ImportProgress], None]) -> Image:
        def report(event: events.AnyEvent, fds: list[int]) -> None:
            close_all(fds)
            if isinstance(event, events.Progress):
                progress(ImportProgress(event.done, event.total))

        launcher = self._services.launcher
        async with launcher.helper() as self._reader, launcher.helper() as self._keeper:
            self._reader.channel.on_event = report
            contents = await self._read()
            layers = await self._unpack_all(contents, anchor=0)
            found = await self._ask("layers.find_user", layers=layers, user=contents.settings.user or "root")
            user, uid = found.decode(tuple[str, int])
            anchor = uid if self._rootless and uid < 65536 else 0
            if self._file_ids(anchor) != self._file_ids(0):
                # Only now do we know which id must be the daemon's user.
                self._unpublished.clear()
                layers = await self._unpack_all(contents, anchor)
            return await self._finish(contents, layers, user, anchor)

    async def _ask(self, op: str, **fields: Any) -> Response:
        return await self._keeper.call(op, rootless=self._rootless, **fields)

    def _file_ids(self, anchor: int) -> list[tuple[int, int, int]]:
        return self._services.ids.rows(anchor if self._services.ids.mode == "range" else 0)

    async def _read(self) -> Contents:
        services = self._services
        source = self._call.source
        fields = (
            _registry_fields(services, self._caller, self._call)
            if source.startswith("docker://")
            else _local_fields(source)
        )
        scratch = f"pulls/{new_key()}"
        self._stack.callback(services.trash.discard, services.layout.path(scratch))
        found = await self._reader.call(
            "sources.read", caller=services.rights_of(self._caller), scratch=scratch, **fields
        )
        try:
            contents = found.decode(Contents)
        except msgspec.DecodeError as error:
            raise InvalidParams(f"cannot import `source`: its config is malformed ({error})") from None
        if len(set(contents.diff_ids)) > MOST_LAYERS:
            raise InvalidParams(f"cannot import `source`: it has more than {MOST_LAYERS} layers")
        if "\0" in "".join(
            [*(contents.settings.env or []), contents.settings.working_dir or "", contents.settings.user or ""]
        ):
            raise InvalidParams("cannot import `source`: its config has a NUL character")
        return contents

    async def _unpack_all(self, contents: Contents, anchor: int) -> list[str]:
        """Top first, as folders of the store."""
        folders: list[str] = []
        self._size = 0
        for index, diff_id in enumerate(contents.diff_ids):
            folder = await self._unpack(index, diff_id, self._file_ids(anchor))
            hides_all = os.path.exists(self._services.layout.path("layers", folder, "opaque"))
            # An overlay refuses the same folder twice, and the upper use makes the lower one needless.
            folders = [folder] if hides_all else [folder, *(other for other in folders if other != folder)]
        return folders

    async def _unpack(self, index: int, diff_id: str | None, ids: object) -> str:
        layers = self._services.layers
        name = layers.keep(layer_name([ids, diff_id]), self._stack)
        known = name if layers.exists(name) else {new: old for old, new in self._unpublished.items()}.get(name)
        if diff_id and known:
            # Naming a digest must not be enough to get at another caller's layer.
            self._count(await self._reader.call("sources.copy_layer", index=index))
            return known
        scratch = layers.scratch(self._stack)
        async with self._services.launcher.helper() as unpacker:
            copied, marks = await self._pipe(unpacker, index, scratch=scratch, ids=ids, vouched=diff_id is not None)
        await self._ask("layers.mark_folders", scratch=scratch, marks=marks.decode(list[tuple[str, str]]))
        self._unpublished[scratch] = layers.keep(layer_name([ids, self._count(copied)]), self._stack)
        return scratch

    def _count(self, copied: Response) -> str:
        self._digest, size = copied.decode(tuple[str, int])
        self._size += size
        return self._digest

    async def _pipe(self, unpacker: Helper, index: int, **fields: Any) -> tuple[Response, Response]:
        reading, writing = os.pipe()
        try:
            enlarge(reading)
            copying = self._reader.channel.request("sources.copy_layer", fds=[writing], index=index)
            floor = self._services.disk.bytes.floor, self._services.disk.inodes.floor
            unpacking = unpacker.channel.request("unpacking.unpack", fds=[reading], floor=floor, **fields)
        finally:
            close_all([reading, writing])
        return await _both(copying, unpacking)

    async def _finish(self, contents: Contents, folders: list[str], user: str, anchor: int) -> Image:
        layers = self._services.layers
        scratch = self._services.layers.scratch(self._stack)
        runtime = await self._ask(
            "layers.make_runtime_layer", scratch=scratch, layers=folders, ids=self._file_ids(anchor)
        )
        self._unpublished[scratch] = layers.keep(runtime.decode(str), self._stack)
        sources = await read_package_sources(self._keeper, folders, self._rootless)
        await self._ask("layers.publish", names=self._unpublished, sync=True)
        pairs = (entry.partition("=") for entry in contents.settings.env or [])
        return Image(
            layers=[self._unpublished.get(folder, folder) for folder in (scratch, *folders)],
            on_host=False,
            anchor=anchor,
            user=user,
            directory=os.path.join("/", contents.settings.working_dir or WORKSPACE),
            variables={"PATH": PATH} | {name: value for name, _, value in pairs if name},
            package_sources=sources,
            digest=contents.digest or self._digest,
            size=self._size,
        )


async def _both(copying: Pending, unpacking: Pending) -> tuple[Response, Response]:
    """When one side fails so does the other, and the first cause is the one to tell."""
    try:
        copied = await copying.get()
    except RpcError as error:
        if error.errno == "EPIPE":
            await unpacking.get()
        raise
    return copied, await unpacking.get()
