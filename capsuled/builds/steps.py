"""What a Dockerfile comes to once its variables are expanded: stages, and the steps that change their files."""

import dataclasses
from typing import Literal, NamedTuple

from capsule_client.wire.images import ImageSettings

from ..images.catalog import Image
from ..link.build_messages import Placement, Selection


class Download(NamedTuple):
    """A file that `ADD` fetches."""

    url: str
    checksum: str
    # What the file is called in the image.
    name: str


# Where files are read from. None is the context.
type Origin = Stage | Image | Download | None


class StepMount(NamedTuple):
    """A mount of one `RUN`."""

    kind: Literal["bind", "cache", "secret", "tmpfs"]
    # Empty for a secret that is only a variable.
    target: str
    # The path within `origin`, or the id of a cache or a secret.
    source: str = ""
    origin: Origin = None
    is_writable: bool = True
    variable: str = ""
    # The mode, uid and gid.
    attributes: tuple[int, int, int] = (0o755, 0, 0)
    size: int = 0


class RunCommand(NamedTuple):
    argv: list[str]
    variables: dict[str, str]
    user: str
    directory: str
    mounts: list[StepMount]
    is_offline: bool
    # A here-document with a `#!` line. Its path goes at the end of `argv`.
    script: str | None = None


class CopyFiles(NamedTuple):
    origin: Origin
    selection: Selection
    placement: Placement


class MakeDirectory(NamedTuple):
    path: str
    user: str


type Action = RunCommand | CopyFiles | MakeDirectory


class BuildStep(NamedTuple):
    line: int
    text: str
    action: Action


@dataclasses.dataclass(eq=False)
class Stage:
    name: str
    # None is `scratch`.
    base: Stage | Image | None
    settings: ImageSettings
    # The arguments and variables that are in force at its end.
    scope: dict[str, str]
    steps: list[BuildStep] = dataclasses.field(default_factory=list)
