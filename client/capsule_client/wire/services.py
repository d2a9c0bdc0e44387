"""The parts of a start request that make a capsule act as a container does."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .base import Answer, Count, Params, Text, Word

Seconds = Annotated[float, Meta(ge=0, le=10**9)]
ResourceName = Literal[
    "as", "core", "cpu", "data", "fsize", "memlock", "msgqueue", "nice", "nofile", "nproc", "rss", "rtprio", "rttime",
    "sigpending", "stack",
]  # fmt: skip


class Healthcheck(Struct, rename="camel", forbid_unknown_fields=True):
    """How to tell whether a service works. A time or a count of 0 means the default."""

    test: Annotated[list[Text], Meta(min_length=1)]
    """`NONE`; or `CMD` and a program with its arguments; or `CMD-SHELL` and shell text."""
    interval_seconds: Seconds = 0
    """The time before each check; by default, 30."""
    timeout_seconds: Seconds = 0
    """How long a check may take; by default, 30."""
    start_period_seconds: Seconds = 0
    """How long after the start a failure does not count, unless a check has passed."""
    start_interval_seconds: Seconds = 0
    """The time before each check within that period; by default, 5."""
    retries: Count = 0
    """How many checks in a row must fail for it to be unhealthy; by default, 3."""


class Service(Params):
    """A capsule's main process. Its output is the capsule's log, and the capsule ends when it has ended for good."""

    command: Annotated[list[Text], Meta(min_length=1)]
    """The program and its arguments."""
    restart: Literal["no", "onFailure", "always"] = "no"
    """When to start it again, after a pause that doubles from 0.1 s to a minute."""
    most_restarts: Count | None = None
    """How often to start it again; by default, with no end."""
    healthcheck: Healthcheck | None = None
    """What to run, and how often, to tell whether it works."""
    stop_signal: Word = "SIGTERM"
    """The signal with which `capsuleRuns.stopService` asks it to end."""
    stop_grace_ms: Count = 10_000
    """How long it then has before it is killed."""
    input: bool = False
    """Keep its standard input open."""
    interactive: bool = False
    """Run it on a terminal."""
    held: bool = False
    """Start it only at `capsuleRuns.startService`, so that files can be put in place first."""


class ServiceStatus(Answer):
    """How a capsule's main process is doing."""

    command_ids: list[str] = []
    """The commands as which it has run, the newest last; at most 100."""
    restarts: int = 0
    exit_status: int | None = None
    """As a shell would give it, once it has ended for good."""
    health: Literal["starting", "healthy", "unhealthy"] | None = None
    """Null if it has no health check."""
    health_output: str = ""
    """The end of what the last failed check printed."""
    held: bool = False
    """Whether it is waiting for `capsuleRuns.startService`."""


class Tmpfs(Params):
    """A folder in memory, which counts against the capsule's limit on that."""

    target: Word
    """Where it appears in the capsule."""
    size_bytes: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    """The most that it holds."""
    mode: Annotated[int, Meta(ge=0, le=0o7777)] = 0o1777
    """The permissions of its top."""


class Ulimit(Params):
    """A limit on each process, as `ulimit` sets it. -1 is none. Neither goes above the daemon's own hard limit."""

    name: ResourceName
    """Which one."""
    soft: Annotated[int, Meta(ge=-1, le=2**62)]
    """The limit in force."""
    hard: Annotated[int, Meta(ge=-1, le=2**62)]
    """How far a process may raise it."""
