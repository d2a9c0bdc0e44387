"""What the daemon asks of a helper within a capsule. `ENTER` comes first, and takes a pidfd of the init."""

from typing import Literal, NotRequired, TypedDict

from .ops import IdRows, Op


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
