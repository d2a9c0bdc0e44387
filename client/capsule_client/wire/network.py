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


class Address(Answer):
    host: str
    port: int


class ForwardPort(OnCapsule[Address]):
    """Lead a loopback port of the host, for the caller and root alone, to a port of the capsule."""

    method = "capsuleRuns.forwardPort"
    port: Annotated[int, Meta(ge=1, le=65535)]
    host_port: Annotated[int, Meta(ge=0, le=65535)] | None = None
