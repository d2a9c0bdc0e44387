"""The `secrets.*` and `volumes.*` methods."""

from typing import Annotated

from msgspec import Meta

from .base import MIB, Answer, Call, Listing, Name, Owner, Text, Word


class SetSecret(Call[None]):
    """Store a secret, or replace its value. A capsule keeps the old one, unless it has a placeholder."""

    method = "secrets.set"
    name: Name
    """The name to store it under."""
    data: Annotated[bytes, Meta(max_length=MIB)]
    """Its value, in base64."""


class ListSecrets(Listing[str]):
    """List the names of secrets."""

    method = "secrets.list"


class DeleteSecret(Call[None]):
    """Delete a secret."""

    method = "secrets.delete"
    name: Name
    """The secret's name."""
    owner: Owner | None = None


class VolumeInfo(Answer):
    """A volume: a folder that the daemon keeps, and that outlives the capsules which mount it."""

    name: str
    date_created: str
    owner: int
    """The uid of the user it belongs to."""
    labels: dict[str, str] = {}


class CreateVolume(Call[VolumeInfo]):
    """Give a volume its name and labels ahead of its first mount. One that exists is answered as it is."""

    method = "volumes.create"
    name: Name
    """The volume's name."""
    labels: dict[Word, Text] = {}
    """Keys and values to know it by."""


class ListVolumes(Listing[VolumeInfo]):
    """List volumes."""

    method = "volumes.list"


class DeleteVolume(Call[None]):
    """Delete a volume that no live capsule has mounted."""

    method = "volumes.delete"
    name: Name
    """The volume's name."""
    owner: Owner | None = None
