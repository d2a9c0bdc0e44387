"""The methods about the daemon itself."""

from typing import Any

from .base import Answer, Call


class DaemonInfo(Answer):
    """A daemon's version, and what it can do on its host."""

    version: str
    pid: int
    rootless: bool
    """Whether it runs without root."""
    features: dict[str, bool]
    """Whether this daemon, on this host, has each feature."""
    remedies: dict[str, str]
    """For each feature that it lacks, how to get it."""


class Info(Call[DaemonInfo]):
    """Answer the daemon's version and what it can do on this host."""

    method = "daemon.info"


class Discover(Call[dict[str, Any]]):
    """Answer the OpenRPC document."""

    method = "rpc.discover"


class MetricsText(Answer):
    """The daemon's metrics."""

    text: str
    """The metrics, in Prometheus' text format."""


class Metrics(Call[MetricsText]):
    """Answer the daemon's figures in Prometheus' text format."""

    method = "daemon.metrics"


class DiskShares(Answer):
    """The bytes that the caller's things take on the disk."""

    capsules: int
    """With their output and checkpoints."""
    images: int
    volumes: int
    caches: int
    """Built steps and copies of host folders, which are kept only for speed."""
    free: int
    """What the disk has left, for all users."""


class GetDiskUsage(Call[DiskShares]):
    """Measure what the caller's capsules, images, volumes and caches take."""

    method = "daemon.diskUsage"
