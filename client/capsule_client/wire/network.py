"""The methods about capsules' networks."""

from typing import Annotated

from msgspec import Meta

from .base import Answer, Call, Count, Listing, Name, OnCapsule, Owner, Text, Word
from .capsules import CapsuleProcess
from .results import Connections
from .settings import Network


class SetNetwork(OnCapsule[CapsuleProcess]):
    """Change the allowlist or the private networks of a live capsule. Connections no longer allowed are cut."""

    method = "capsuleRuns.setNetwork"
    network: Network
    """The new setting, which replaces the old one. It can neither enter nor leave the mode `full`."""


class Address(Answer):
    """A TCP address on the daemon's host."""

    host: str
    port: int


class ForwardPort(OnCapsule[Address]):
    """Forward a loopback port of the host to a port of the capsule. Only the caller and root can connect to it."""

    method = "capsuleRuns.forwardPort"
    port: Annotated[int, Meta(ge=1, le=65535)]
    """The TCP port in the capsule."""
    host_port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    """The port on the host. If it is 0 or left out, a free one is chosen."""


class ConnectionProblems(Answer):
    """Connections that were refused, or that failed."""

    connections: list[Connections]


class GetConnectionProblems(OnCapsule[ConnectionProblems]):
    """Say which connections were refused or failed lately. The audit has those from before the daemon's start too."""

    method = "capsuleRuns.connectionProblems"
    within_ms: Count
    """How far back to look."""


class NetworkMember(Answer):
    """A capsule on a private network."""

    capsule_id: str
    address: str
    names: list[str]
    """What the other members can call it."""


class NetworkInfo(Answer):
    """A private network."""

    name: str
    labels: dict[str, str]
    is_kept: bool
    """Whether it was made by `networks.create`, and so stays when its last member leaves."""
    members: list[NetworkMember]
    date_created: str
    owner: int
    """The uid of the user it belongs to."""


class CreateNetwork(Call[NetworkInfo]):
    """Make a private network that stays until it is deleted. To join one, this is not needed."""

    method = "networks.create"
    name: Name
    """Its name. If the caller has made one of this name, the labels must be the same."""
    labels: dict[Word, Text] = {}
    """Keys and values to find it by in `networks.list`."""


class ListNetworks(Listing[NetworkInfo]):
    """List private networks, with their members."""

    method = "networks.list"
    labels: dict[Word, Text] = {}
    """Only those that have all of these labels."""


class DeleteNetwork(Call[None]):
    """Delete a private network that has no members."""

    method = "networks.delete"
    name: Name
    """The network's name."""
    owner: Owner | None = None
