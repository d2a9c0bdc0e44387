"""The config file. The manual describes each key."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from capsule_client.wire.base import MIB, Params, Word
from capsule_client.wire.messages import clarify
from capsule_client.wire.quantities import parse_duration, parse_size
from capsule_client.wire.settings import NetworkMode, Policy
from capsule_client.wire.times import TICKS_PER_SECOND, Timespan, format_timespan

# Above the ranges that useradd and systemd-nspawn hand out.
FIRST_CAPSULE_ID = 0x7000_0000
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Memory = Annotated[int, msgspec.Meta(ge=32 * MIB, le=2**62)]


class StartupError(Exception):
    """The daemon cannot start; the message says why and what to do."""


class PerUser(Params):
    """Caps on each caller but root. None stands for a share of the host."""

    capsules: Positive = 1024
    queued_commands: Positive = 20_000
    queued_bytes: Positive = 256 * MIB
    connections: Positive = 256
    requests_in_flight: Positive = 20_000
    memory_bytes: Memory | None = None
    disk_bytes: Positive | None = None


class Retention(Params):
    capsules: Timespan = "7.00:00:00"
    audit: Timespan = "30.00:00:00"
    output_bytes: Positive = 10 * 1024 * MIB


class ProxySettings(Params):
    """A company's proxy. What is left out comes from the usual variables."""

    url: Annotated[str, msgspec.Meta(pattern=r"^http://[^\s\x00]+$")] | None = None
    direct: list[Word] = []
    ca_file: str | None = None


class Config(Params):
    socket: str | None = None
    state_dir: str | None = None
    cgroup: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    first_id: Annotated[int, msgspec.Meta(ge=65536, le=2**31 - 65536)] = FIRST_CAPSULE_ID
    memory_bytes: Memory | None = None
    disk_floor_bytes: Annotated[int, msgspec.Meta(ge=0)] | None = None
    build_cache_bytes: Annotated[int, msgspec.Meta(ge=0)] = 10 * 1024 * MIB
    network_modes: tuple[NetworkMode, ...] = ("none", "allowlist", "full")
    proxy: ProxySettings = msgspec.field(default_factory=ProxySettings)
    policy: Policy = msgspec.field(default_factory=Policy)
    per_user: PerUser = msgspec.field(default_factory=PerUser)
    retention: Retention = msgspec.field(default_factory=Retention)


def _in_plain_units(value: object, key: str = "") -> object:
    """Rewrite the levels, sizes and durations that people type, such as `INFO`, `2G` and `7d`, as `Config` has them."""
    try:
        match value:
            case str() if key == "logLevel":
                return value.lower()
            case str() if key.endswith("Bytes"):
                return parse_size(value)
            # A bare number is refused: it could mean days, and as seconds would have records deleted.
            case str() if key.startswith("retention.") and value.rstrip()[-1:].isalpha():
                return format_timespan(round(parse_duration(value) * TICKS_PER_SECOND))
    except ValueError as error:
        raise msgspec.ValidationError(f"`{key}`: {error}") from None
    if isinstance(value, dict):
        return {name: _in_plain_units(item, f"{key}.{name}" if key else name) for name, item in value.items()}
    return value


def load_config(path: str) -> Config:
    """Read and check a config file."""
    try:
        return msgspec.convert(_in_plain_units(tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))), Config)
    except OSError as error:
        raise StartupError(f"cannot read the config file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, as TOML must be; save it in that encoding") from error
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise StartupError(f"{path}: {clarify(str(error))}") from error
