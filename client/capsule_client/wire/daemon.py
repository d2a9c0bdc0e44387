"""The methods about the daemon itself."""

from typing import Any

from .base import Answer, Call


class DaemonInfo(Answer):
    version: str
    pid: int
    rootless: bool
    # Whether this daemon, on this host, has each feature.
    features: dict[str, bool]
    # For each feature that it lacks, how to get it.
    remedies: dict[str, str]


class Info(Call[DaemonInfo]):
    """Answer the daemon's version and what it can do on this host."""

    method = "daemon.info"


class Discover(Call[dict[str, Any]]):
    """Answer the OpenRPC document."""

    method = "rpc.discover"


class MetricsText(Answer):
    text: str


class Metrics(Call[MetricsText]):
    """Answer the daemon's figures in Prometheus' text format."""

    method = "daemon.metrics"
