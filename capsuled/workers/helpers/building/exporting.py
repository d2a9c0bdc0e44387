"""Writing an image as one tar that is both an OCI layout and what `docker save` writes.

Runs in a helper, with the launcher's privileges.
"""

import io
import json
import os
import stat
import struct
import tarfile
from typing import IO, Any

from ....link.build_messages import Export
from ....link.state_paths import layer_folder
from ....linux.descriptors import closing
from ....linux.idmap import IdMap
from ....linux.paths import FOLDER
from ...serving import Request
from ..as_caller.packing import BLOCK, KINDS
from ..as_caller.sources import HashingStream
from ..common.stacks import is_whiteout, read_attribute

MEDIA = "application/vnd.oci.image"
CAPABILITIES = "security.capability"
CAPABILITIES_VERSION_2 = 0x02000000


class LayerPacker:
    """Writes a layer as a tar, with an overlay's whiteouts in OCI's form and the ids that a capsule sees."""

    def __init__(self, tar: tarfile.TarFile, ids: IdMap, prefix: str) -> None:
        self._tar = tar
        self._ids = ids
        self._prefix = prefix
        self._linked: dict[int, str] = {}

    def add_folder(self, fd: int, above: str) -> None:
        if above and read_attribute(fd, f"{self._prefix}opaque") == b"y":
            self._tar.addfile(tarfile.TarInfo(f"{above}.wh..wh..opq"), io.BytesIO())
        for name in sorted(os.listdir(fd)):
            found = os.lstat(name, dir_fd=fd)
            if is_whiteout(found):
                self._tar.addfile(tarfile.TarInfo(f"{above}.wh.{name}"), io.BytesIO())
            elif stat.S_IFMT(found.st_mode) in KINDS:
                self._add(fd, name, self._member(above + name, found))

    def _member(self, path: str, found: os.stat_result) -> tarfile.TarInfo:
        member = tarfile.TarInfo(path)
        member.type = KINDS[stat.S_IFMT(found.st_mode)]
        member.mode, member.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
        member.uid, member.gid = self._ids.inside(found.st_uid), self._ids.inside(found.st_gid)
        if member.isreg() and self._linked.setdefault(found.st_ino, path) != path:
            member.type, member.linkname = tarfile.LNKTYPE, self._linked[found.st_ino]
        member.size = found.st_size * member.isreg()
        return member

    def _add(self, parent: int, name: str, member: tarfile.TarInfo) -> None:
        if member.issym():
            member.linkname = os.readlink(name, dir_fd=parent)
        if not (member.isreg() or member.isdir()):
            self._tar.addfile(member)
            return
        with closing(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent)) as fd:
            member.pax_headers = {f"SCHILY.xattr.{key}": os.fsdecode(value) for key, value in _attributes(fd).items()}
            if member.isdir():
                self._tar.addfile(member)
                self.add_folder(fd, f"{member.name}/")
            else:
                with open(fd, "rb", closefd=False) as file:
                    self._tar.addfile(member, file)


def _attributes(fd: int) -> dict[str, bytes]:
    """Return the extended attributes that mean the same on another host."""
    names = sorted(os.listxattr(fd))
    found = {
        key: os.getxattr(fd, key) for key in names if key.startswith("user.") and not key.startswith("user.overlay.")
    }
    if CAPABILITIES in names:
        # As it is stored, it names the host's id for the capsule's root.
        flags, sets = struct.unpack_from("<I16s", os.getxattr(fd, CAPABILITIES))
        found[CAPABILITIES] = struct.pack("<I16s", CAPABILITIES_VERSION_2 | flags & 1, sets)
    return found


class Archive:
    """Writes the outer tar to a pipe. A member's name and size come first, so each layer is packed twice."""

    def __init__(self, sink: IO[bytes]) -> None:
        self._sink = sink
        self._written: set[str] = set()

    def _begin(self, name: str, size: int) -> None:
        member = tarfile.TarInfo(name)
        member.size = size
        self._sink.write(member.tobuf())

    def add_json(self, value: object, name: str | None = None) -> dict[str, Any]:
        """Add a file under this name, or else as a blob, and return its digest and size."""
        data = json.dumps(value).encode()
        (measure := HashingStream(None, None)).write(data)
        self._begin(name or blob_name(measure.verify("")), len(data))
        self._sink.write(data + bytes(-len(data) % tarfile.BLOCKSIZE))
        return {"digest": measure.verify(""), "size": len(data)}

    def add_layer(self, layer: str, ids: IdMap, prefix: str) -> dict[str, Any]:
        def pack(stream: HashingStream) -> HashingStream:
            with (
                tarfile.TarFile(fileobj=stream, mode="w", copybufsize=BLOCK) as tar,
                closing(os.open(f"{layer_folder(layer)}/root", FOLDER)) as fd,
            ):
                LayerPacker(tar, ids, prefix).add_folder(fd, "")
            return stream

        measure = pack(HashingStream(None, None))
        if (digest := measure.verify("")) not in self._written:
            self._written.add(digest)
            self._begin(blob_name(digest), measure.size)
            pack(HashingStream(self._sink, None, hashes=False))
        return {"mediaType": f"{MEDIA}.layer.v1.tar", "digest": digest, "size": measure.size}


def blob_name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def export(request: Request[Export, None], prefix: str) -> None:
    fields = request.fields
    names = fields["names"]
    stored = [name for name in reversed(fields["layers"]) if os.path.isdir(f"{layer_folder(name)}/root")]
    with open(request.fds[0], "wb", BLOCK) as sink:
        archive = Archive(sink)
        layers = [archive.add_layer(name, IdMap(fields["ids"]), prefix) for name in stored]
        digests = [layer["digest"] for layer in layers]
        config = archive.add_json(fields["config"] | {"rootfs": {"type": "layers", "diff_ids": digests}})
        kind = {"mediaType": f"{MEDIA}.manifest.v1+json"}
        described = config | {"mediaType": f"{MEDIA}.config.v1+json"}
        manifest = archive.add_json({"schemaVersion": 2, **kind, "config": described, "layers": layers})
        notes = {
            key: name for name in names for key in ("io.containerd.image.name", "org.opencontainers.image.ref.name")
        }
        archive.add_json({"schemaVersion": 2, "manifests": [kind | manifest | {"annotations": notes}]}, "index.json")
        archive.add_json({"imageLayoutVersion": "1.0.0"}, "oci-layout")
        listed = {"Config": blob_name(config["digest"]), "RepoTags": names, "Layers": list(map(blob_name, digests))}
        archive.add_json([listed], "manifest.json")
        sink.write(bytes(2 * tarfile.BLOCKSIZE))
    request.reply()
