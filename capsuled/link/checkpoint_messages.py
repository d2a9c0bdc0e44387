"""What checkpoints ask of helpers. A root is the id of a recorded tree, and paths are within the capsule's folder."""

from typing import TypedDict

from .helper_messages import OnDisks
from .layer_messages import Overlay, WriteLayer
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
    """A recorded tree, and those of the paths to bring back to it."""

    root: str
    covered: list[str]


class CaptureTree(RecordTree):
    """A layer to write of a capsule's root: as it is, or as it is in the recorded tree `root`."""

    layer: WriteLayer
    root: str | None
    # Where the layer's parts look for their upper folders, from the state folder. A recorded tree is laid out there.
    folder: str
    # Scratch layers that describe a capture: the one to make, and that of the capture which the layer is to lie on.
    notes: str
    since: str | None
    # About the bytes in that capture's layers.
    weight: int
    # A tree of which no new layer is needed.
    unless: str | None


class Captured(TypedDict):
    """The tree that a new layer completes, and about the bytes that were written for it."""

    tree: str
    weight: int
    # If not, it lies on no earlier capture.
    is_delta: bool


class ExpandTree(OnStore):
    """Paths of a recorded tree to lay out for reading, and where, from the state folder."""

    root: str
    paths: list[str]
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
CAPTURE_TREE = Op[CaptureTree, Captured | None]("checkpoints.capture")
EXPAND_TREE = Op[ExpandTree, None]("checkpoints.expand")
COMPARE_TREES = Op[CompareTrees, ChangesPage]("checkpoints.compare")
SWEEP_STORE = Op[SweepStore, None]("checkpoints.sweep")
# Replies once the store is on the disk.
FLUSH_STORE = Op[OnStore, None]("checkpoints.flush")
