"""What checkpoints ask of helpers. A root is the id of a recorded tree, and paths are within the capsule's folder."""

from typing import TypedDict

from .helper_messages import OnDisks, Overlay
from .ops import Op
from .overlay_messages import ChangesPage


class OnStore(OnDisks):
    """Names a capsule, by its key."""

    capsule: str


class RecordTree(OnStore):
    """The files and folders to record."""

    paths: list[str]
    # The mounts' folders that hold a whole copy of a host folder, from the state folder.
    whole: list[str]


class RestoreTree(RecordTree):
    """The recorded tree to which to bring those paths."""

    root: str


class ExpandTree(OnStore):
    """A recorded tree to lay out for reading, and where, from the state folder."""

    root: str
    target: str


class CompareTrees(OnStore):
    """Two recorded trees, the overlays of which they hold the upper layers, and the page of changes to list."""

    roots: tuple[str, str]
    parts: list[Overlay]
    within: str
    after: str
    limit: int


class SweepStore(OnStore):
    """The trees that are still wanted."""

    roots: list[str]


class Recorded(TypedDict):
    """A tree, and the bytes that were copied for it."""

    root: str
    size: int


RECORD_TREE = Op[RecordTree, Recorded]("checkpoints.record")
RESTORE_TREE = Op[RestoreTree, None]("checkpoints.restore")
EXPAND_TREE = Op[ExpandTree, None]("checkpoints.expand")
COMPARE_TREES = Op[CompareTrees, ChangesPage]("checkpoints.compare")
SWEEP_STORE = Op[SweepStore, None]("checkpoints.sweep")
# Replies once the store is on the disk.
FLUSH_STORE = Op[OnStore, None]("checkpoints.flush")
