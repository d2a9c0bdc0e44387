"""The config file."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from capsule_client.wire.base import Params
from capsule_client.wire.settings import Policy

# Above the ranges that useradd and systemd-nspawn hand out.
FIRST_CAPSULE_ID = 0x7000_0000


class StartupError(Exception):
    """The daemon cannot start; the message says why and what to do."""


class Config(Params):
    socket: str | None = None
    state_dir: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # A delegated cgroup v2 folder to keep capsules in, instead of the daemon's own cgroup.
    cgroup: str | None = None
    first_id: Annotated[int, msgspec.Meta(ge=65536, le=2**31 - 65536)] = FIRST_CAPSULE_ID
    policy: Policy = msgspec.field(default_factory=Policy)


def load_config(path: str) -> Config:
    try:
        return msgspec.convert(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")), Config)
    except OSError as error:
        raise StartupError(f"cannot read the config file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, as TOML must be; save it in that encoding") from error
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise StartupError(f"{path}: {error}") from error
