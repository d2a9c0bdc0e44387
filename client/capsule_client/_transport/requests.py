"""Builds the protocol's requests from the arguments that the client's methods take."""

import os
import uuid
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import msgspec

from ..options import CommandLine, Duration, StartOptions
from ..wire.capsules import Start
from ..wire.commands import Run
from ..wire.errors import InvalidParams
from ..wire.images import LOCAL_KINDS
from ..wire.settings import CapsuleProcessCommandInput, Mount
from ..wire.times import TICKS_PER_SECOND, format_timespan


def new_id() -> str:
    """Make the `id` of a request that creates something, so that sending it twice creates only one."""
    return str(uuid.uuid4())


def timespan(duration: Duration | None) -> str | None:
    """Write seconds or a `timedelta` as the protocol's timespan. A string is taken to be one already."""
    if duration is None or isinstance(duration, str):
        return duration
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not 0 <= seconds < 10**11:
        raise InvalidParams(f"{duration!r} is not a duration")
    return format_timespan(round(seconds * TICKS_PER_SECOND))


def listed[T](name: str, items: Iterable[T]) -> list[T]:
    """Make a list of the argument `name`. A string is refused, since it would become a list of characters."""
    if isinstance(items, str):
        raise InvalidParams(f"`{name}` takes a list, such as [{items[:100]!r}]")
    return [*items]


def absolute(mount: Mount) -> Mount:
    """Make a mount's host path absolute, since the daemon does not share our working directory."""
    if not isinstance(mount, Mount) or mount.host_path is None:
        return mount
    return msgspec.structs.replace(mount, host_path=os.path.abspath(mount.host_path))


def absolute_source(source: str) -> str:
    """Make the path in an image's source absolute."""
    kind, _, path = source.partition(":")
    if kind in LOCAL_KINDS:
        return f"{kind}:{os.path.join(os.getcwd(), os.path.expanduser(path))}"
    return source if source.startswith("docker://") else os.path.abspath(source)


def start_call(options: StartOptions) -> Start:
    """Build the request for `start` from its keyword arguments."""
    fields: dict[str, Any] = {"id": new_id(), **options}
    fields["virtual_file_system_mounts"] = [absolute(mount) for mount in listed("mounts", fields.pop("mounts", []))]
    commands = listed("commands", fields.get("commands", []))
    fields["commands"] = [CapsuleProcessCommandInput(item) if isinstance(item, str) else item for item in commands]
    for name in ("maximum_duration", "idle_timeout"):
        fields[name] = timespan(fields.get(name))
    return Start(**fields)


def run_call(capsule_id: str, command: CommandLine, fields: dict[str, Any]) -> Run:
    """Build the request for `run` or `spawn`, giving it an id if it has none."""
    fields["id"] = fields.get("id") or new_id()
    if isinstance(command, str):
        return Run(capsule_id, command=command, **fields)
    if not command:
        raise InvalidParams("the command is an empty list")
    program, *arguments = (os.fspath(word) for word in command)
    return Run(capsule_id, program, arguments, **fields)
