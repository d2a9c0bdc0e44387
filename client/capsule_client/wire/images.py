"""The methods about images, snapshots and forks."""

from typing import Annotated

from msgspec import Meta

from .base import END, Answer, Call, Listing, OnCapsule, Owner, RequestId, Word
from .capsules import CapsuleProcess

ImageName = Annotated[str, Meta(pattern=rf"^[A-Za-z0-9_][A-Za-z0-9_.:/@+-]*{END}", max_length=255)]

# The sources that are written `kind:PATH`.
LOCAL_KINDS = ("oci", "oci-archive", "docker-archive")


class ImageInfo(Answer):
    """An imported image or a snapshot."""

    name: str
    digest: str
    size_bytes: int
    date_created: str
    owner: int
    """The uid of the user who made it."""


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


class ListImages(Listing[ImageInfo]):
    """List imported images and snapshots."""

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
