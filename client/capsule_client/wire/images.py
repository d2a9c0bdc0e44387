"""The methods about images, snapshots and forks."""

from typing import Annotated

from msgspec import Meta

from .base import END, Answer, Call, Listing, OnCapsule, Owner, Uuid, Word
from .capsules import CapsuleProcess

ImageName = Annotated[str, Meta(pattern=rf"^[A-Za-z0-9_][A-Za-z0-9_.:/@+-]*{END}", max_length=255)]

# The sources that are written `kind:PATH`.
LOCAL_KINDS = ("oci", "oci-archive", "docker-archive")


class ImageInfo(Answer):
    name: str
    digest: str
    size_bytes: int
    date_created: str
    owner: int


class ImportProgress(Answer):
    """The parameters of an `images.progress` notification: bytes of the source."""

    done: int
    total: int | None


class ImportImage(Call[ImageInfo]):
    """Import a root folder, a tar of one, or an `oci:`, `oci-archive:`, `docker-archive:` or `docker://` source."""

    method = "images.import"
    name: ImageName
    source: Word
    auth_file: Word | None = None
    observe: bool = False
    id: Uuid | None = None


class ListImages(Listing[ImageInfo]):
    """List imported images and snapshots."""

    method = "images.list"


class DeleteImage(Call[None]):
    """Delete an image that no live capsule uses."""

    method = "images.delete"
    name: ImageName
    owner: Owner | None = None


class Snapshot(OnCapsule[ImageInfo]):
    """Make an image of a capsule's files, users, directory and default user."""

    method = "capsuleRuns.snapshot"
    name: ImageName
    id: Uuid | None = None


class Forks(Answer):
    items: list[CapsuleProcess]


class Fork(OnCapsule[Forks]):
    """Start new capsules with a live capsule's files, settings, labels and mounts."""

    method = "capsuleRuns.fork"
    count: Annotated[int, Meta(ge=1, le=1000)] = 1
    id: Uuid | None = None
