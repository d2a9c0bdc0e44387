"""What the daemon asks of a helper. Both are always of one version. Paths are relative to the state folder."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from .ops import IdRows, Op

# A caller's uid, gid and groups. None stands for the helper's own, which without root are the only caller's.
CallerIds = tuple[int, int, list[int]] | None
# A capsule's folder, and the size of the filesystem that is mounted on it.
Disks = Sequence[tuple[str, int]]
# Of some output: its size, lines and hash; then the bytes and the characters of stdout and stderr.
Figures = tuple[int, int, str, tuple[int, int], tuple[int, int]]
# Folders, and processes whose deleted files count too.
Group = tuple[list[str], list[int]]
Unit = Literal["bytes", "inodes"]


class OnDisks(TypedDict):
    """The field of each request that reads a capsule's folder from outside."""

    # What the helper must mount first, to see the files of capsules that have a disk limit.
    disks: NotRequired[Disks]


# Within a capsule. `ENTER` comes first, and takes a pidfd of the init.


class Enter(TypedDict):
    """A capsule's user ids and cgroups, for a helper that takes its rights."""

    ids: IdRows
    # Files to which the helper writes 0, to be charged to the capsule.
    cgroups: list[str]


class FileCall(TypedDict):
    """A path in the capsule, and the user to act as. With `deny_root`, root is refused."""

    user: str
    deny_root: bool
    path: str


class ReadRange(FileCall):
    """The part of a file to read."""

    offset: int
    length: int


class WriteContent(FileCall):
    """Says whether to add to a file or replace it, and the mode that it gets."""

    append: bool
    mode: int | None


class WriteRange(WriteContent):
    """Says where in a file to write. With no offset, it is replaced or added to."""

    offset: int | None


class ListFolder(FileCall):
    """The page of a folder to list."""

    # The last name of the page before, in hex.
    after: str
    limit: int


class RemovePath(FileCall):
    """Says whether a folder is removed with all that it holds."""

    recursive: bool


class MovePath(FileCall):
    """The place to move a file or folder to."""

    destination: str


class LinkPath(FileCall):
    """The target of a new symbolic link."""

    target: str


class FileFacts(TypedDict):
    """Describes one entry of a folder."""

    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    # Nanoseconds since the epoch.
    modified: int
    target: str | None
    realPath: NotRequired[str]


class FolderPage(TypedDict):
    """Some entries of a folder, and the `after` of the next page if there is one."""

    items: list[FileFacts]
    next: str | None


class NamedUser(TypedDict):
    """Names one of the capsule's users."""

    name: str


class NewUser(NamedUser):
    """A user to add, and the users as whom it may run `sudo`."""

    sudo_as: list[str]
    may_exist: bool
    deny_root: bool
    # The default user's uid, which it may have no entry for.
    reserved: int


ENTER = Op[Enter, None]("entering.enter")
# Replies with the file's size, and the bytes.
READ = Op[ReadRange, int]("files.read")
WRITE = Op[WriteRange, None]("files.write")
STAT = Op[FileCall, FileFacts]("files.status")
LIST = Op[ListFolder, FolderPage]("files.listing")
MKDIR = Op[FileCall, None]("files.mkdir")
REMOVE = Op[RemovePath, None]("files.remove")
MOVE = Op[MovePath, None]("files.move")
SYMLINK = Op[LinkPath, None]("files.symlink")
# These three take the client's socket.
UPLOAD = Op[FileCall, None]("files.upload")
DOWNLOAD = Op[FileCall, None]("files.download")
WRITE_STREAM = Op[WriteContent, None]("files.write_stream")
# Replies whether the user is new, and whether the capsule has sudo.
ADD_USER = Op[NewUser, tuple[bool, bool]]("users.add")
FIND_UID = Op[NamedUser, int]("users.find")
REMOVE_USER = Op[NamedUser, None]("users.remove")


# Mounts and networks.


class ForAccount(TypedDict):
    """Says who is to own a mount's files."""

    ids: IdRows
    # The uid and gid of the capsule's default user.
    account: tuple[int, int]


class MakeVolume(ForAccount):
    """The folder of a new volume."""

    volume: str
    # The layers of an image, and the path in it whose content the volume starts with.
    model: tuple[list[str], str] | None


class BuildMount(ForAccount, OnDisks):
    """What to mount, how, and with whose rights."""

    # Either something in the state folder, such as a volume, or a path on the host.
    stored: str | None
    path: str | None
    mode: Literal["readOnly", "readWrite", "overlay"]
    as_host_root: bool
    caller: CallerIds
    # Paths on the host that the mount must not show.
    hidden: list[str]
    # More of those, relative to its top.
    covers: list[str]
    # Where an overlay keeps its changes.
    folder: str


class MakeTmpfs(TypedDict):
    """A folder in memory, which is to be the capsule's root's."""

    ids: IdRows
    mode: int
    size: int | None


class StartPasta(Enter):
    """The capsule to give the `full` network, and the paths of `pasta` and `nft`."""

    # The init's, whose pidfd comes with the request.
    pid: int
    programs: dict[str, str]


MAKE_VOLUME = Op[MakeVolume, None]("mounting.make_volume")
# Replies with a detached mount.
BUILD_MOUNT = Op[BuildMount, None]("mounting.build")
MAKE_TMPFS = Op[MakeTmpfs, None]("mounting.make_tmpfs")
START_PASTA = Op[StartPasta, None]("pasta.start")


# A capsule's changes.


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


# Layers. One that is being made has a scratch name until it is published.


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


# Chores.


class DigestOutput(TypedDict):
    """Says how far to count a command's output."""

    end: int
    # Whether to offer the core to others between small steps.
    give_way: bool


class DeleteFolders(OnDisks):
    """The folders to delete, with all that they hold."""

    paths: list[str]


class Measure(OnDisks):
    """Groups whose use of the disk to measure. What has changed after `since` counts as recent."""

    groups: list[Group]
    unit: Unit
    since: int
    # How long to work before replying.
    seconds: float


class OomScores(TypedDict):
    """New values for the `oom_score_adj` of some processes."""

    # Pairs of a pid and its score.
    scores: list[tuple[int, int]]


# Takes the output's file, and perhaps one for each stream; the packet's bytes are the new offsets at which the stream
# changes. Replies with the figures, and the number of the error that kept the streams from being copied.
DIGEST = Op[DigestOutput, tuple[Figures, int | None]]("digesting.advance")
DELETE_FOLDERS = Op[DeleteFolders, None]("removal.remove")
# Add groups and go on measuring. Replies with the index, the total and the recent part of each that is finished.
MEASURE = Op[Measure, list[tuple[int, int, int]]]("usage.measure")
SET_OOM_SCORES = Op[OomScores, None]("usage.set_oom_scores")
