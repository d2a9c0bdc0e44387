"""What images and snapshots ask of helpers. A layer that is being made has a scratch name until it is published."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from .helper_messages import CallerIds, OnDisks
from .ops import IdRows, Op


class Overlay(TypedDict):
    """An upper layer, over stored layers or a volume."""

    # Of a part of the root, or of a mount.
    name: str
    target: str
    upper: str
    lower: list[str]


class CopyOverlay(OnDisks):
    """The folders of two overlay mounts: one that has changes, and a new one that gets them."""

    source: str
    target: str
    # Whether the upper layer is a whole copy of a host folder.
    is_whole: bool


COPY_OVERLAY = Op[CopyOverlay, None]("copying.copy_overlay")


class OnScratch(TypedDict):
    """Names a layer that is not yet published."""

    scratch: str


class OnLayers(TypedDict):
    """Names the layers of an image."""

    # Top first.
    layers: list[str]


class WriteLayer(OnScratch, OnDisks):
    """The changes to write into a new layer."""

    parts: list[Overlay]
    # Stored layers that the new one replaces.
    merged: list[str]
    # Mount points, which are no change while they are empty.
    omitted: list[str]


class BuildHostLayer(TypedDict):
    """What the layer of the `host` image is made from."""

    boot: str
    # The host's system folders, and the paths that may be links to them.
    folders: list[str]
    candidates: Sequence[str]
    parts: dict[str, str]
    ids: IdRows
    # A path, unlike the scratch names of the others.
    scratch: str


class OpenSource(TypedDict):
    """Says where an image comes from, and with whose rights to read it."""

    caller: CallerIds
    # `root`, `oci`, `oci-archive` or `docker-archive`, with a path; or `docker`, with the rest.
    kind: str
    reference: str
    path: NotRequired[str]
    argv: NotRequired[list[str]]
    environment: NotRequired[dict[str, str]]
    # The path to download or decompress to, and the bytes that must stay free there.
    scratch: str
    floor: int


class SourceContents(TypedDict):
    """An image's digest and config, and the digest of each layer's plain tar where that is known."""

    digest: str
    # The image's config, as it is.
    settings: Any
    diff_ids: list[str | None]


class CopyLayer(TypedDict):
    """Names a layer of the open source, counting from the bottom."""

    index: int


class UnpackLayer(OnScratch):
    """Says where to unpack a tar, and who is to own its files."""

    ids: IdRows
    # Whether a digest will show that the tar is whole.
    vouched: bool
    # The bytes and the inodes that must stay free.
    floor: tuple[int, int]


# Among the marks, this one says that the tar used a folder without listing it.
UNLISTED = "unlisted"


class MarkFolders(OnScratch):
    """The overlay attributes to set in an unpacked layer, as `UNPACK_LAYER` gave them."""

    marks: list[tuple[str, str]]


class FindImageUser(OnLayers):
    """The user that an image's config names."""

    user: str


class RestoreFolders(OnScratch, OnLayers):
    """The image for which to make a layer, and the ids of its files."""

    ids: IdRows


class MakeRuntimeLayer(RestoreFolders):
    """The same for the top layer, with the folders that the image's settings name as volumes."""

    volumes: list[str]


class Publish(TypedDict):
    """The layers to give their final names, and whether to sync the disk first."""

    # From each scratch name to the layer's own.
    names: dict[str, str]
    sync: bool


WRITE_LAYER = Op[WriteLayer, None]("copying.write_layer")
# Replies with the layer's name.
BUILD_HOST_LAYER = Op[BuildHostLayer, str]("host_layer.build")
# After this the helper is the caller, and serves only `COPY_LAYER`.
OPEN_SOURCE = Op[OpenSource, SourceContents]("sources.read")
# Write a layer as a plain tar to the packet's pipe, or with none only check it. Replies with its digest and size.
COPY_LAYER = Op[CopyLayer, tuple[str, int]]("sources.copy_layer")
# Takes that pipe's other end. Replies with the marks for `MARK_FOLDERS`: a path in hex, and an attribute.
UNPACK_LAYER = Op[UnpackLayer, list[tuple[str, str]]]("unpacking.unpack")
MARK_FOLDERS = Op[MarkFolders, None]("layers.mark_folders")
# Replies with the user as a capsule should name it, and its uid.
FIND_IMAGE_USER = Op[FindImageUser, tuple[str, int]]("layers.find_user")
# Give folders that a layer left unlisted the owner and mode that they have beneath. Replies with the layer's name.
RESTORE_FOLDERS = Op[RestoreFolders, str | None]("layers.restore_folders")
# Make what a capsule needs on top of any image. Replies with the layer's name.
MAKE_RUNTIME_LAYER = Op[MakeRuntimeLayer, str]("layers.make_runtime_layer")
# Replies with the text of each file that names package sources.
READ_PACKAGE_LISTS = Op[OnLayers, list[str]]("package_lists.read")
# Replies with a layer's digest and size, once it is on the disk.
HASH_LAYER = Op[OnScratch, tuple[str, int]]("layers.measure")
PUBLISH = Op[Publish, None]("layers.publish")
