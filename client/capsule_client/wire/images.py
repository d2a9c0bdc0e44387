"""The methods about images, snapshots and forks."""

from typing import Annotated, Literal

from msgspec import Meta

from .base import END, MIB, Answer, Call, Listing, Name, OnCapsule, Owner, RequestId, Text, Variables, Word
from .capsules import CapsuleProcess
from .services import Healthcheck
from .settings import Limits, Network

ImageName = Annotated[str, Meta(pattern=rf"^[A-Za-z0-9_][A-Za-z0-9_.:/@+-]*{END}", max_length=255)]

# The sources that are written `kind:PATH`.
LOCAL_KINDS = ("oci", "oci-archive", "docker-archive")
# By these, skopeo finds the logins that it, podman or Docker has stored.
LOGIN_VARIABLES = ("REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "DOCKER_CONFIG", "HOME", "PATH")
LoginVariables = Variables
"""The caller's `REGISTRY_AUTH_FILE`, `XDG_RUNTIME_DIR`, `XDG_CONFIG_HOME`, `DOCKER_CONFIG`, `HOME` and `PATH`, by
which a pull finds the logins that are stored.
"""


class ImageInfo(Answer):
    """An image or a snapshot."""

    name: str
    digest: str
    size_bytes: int
    date_created: str
    owner: int
    """The uid of the user who made it."""


class ImageSettings(Answer):
    """What an image says of itself. Each is empty if it says nothing."""

    entrypoint: list[str] = []
    command: list[str] = []
    variables: dict[str, str] = {}
    directory: str = ""
    user: str = ""
    labels: dict[str, str] = {}
    ports: list[str] = []
    """Such as `80/tcp`."""
    volumes: list[str] = []
    stop_signal: str = ""
    healthcheck: Healthcheck | None = None
    shell: list[str] = []
    on_build: list[str] = []
    author: str = ""


class ImageDetails(ImageInfo):
    """An image with its settings."""

    settings: ImageSettings


class ImportProgress(Answer):
    """The parameters of an `images.progress` notification."""

    done: int
    """How many bytes of the source have been read."""
    total: int | None
    """The size of the source in bytes, or null if that is not known."""


class ImportImage(Call[ImageInfo]):
    """Import a root folder, a tar of one, or an `oci:`, `oci-archive:`, `docker-archive:` or `docker://` source."""

    method = "images.import"
    name: ImageName
    """The name to store the image under."""
    source: Word
    """An absolute path on the daemon's host to a root folder or a tar of one; such a path after `oci:`, `oci-archive:`
    or `docker-archive:`; or `docker://` and an image in a registry.
    """
    auth_file: Word | None = None
    """The absolute path of a registry's credentials, as `skopeo login` writes them."""
    observe: bool = False
    """Send `images.progress` notifications."""
    id: RequestId | None = None
    login_variables: LoginVariables = {}


class PullImage(Call[ImageInfo]):
    """Pull an image from its registry, in the place of any that has its name."""

    method = "images.pull"
    name: ImageName
    """Such as `python:3.13`, which is the same as `docker.io/library/python:3.13`."""
    if_missing: bool = False
    """If the caller has an image of this name, answer that one."""
    auth_file: Word | None = None
    """The absolute path of a registry's credentials, as `skopeo login` writes them."""
    login_variables: LoginVariables = {}
    observe: bool = False
    """Send `images.progress` notifications."""


class BuildEvent(Answer):
    """The parameters of an `images.buildEvent` notification."""

    step: int
    """Tells the steps of one build apart, since stages run side by side."""
    text: str
    """The step's place in its stage, and its instruction."""
    kind: Literal["started", "output", "finished", "cached"]
    data: bytes = b""
    """The output, in base64."""


class BuildImage(Call[ImageInfo]):
    """Build an image from a Dockerfile. Closing the connection stops the build, and keeps its finished steps."""

    method = "images.build"
    context: Word
    """The absolute path of a folder on the daemon's host, which is read with the caller's rights."""
    names: Annotated[list[ImageName], Meta(max_length=100)] = []
    """The names to give it, which other images then lose. By default it is named after its digest."""
    dockerfile: Word | None = None
    """The absolute path of the Dockerfile; by default, the one in the context."""
    text: Annotated[str, Meta(max_length=MIB)] | None = None
    """The Dockerfile itself."""
    arguments: dict[Word, Text] = {}
    """Values for its `ARG` instructions."""
    target: Word | None = None
    """The stage to build; by default, the last."""
    secrets: dict[Word, Annotated[bytes, Meta(max_length=MIB)]] = {}
    """By id, the values for `RUN --mount=type=secret`, in base64. They are not stored."""
    stored_secrets: dict[Word, Name] = {}
    """By id, the names of stored secrets for those mounts."""
    no_cache: bool = False
    """Run every step, even if the cache has it."""
    network: Network | None = None
    """What its steps may reach; by default, every public address."""
    limits: Limits | None = None
    """The limits of each step."""
    login_variables: LoginVariables = {}
    observe: bool = False
    """Send `images.buildEvent` notifications."""


class Pruned(Answer):
    """What was dropped from the cache of built steps."""

    size_bytes: int


class PruneBuildCache(Call[Pruned]):
    """Empty the caller's cache of built steps, with its cache mounts."""

    method = "images.pruneBuildCache"


class GetImage(Call[ImageDetails]):
    """Answer an image with its settings."""

    method = "images.get"
    name: ImageName
    """The image's name."""


class TagImage(Call[ImageInfo]):
    """Give an image one more name, which any other image then loses."""

    method = "images.tag"
    name: ImageName
    """The image's name."""
    new_name: ImageName
    """The name to add."""


class ArchivePiece(Answer):
    """The parameters of an `images.archivePiece` notification."""

    data: bytes


class ExportImage(Call[None]):
    """Send an image as a tar that podman and Docker load, in `images.archivePiece` notifications."""

    method = "images.export"
    name: ImageName
    """The image's name."""

    def is_repeatable(self) -> bool:
        return False


class ListImages(Listing[ImageInfo]):
    """List images and snapshots."""

    method = "images.list"


class DeleteImage(Call[None]):
    """Delete an image that no live capsule uses."""

    method = "images.delete"
    name: ImageName
    """The image's name."""
    owner: Owner | None = None


class Snapshot(OnCapsule[ImageInfo]):
    """Make an image of a capsule's files, users, directory and default user."""

    method = "capsuleRuns.snapshot"
    name: ImageName
    """The name to store the image under."""
    id: RequestId | None = None


class Forks(Answer):
    """The capsules that a fork started."""

    items: list[CapsuleProcess]


class Fork(OnCapsule[Forks]):
    """Start new capsules with a live capsule's files, settings, labels and mounts."""

    method = "capsuleRuns.fork"
    count: Annotated[int, Meta(ge=1, le=1000)] = 1
    """How many capsules to start."""
    id: RequestId | None = None
    checkpoint: Name | None = None
    """Start them from this checkpoint, instead of from the capsule as it is."""
