"""Parsing OCI layouts and Docker archives. Runs in a helper that has become the caller; all it reads is untrusted."""

import hashlib
import io
import json
import os
import re
import stat
import tarfile
from collections.abc import Callable
from compression import bz2, gzip, lzma, zlib, zstd
from typing import IO, Any, NamedTuple, cast

from ....link.failures import Failure
from ....link.packets import Json
from ....linux.platform import ARCHITECTURE

LARGEST_JSON = 16 * 1024 * 1024
DEEPEST_INDEX = 4
DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
IMAGE_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
# An image's `artifactType`, where it has one, is the type of its config.
CONFIG_TYPES = (None, "", "application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
# Every amd64 or arm64 processor runs these.
BASE_VARIANTS = (None, "", "v1", "v8")
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    **{b"BZh%d1" % level: bz2.open for level in range(1, 10)},
    # A frame of zstd's that holds no data.
    **{bytes([0x50 + number]) + b"\x2a\x4d\x18": zstd.open for number in range(16)},
}
# What the libraries raise for a file that is cut short or is not what it claims.
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError)

# Opens a file of a layout or an archive by its name, and gives its size too.
Opener = Callable[[str], tuple[IO[bytes], int]]


def bad(message: str) -> Failure:
    """Return the failure for a source that cannot be imported."""
    return Failure(f"cannot import the source: {message}", "invalid")


class Blob(NamedTuple):
    """One layer's file within a source."""

    name: str
    # Of the bytes as they are stored, and of the tar within them.
    digest: str | None
    diff_id: str | None


class ImageContents(NamedTuple):
    """An image's digest, its config's settings, and its layers from the bottom up."""

    digest: str
    settings: Json
    layers: list[Blob]


def decompressed(file: io.BufferedReader[Any]) -> IO[bytes]:
    """Wrap a file in the decompressor that its first bytes call for, if any."""
    start = file.peek(6)
    opener = next((opener for magic, opener in DECOMPRESSORS.items() if start.startswith(magic)), None)
    return cast(IO[bytes], opener(file) if opener else file)


def in_folder(folder: int) -> Opener:
    """Return an opener for the files of a folder."""

    def open_file(name: str) -> tuple[IO[bytes], int]:
        fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise bad(f"{name} is not a regular file")
        return open(fd, "rb"), os.fstat(fd).st_size

    return open_file


def in_archive(fd: int) -> Opener:
    """Return an opener for the members of a tar."""
    archive = tarfile.open(fileobj=open(fd, "rb"), mode="r:")  # noqa: SIM115 - open as long as we live
    members = {os.path.normpath(member.name): member for member in archive}

    def open_member(name: str) -> tuple[IO[bytes], int]:
        member = members.get(os.path.normpath(name))
        if member is None or (file := archive.extractfile(member)) is None:
            raise FileNotFoundError(0, "it is missing; the archive may be cut short, or of another kind", name)
        return file, member.size

    return open_member


def _checked(digest: object) -> str:
    """Return a digest, or raise if it is not well formed."""
    if not (isinstance(digest, str) and DIGEST.fullmatch(digest)):
        raise bad(f"{digest!r} is not a digest")
    return digest


def _blob_name(digest: object) -> str:
    return f"blobs/{_checked(digest).replace(':', '/')}"


def _read(opener: Opener, name: str, digest: str | None = None) -> bytes:
    """Read a file of metadata, and check it against its digest if one is given."""
    with opener(name)[0] as file:
        data = file.read(LARGEST_JSON)
    if digest and hashlib.new(digest[:6], data).hexdigest() != digest[7:]:
        raise bad(f"{name} does not match its digest")
    return data


def _follow(opener: Opener, descriptor: Json) -> bytes:
    """Read the file that an OCI descriptor points to."""
    return _read(opener, _blob_name(descriptor["digest"]), descriptor["digest"])


