"""Reading a build's context, or some layers. The helper shuts itself in that tree, so that no link leads out of it.

For a context it becomes the caller, and for layers a capsule's root.
"""

import contextlib
import hashlib
import json
import os
from typing import IO

from ....link.build_messages import OpenContext, OpenLayers, Selection
from ....link.failures import Failure, printable
from ....link.state_paths import LAYERS, STAGE
from ....linux import mounts, process
from ....linux.descriptors import closing
from ....linux.idmap import IdMap, open_user_namespace
from ...identity import Identities
from ...privilege import Privilege
from ...sealing import forbid_imports
from ...serving import Request
from ..as_caller import formats
from ..common.rights import open_as, rights_of
from .records import BLOCK
from .selecting import Selector

DOCKERFILES = ("Dockerfile", "dockerfile", "Containerfile")
LARGEST_TEXT = 1024 * 1024
_encode = json.JSONEncoder(separators=(",", ":")).encode


def _read(fd: int, name: str) -> bytes:
    with closing(fd):
        if not os.path.isfile(fd) or os.fstat(fd).st_size > LARGEST_TEXT:
            raise Failure(f"{name} is not a regular file of at most 1 MiB")
        return os.read(fd, LARGEST_TEXT)


def _read_inside(name: str) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return _read(os.open(f"/{name}", os.O_RDONLY | os.O_NONBLOCK), name)
    return None


def _lines(data: bytes) -> list[str]:
    if b"\0" in data:
        raise Failure(".dockerignore is not UTF-8; save it in that encoding")
    return os.fsdecode(data).removeprefix("\ufeff").splitlines()


class TreeReader:
    """Serves the requests about one tree."""

    _selector: Selector

    def open_context(self, request: Request[OpenContext, None]) -> None:
        """Open a context, and reply with its Dockerfile. A file of patterns beside that wins over `.dockerignore`."""
        fields = request.fields
        rights = rights_of(fields["caller"])
        text, ignored = b"" if fields["has_text"] else None, None
        if path := fields["dockerfile"]:
            text = _read(open_as(rights, path, os.O_RDONLY | os.O_NONBLOCK), path)
            with contextlib.suppress(Failure):
                ignored = _read(open_as(rights, f"{path}.dockerignore", os.O_RDONLY | os.O_NONBLOCK), path)
        state = os.stat(".")
        os.fchdir(open_as(rights, fields["path"]))
        forbid_imports()
        os.chroot(".")
        process.close_all_but(request.link.socket.fileno())
        rights.become()
        process.die_with_parent()
        for name in DOCKERFILES:
            if text is None and (text := _read_inside(name)) is not None:
                ignored = _read_inside(f"{name}.dockerignore")
        if text is None:
            raise Failure(
                f"{fields['path']} has no Dockerfile; name one with `dockerfile`, or the CLI's -f",
                "notFound",
                field="dockerfile",
            )
        ignored = _read_inside(".dockerignore") if ignored is None else ignored
        self._selector = Selector(_lines(ignored or b""), is_image=False, skipped=state)
        request.reply(data=text)

    def open_layers(self, request: Request[OpenLayers, None], privilege: Privilege) -> None:
        ids = IdMap(request.fields["ids"])
        mounts.unshare_mounts()
        # Mount options hold one page, so the layers' paths are kept short.
        os.chdir(LAYERS)
        # An overlay with no upper layer needs two lower ones, and these are empty.
        empty = [f"../{STAGE}/dev/mqueue", f"../{STAGE}/dev/shm"]
        lower = ":".join([*(f"{name}/root" for name in request.fields["layers"]), *empty])
        flags = mounts.MS_RDONLY | mounts.MS_NODEV | mounts.MS_NOSUID
        mounts.mount("overlay", f"../{STAGE}/root", "overlay", flags, f"lowerdir={lower},{privilege.overlay_option}")
        namespace = open_user_namespace(ids, ids)
        os.chdir(f"../{STAGE}/root")
        forbid_imports()
        process.setns(namespace, process.CLONE_NEWUSER)
        process.close_all_but(request.link.socket.fileno())
        Identities(ids).assume_root()
        process.die_with_parent()
        os.chroot(".")
        self._selector = Selector([], is_image=True)
        request.reply()

    def read(self, request: Request[Selection, str]) -> None:
        """Reply with the digest of a selection, and write that to the request's pipe if it has one."""
        try:
            with open(request.fds[0], "wb", BLOCK) if request.fds else contextlib.nullcontext() as sink:
                digest = self._pass(request.fields, sink)
        except formats.DAMAGE as error:
            raise Failure(f"an archive is cut short or damaged ({error})") from None
        request.reply(digest)

    def _pass(self, selection: Selection, sink: IO[bytes] | None) -> str:
        digest = hashlib.sha256()
        for entry, open_content in self._selector.select(selection):
            line = _encode(entry).encode()
            digest.update(line.rpartition(b",")[0])
            if sink:
                sink.write(line + b"\n")
            if open_content:
                with open_content() as file:
                    left = entry.size
                    while left and (block := file.read(min(left, BLOCK))):
                        left -= len(block)
                        digest.update(block)
                        if sink:
                            sink.write(block)
                if left:
                    raise Failure(f"{printable(entry.path) or 'a file'} shrank while it was being read", "conflict")
        return digest.hexdigest()
