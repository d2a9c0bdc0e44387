"""The `files.*` methods."""

from typing import Annotated, Literal

from msgspec import Meta

from .base import LARGEST_READ, Answer, CapsuleId, Count, Listing, OnCapsule, ReadLength, Word

FileUser = Word | Count
"""The name or uid whose rights to use; by default, the capsule's default user."""
FileMode = Annotated[int, Meta(ge=0, le=0o7777)]
"""The file's permission bits. By default, a file that exists keeps its own."""


class OnFile[R](OnCapsule[R]):
    """The base of requests about one path in a capsule."""

    path: Word
    """A path in the capsule. A relative one starts at the capsule's directory."""


class FileSlice(Answer):
    """A part of a file."""

    data: bytes
    total_bytes: int
    """The size of the whole file."""


class FileEntry(Answer):
    """A file, folder or link."""

    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    """Its size in bytes."""
    mode: int
    """Its permission bits."""
    modified: str
    """When it was last modified, in ISO 8601 and UTC."""
    target: str | None
    """What it points to, if it is a link."""


class FileStatus(FileEntry):
    """A file, folder or link, and where it really is."""

    real_path: str
    """Its absolute path, with every link resolved."""


class ReadFile(OnFile[FileSlice]):
    """Read part of a regular file."""

    method = "files.read"
    offset: Count = 0
    """The byte to start at."""
    length: ReadLength = LARGEST_READ
    """The most bytes to read."""
    user: FileUser | None = None


class WriteFile(OnFile[None]):
    """Replace a file, add to its end, or write at an offset. Missing parents are made."""

    method = "files.write"
    data: bytes = b""
    """The bytes to write, in base64."""
    append: bool = False
    """Add to the end of the file instead of replacing it."""
    offset: Count | None = None
    """Write at this byte and keep the rest of the file. It cannot be given with `append`."""
    mode: FileMode | None = None
    user: FileUser | None = None

    def is_repeatable(self) -> bool:
        return not self.append


class WriteStream(OnFile[None]):
    """Write a file of any size, whose content follows on the connection after a `files.ready` notification."""

    method = "files.writeStream"
    append: bool = False
    """Add to the end of the file instead of replacing it."""
    mode: FileMode | None = None
    user: FileUser | None = None

    def is_repeatable(self) -> bool:
        return not self.append


class StatFile(OnFile[FileStatus]):
    """Describe a path. If it is a link, describe the link itself."""

    method = "files.stat"
    user: FileUser | None = None


class ListFiles(Listing[FileEntry]):
    """List a folder's entries, sorted by name."""

    method = "files.list"
    capsule_id: CapsuleId
    path: Word = "."
    """The folder. A relative path starts at the capsule's directory."""
    user: FileUser | None = None


class MakeFolder(OnFile[None]):
    """Make a folder and its parents."""

    method = "files.mkdir"
    user: FileUser | None = None


class RemoveFile(OnFile[None]):
    """Remove a file, a link or an empty folder; with `recursive`, any folder."""

    method = "files.remove"
    recursive: bool = False
    """Remove a folder with all that is in it."""
    user: FileUser | None = None


class MoveFile(OnFile[None]):
    """Rename a file or folder, even from one mount to another."""

    method = "files.move"
    destination: Word
    """The new path. A relative one starts at the capsule's directory."""
    user: FileUser | None = None


class MakeLink(OnFile[None]):
    """Make a symbolic link at `path`."""

    method = "files.symlink"
    target: Word
    """What the link points to, stored as it is given."""
    user: FileUser | None = None


class Upload(OnFile[None]):
    """After a `files.ready` notification, read a tree from the connection and write it at `path`."""

    method = "files.upload"
    user: FileUser | None = None


class Download(OnFile[None]):
    """After a `files.ready` notification, write the tree at `path` to the connection."""

    method = "files.download"
    user: FileUser | None = None
