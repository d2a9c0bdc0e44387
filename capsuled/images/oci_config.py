"""An image's settings, as the OCI config writes them."""

from typing import Any

import msgspec
from msgspec import Struct

from capsule_client.wire.images import ImageSettings
from capsule_client.wire.services import Healthcheck

NANOSECONDS = 10**9


class OciHealthcheck(Struct, rename="pascal", omit_defaults=True):
    test: list[str] | None = None
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    start_interval: int = 0
    retries: int = 0


class OciConfig(Struct, rename="pascal", omit_defaults=True):
    env: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    labels: dict[str, str] | None = None
    exposed_ports: dict[str, Any] | None = None
    volumes: dict[str, Any] | None = None
    stop_signal: str | None = None
    healthcheck: OciHealthcheck | None = None
    shell: list[str] | None = None
    on_build: list[str] | None = None


def from_oci(config: OciConfig) -> ImageSettings:
    pairs = (entry.partition("=") for entry in config.env or [])
    health = None
    if (check := config.healthcheck) and check.test:
        times = check.interval, check.timeout, check.start_period, check.start_interval
        interval, timeout, period, early = (min(max(0, each) / NANOSECONDS, 10**9) for each in times)
        health = Healthcheck(check.test, interval, timeout, period, early, min(max(0, check.retries), 10**9))
    return ImageSettings(
        entrypoint=config.entrypoint or [],
        command=config.cmd or [],
        variables={name: value for name, _, value in pairs if name},
        directory=config.working_dir or "",
        user=config.user or "",
        labels=config.labels or {},
        ports=sorted(config.exposed_ports or ()),
        volumes=sorted(config.volumes or ()),
        stop_signal=config.stop_signal or "",
        healthcheck=health,
        shell=config.shell or [],
        on_build=config.on_build or [],
    )


def to_oci(settings: ImageSettings) -> dict[str, Any]:
    health = None
    if check := settings.healthcheck:
        times = check.interval_seconds, check.timeout_seconds, check.start_period_seconds, check.start_interval_seconds
        interval, timeout, period, early = (round(each * NANOSECONDS) for each in times)
        health = OciHealthcheck(check.test, interval, timeout, period, early, check.retries)
    config = OciConfig(
        env=[f"{name}={value}" for name, value in settings.variables.items()],
        working_dir=settings.directory,
        user=settings.user,
        entrypoint=settings.entrypoint,
        cmd=settings.command,
        labels=settings.labels,
        exposed_ports={port: {} for port in settings.ports},
        volumes={path: {} for path in settings.volumes},
        stop_signal=settings.stop_signal,
        healthcheck=health,
        shell=settings.shell,
        on_build=settings.on_build,
    )
    return {name: value for name, value in msgspec.to_builtins(config).items() if value}
