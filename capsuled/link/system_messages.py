"""What the daemon asks of helpers about the host's system folders, such as `/usr`."""

from typing import TypedDict

from .helper_messages import OnDisks
from .launcher_messages import RootPart
from .ops import Op


class WatchFolders(TypedDict):
    """The trees in which to watch each folder."""

    paths: list[str]


class RemountParts(OnDisks):
    """A live capsule, and the overlays of its root to mount afresh, parents first."""

    # The capsule's own, in the state folder.
    folder: str
    # Of its init.
    pid: int
    parts: list[RootPart]


# Takes an inotify descriptor.
WATCH_FOLDERS = Op[WatchFolders, None]("system_folders.watch")
# Takes the init's pidfd.
REMOUNT_PARTS = Op[RemountParts, None]("system_folders.remount")