def _contents(config: bytes, blobs: list[tuple[str, str | None]]) -> ImageContents:
    """Check an image's config against this host and its manifest's layers, and combine the two."""
    found = json.loads(config)
    platform = f"{found.get('os') or 'linux'}/{found.get('architecture') or ARCHITECTURE}"
    if platform not in (f"linux/{ARCHITECTURE}", "linux/386" if ARCHITECTURE == "amd64" else ""):
        raise bad(f"the image is for {platform}, and this host is linux/{ARCHITECTURE}")
    diff_ids = found["rootfs"]["diff_ids"] or []
    if len(diff_ids) != len(blobs):
        raise bad("its manifest and its config list different numbers of layers")
    layers = [Blob(name, digest, _checked(diff_id)) for (name, digest), diff_id in zip(blobs, diff_ids, strict=True)]
    return ImageContents(f"sha256:{hashlib.sha256(config).hexdigest()}", found.get("config") or {}, layers)


def _choose(candidates: list[tuple[Json, list[str]]], reference: str) -> Json:
    """Return the one image that a reference names, or the only one if the reference is empty."""
    endings = f"/{reference}", f":{reference}"
    chosen = [found for found, names in candidates if not reference or reference in names]
    chosen = chosen or [found for found, names in candidates if any(name.endswith(endings) for name in names)]
    if not chosen or any(other != chosen[0] for other in chosen):
        names = ", ".join(name for _, names in candidates for name in names) or "none has a name"
        problem = f"no image named {reference!r}" if not chosen else "several images"
        raise bad(f"it holds {problem}; add :NAME to choose one ({names})")
    return chosen[0]


def _names(descriptor: Json) -> list[str]:
    """Return the names that a descriptor's annotations give an image."""
    notes = descriptor.get("annotations") or {}
    return [notes[key] for key in NAME_ANNOTATIONS if key in notes]


def _is_image(descriptor: Json) -> bool:
    """Say whether a descriptor is of an image or an index, and not of a signature or another artifact."""
    return descriptor.get("mediaType") in (None, *IMAGE_TYPES) and descriptor.get("artifactType") in CONFIG_TYPES


def _needs_more_of_the_cpu(descriptor: Json) -> bool:
    return (descriptor.get("platform") or {}).get("variant") not in BASE_VARIANTS


def _for_this_host(descriptors: list[Json]) -> list[Json]:
    """Keep the images for this host's platform. Of those with one name, the ones that any CPU runs are preferred."""

    def platform(descriptor: Json) -> str:
        found = descriptor.get("platform") or {}
        return f"{found.get('os', 'linux')}/{found.get('architecture', ARCHITECTURE)}"

    images = list(filter(_is_image, descriptors))
    fitting = [image for image in images if platform(image) == f"linux/{ARCHITECTURE}"]
    if not fitting:
        others = ", ".join(map(platform, images)) or "none"
        raise bad(f"it has no image for linux/{ARCHITECTURE}; its platforms are: {others}")
    plain = {tuple(_names(image)) for image in fitting if not _needs_more_of_the_cpu(image)}
    return [image for image in fitting if not (_needs_more_of_the_cpu(image) and tuple(_names(image)) in plain)]


def read_oci(opener: Opener, reference: str) -> ImageContents:
    """Find an image in an OCI layout."""
    listed = _for_this_host(json.loads(_read(opener, "index.json"))["manifests"])
    descriptor = _choose([({"digest": each["digest"]}, _names(each)) for each in listed], reference)
    for _ in range(DEEPEST_INDEX):
        manifest = json.loads(_follow(opener, descriptor))
        if "manifests" not in manifest:
            blobs = [(_blob_name(layer["digest"]), layer["digest"]) for layer in manifest["layers"]]
            return _contents(_follow(opener, manifest["config"]), blobs)
        descriptor = _for_this_host(manifest["manifests"])[0]
    raise bad("its indexes are nested too deeply")


def read_docker(opener: Opener, reference: str) -> ImageContents:
    """Find an image in an archive that `docker save` wrote."""
    manifest = _choose(
        [(each, each.get("RepoTags") or []) for each in json.loads(_read(opener, "manifest.json"))], reference
    )
    # The config's name is its digest.
    named = re.search("[0-9a-f]{64}", manifest["Config"])
    config = _read(opener, manifest["Config"], f"sha256:{named[0]}" if named else None)
    return _contents(config, [(name, None) for name in manifest["Layers"]])
