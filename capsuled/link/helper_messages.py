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
    # What the helper must mount first, to see the files of capsules that have a disk limit.
    disks: NotRequired[Disks]


# Within a capsule. `ENTER` comes first, and takes a pidfd of the init.


class Enter(TypedDict):
    ids: IdRows
    # Files to which the helper writes 0, to be charged to the capsule.
    cgroups: list[str]


class FileCall(TypedDict):
    user: str
    deny_root: bool
    path: str


class ReadRange(FileCall):
    offset: int
    length: int


class WriteContent(FileCall):
    append: bool
    mode: int | None


class WriteRange(WriteContent):
    offset: int | None


class ListFolder(FileCall):
    # The last name of the page before, in hex.
    after: str
    limit: int


class RemovePath(FileCall):
    recursive: bool


class MovePath(FileCall):
    destination: str


class LinkPath(FileCall):
    target: str


class FileFacts(TypedDict):
    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    # Nanoseconds since the epoch.
    modified: int
    target: str | None
    realPath: NotRequired[str]


class FolderPage(TypedDict):
    items: list[FileFacts]
    next: str | None


class NamedUser(TypedDict):
    name: str


class NewUser(NamedUser):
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
# Give the overlay at `path` its own copy of the renamed folders that the packet's bytes list.
COPY_RENAMED = Op[FileCall, None]("renames.copy_up")
# Replies whether the user is new, and whether the capsule has sudo.
ADD_USER = Op[NewUser, tuple[bool, bool]]("users.add")
FIND_UID = Op[NamedUser, int]("users.find")
REMOVE_USER = Op[NamedUser, None]("users.remove")


# Mounts and networks.


class ForAccount(TypedDict):
    ids: IdRows
    # The uid and gid of the capsule's default user.
    account: tuple[int, int]


class MakeVolume(ForAccount):
    volume: str


class BuildMount(ForAccount, OnDisks):
    # Either a volume's folder, or a path on the host.
    volume: str | None
    path: str | None
    mode: Literal["readOnly", "readWrite", "overlay"]
    as_host_root: bool
    caller: CallerIds
    # Paths on the host that no mount may show.
    hidden: list[str]
    # Where an overlay keeps its changes, when it was first mounted, and whether that is now.
    folder: str
    since: int
    is_new: bool


class StartPasta(Enter):
    # The init's, whose pidfd comes with the request.
    pid: int
    programs: dict[str, str]


MAKE_VOLUME = Op[MakeVolume, None]("mounting.make_volume")
# Replies with the inode of the source, and a detached mount.
BUILD_MOUNT = Op[BuildMount, int]("mounting.build")
START_PASTA = Op[StartPasta, None]("pasta.start")


# A capsule's changes.


class HostSource(TypedDict):
    """The host folder beneath an overlay."""

    path: str
    inode: int
    caller: CallerIds
    # When it was mounted.
    since: int


class Overlay(TypedDict):
    """An upper layer, over stored layers or a volume, or else over a host folder."""

    # Of a part of the root, or of a mount.
    name: str
    target: str
    upper: str
    lower: list[str]
    host: HostSource | None


class ListChanges(OnDisks):
    parts: list[Overlay]
    # Paths inside that something is mounted on.
    covered: list[str]
    within: str
    # The last path of the page before, in hex.
    after: str
    limit: int


class ChangedPath(TypedDict):
    path: str
    change: Literal["added", "modified", "deleted"]


class ChangesPage(TypedDict):
    items: list[ChangedPath]
    next: str | None


class OnOverlay(OnDisks):
    part: Overlay


class ChangeCounts(TypedDict):
    added: int
    modified: int
    deleted: int


class FindRenamed(OnDisks):
    upper: str


class CopyOverlay(OnDisks):
    source: str
    target: str


DIFF = Op[ListChanges, ChangesPage]("changes.diff")
APPLY = Op[OnOverlay, ChangeCounts]("applying.apply")
# Finish or undo the step at which an apply was cut short.
RECOVER_APPLY = Op[OnOverlay, None]("applying.recover")
# Replies with bytes for `COPY_RENAMED`, which are empty if there is nothing to copy.
FIND_RENAMED = Op[FindRenamed, None]("renames.find")
COPY_OVERLAY = Op[CopyOverlay, None]("copying.copy_overlay")


# Layers. One that is being made has a scratch name until it is published.


class OnScratch(TypedDict):
    scratch: str


class OnLayers(TypedDict):
    # Top first.
    layers: list[str]


class WriteLayer(OnScratch, OnDisks):
    parts: list[Overlay]
    # Stored layers that the new one replaces.
    merged: list[str]
    # Mount points, which are no change while they are empty.
    omitted: list[str]


class BuildHostLayer(TypedDict):
    boot: str
    # The host's system folders, and the paths that may be links to them.
    folders: list[str]
    candidates: Sequence[str]
    parts: dict[str, str]
    ids: IdRows
    # A path, unlike the scratch names of the others.
    scratch: str


class OpenSource(TypedDict):
    caller: CallerIds
    # `root`, `oci`, `oci-archive` or `docker-archive`, with a path; or `docker`, with the rest.
    kind: str
    reference: str
    path: NotRequired[str]
    argv: NotRequired[list[str]]
    environment: NotRequired[dict[str, str]]
    # The path to download to.
    scratch: str


class SourceContents(TypedDict):
    digest: str
    # The image's config, as it is.
    settings: Any
    diff_ids: list[str | None]


class CopyLayer(TypedDict):
    index: int


class UnpackLayer(OnScratch):
    ids: IdRows
    # Whether a digest will show that the tar is whole.
    vouched: bool
    # The bytes and the inodes that must stay free.
    floor: tuple[int, int]


class MarkFolders(OnScratch):
    marks: list[tuple[str, str]]


class FindImageUser(OnLayers):
    user: str


class MakeRuntimeLayer(OnScratch, OnLayers):
    ids: IdRows


class Publish(TypedDict):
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
# Make what a capsule needs on top of any image. Replies with the layer's name.
MAKE_RUNTIME_LAYER = Op[MakeRuntimeLayer, str]("layers.make_runtime_layer")
# Replies with the text of each file that names package sources.
READ_PACKAGE_LISTS = Op[OnLayers, list[str]]("package_lists.read")
# Replies with a layer's digest and size, once it is on the disk.
HASH_LAYER = Op[OnScratch, tuple[str, int]]("layers.measure")
PUBLISH = Op[Publish, None]("layers.publish")


# Chores.


class DigestOutput(TypedDict):
    end: int
    # Whether to offer the core to others between small steps.
    give_way: bool


class DeleteFolders(OnDisks):
    paths: list[str]


class Measure(OnDisks):
    groups: list[Group]
    unit: Unit
    since: int
    # How long to work before replying.
    seconds: float


class OomScores(TypedDict):
    # Pairs of a pid and its score.
    scores: list[tuple[int, int]]


# Takes the output's file, and perhaps one for each stream; the packet's bytes are the new offsets at which the stream
# changes. Replies with the figures, and the number of the error that kept the streams from being copied.
DIGEST = Op[DigestOutput, tuple[Figures, int | None]]("digesting.advance")
DELETE_FOLDERS = Op[DeleteFolders, None]("removal.remove")
# Add groups and go on measuring. Replies with the index, the total and the recent part of each that is finished.
MEASURE = Op[Measure, list[tuple[int, int, int]]]("usage.measure")
SET_OOM_SCORES = Op[OomScores, None]("usage.set_oom_scores")
