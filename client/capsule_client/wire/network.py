"""The methods about a live capsule's network."""

from typing import Annotated

from msgspec import Meta

from .base import Answer, OnCapsule
from .capsules import CapsuleProcess
from .settings import Network


class SetNetwork(OnCapsule[CapsuleProcess]):
    """Change the allowlist, or move between `none` and `allowlist`. Connections no longer allowed are cut."""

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
