"""What a build asks of helpers."""

from typing import Any, TypedDict

from .helper_messages import CallerIds
from .layer_messages import OnLayers, OnScratch, WriteLayer
from .ops import IdRows, Op


class OpenContext(TypedDict):
    """A build's context on the host, and with whose rights to read it."""

    caller: CallerIds
    path: str
    # If it is not the usual one in the context.
    dockerfile: str | None
    # Whether the Dockerfile came with the request.
    has_text: bool


class OpenLayers(OnLayers):
    """Layers to read as one tree, and the ids of their files."""

    ids: IdRows


class Selection(TypedDict):
    """What to copy from an open tree."""

    # They may have wildcards.
    paths: list[str]
    # Pairs of a name and a text.
    documents: list[tuple[str, str]]
    excluded: list[str]
    keeps_parents: bool
    # Whether a folder's own mode and owner come along, or only what it holds.
    keeps_top: bool
    # Whether a tar stands for what it holds.
    unpacks: bool


class Placement(TypedDict):
    """Where a copy goes, and what it is given."""

    destination: str
    # Whether that is a folder, even if there is none yet.
    is_folder: bool
    # As `--chown` and `--chmod` have them, or empty.
    owner: str
    mode: str


def select(*paths: str) -> Selection:
    """Select these paths as they are."""
    return Selection(paths=list(paths), documents=[], excluded=[], keeps_parents=False, keeps_top=True, unpacks=False)


def into(folder: str, owner: str = "") -> Placement:
    return {"destination": folder, "is_folder": True, "owner": owner, "mode": ""}


class FindMissing(OnLayers):
    """Paths to look for in layers."""

    paths: list[str]


class StepMountSource(TypedDict):
    """What a mount of a `RUN` shows."""

    # `bind`, `cache`, `secret` or `tmpfs`. A secret's value is the packet's bytes.
    kind: str
    layer: str | None
    is_writable: bool
    # The mode, uid and gid of a secret, a tmpfs or a new cache.
    attributes: tuple[int, int, int]
    # The most that a tmpfs holds, or 0.
    size: int


class BuildStepMount(StepMountSource):
    """A mount for a step's capsule, which is named by its key."""

    ids: IdRows
    capsule: str
    name: str


class Fetch(OnScratch):
    """A file to download into a new layer."""

    ids: IdRows
    url: str
    checksum: str
    name: str
    # The certificates to trust, in PEM.
    trusted: str
    # The bytes that must stay free.
    floor: int


class Export(OpenLayers):
    """An image to write as an archive."""

    names: list[str]
    # Its OCI config, but for the digests of its layers.
    config: dict[str, Any]


# After either, the helper sees only that tree, and serves `READ_SELECTION`. The first replies with the Dockerfile.
OPEN_CONTEXT = Op[OpenContext, None]("reading.open_context")
OPEN_LAYERS = Op[OpenLayers, None]("reading.open_layers")
# Replies with a digest of what is selected, and writes that to the packet's pipe if there is one.
READ_SELECTION = Op[Selection, str]("reading.read")
# For a helper that has entered a capsule. Takes that pipe's other end.
PLACE = Op[Placement, None]("placing.place")
# Replies with the paths, and the folders above them, that are not there.
FIND_MISSING = Op[FindMissing, list[str]]("step_layers.find_missing")
# Make a layer of what an ended capsule wrote. Replies with its size, or with None if that was nothing.
SEAL = Op[WriteLayer, int | None]("step_layers.seal")
MEASURE_LAYER = Op[OnScratch, int]("step_layers.measure")
# Replies with a detached mount.
BUILD_STEP_MOUNT = Op[BuildStepMount, None]("step_mounts.build")
# Takes the pidfd of an init, whose network it uses. Replies with the file's size.
FETCH = Op[Fetch, int]("fetching.fetch")
# Takes a pipe to write to.
EXPORT = Op[Export, None]("exporting.export")
