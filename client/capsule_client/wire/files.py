"""The `files.*` methods, and those about what a capsule has changed."""

from typing import Annotated, Literal

from msgspec import Meta

from .base import LARGEST_READ, Answer, Count, Listing, Name, OnCapsule, ReadLength, Word


class OnFile[R](OnCapsule[R]):
    path: Word


class FileSlice(Answer):
    data: bytes
    total_bytes: int


class FileEntry(Answer):
    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified: str
    target: str | None


class FileStatus(FileEntry):
    real_path: str


class ReadFile(OnFile[FileSlice]):
    """Read part of a regular file."""

    method = "files.read"
    offset: Count = 0
    length: ReadLength = LARGEST_READ
    user: Word | Count | None = None


class WriteFile(OnFile[None]):
    """Replace a file, add to its end, or write at an offset. Missing parents are made."""

    method = "files.write"
    data: bytes = b""
    append: bool = False
    offset: Count | None = None
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    user: Word | Count | None = None

    def is_repeatable(self) -> bool:
        return not self.append


class WriteStream(OnFile[None]):
    """As `files.write`, for any size: after a `files.ready` notification, read the content from the connection."""

    method = "files.writeStream"
    append: bool = False
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    user: Word | Count | None = None

    def is_repeatable(self) -> bool:
        return not self.append


class StatFile(OnFile[FileStatus]):
    """Describe a path, leaving a last link alone."""

    method = "files.stat"
    user: Word | Count | None = None


class ListFiles(Listing[FileEntry]):
    """List a folder, by name."""

    method = "files.list"
    capsule_id: Word
    path: Word = "."
    user: Word | Count | None = None


class MakeFolder(OnFile[None]):
    """Make a folder and its parents."""

    method = "files.mkdir"
    user: Word | Count | None = None


class RemoveFile(OnFile[None]):
    """Remove a file, a link or an empty folder; with `recursive`, any folder."""

    method = "files.remove"
    recursive: bool = False
    user: Word | Count | None = None


class MoveFile(OnFile[None]):
    """Rename, also from one mount to another."""

    method = "files.move"
    destination: Word
    user: Word | Count | None = None


class MakeLink(OnFile[None]):
    """Make a symbolic link at `path`."""

    method = "files.symlink"
    target: Word
    user: Word | Count | None = None


class Upload(OnFile[None]):
    """After a `files.ready` notification, read a tree from the connection and write it at `path`."""

    method = "files.upload"
    user: Word | Count | None = None


class Download(OnFile[None]):
    """After a `files.ready` notification, write the tree at `path` to the connection."""

    method = "files.download"
    user: Word | Count | None = None


class Change(Answer):
    path: str
    change: Literal["added", "modified", "deleted"]


class Diff(Listing[Change]):
    """List what the capsule has changed at or beneath a path, in its image and its overlay mounts."""

    method = "capsuleRuns.diff"
    capsule_id: Word
    path: Word = "/"
    # Only this overlay of a host folder, which may have been unmounted.
    mount_name: Name | None = None


class Applied(Answer):
    added: int
    modified: int
    deleted: int


class ApplyChanges(OnCapsule[Applied]):
    """Write an overlay mount's changes to its host folder, unless they conflict with changes there."""

    method = "capsuleRuns.applyChanges"
    mount_name: Name
