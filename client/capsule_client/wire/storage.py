"""The `secrets.*` and `volumes.*` methods."""

from typing import Annotated

from msgspec import Meta

from .base import MIB, Answer, Call, Listing, Name, Owner


class SetSecret(Call[None]):
    """Store a secret, or replace its value. Capsules that have it mounted keep the old one."""

    method = "secrets.set"
    name: Name
    data: Annotated[bytes, Meta(max_length=MIB)]


class ListSecrets(Listing[str]):
    """List the names of secrets."""

    method = "secrets.list"


class DeleteSecret(Call[None]):
    """Delete a secret."""

    method = "secrets.delete"
    name: Name
    owner: Owner | None = None


class VolumeInfo(Answer):
    name: str
    date_created: str
    owner: int


class ListVolumes(Listing[VolumeInfo]):
    """List volumes."""

    method = "volumes.list"


class DeleteVolume(Call[None]):
    """Delete a volume that no live capsule has mounted."""

    method = "volumes.delete"
    name: Name
    owner: Owner | None = None
