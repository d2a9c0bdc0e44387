"""What the daemon asks of a capsule's init.

An init outlives its daemon, so a new daemon meets old inits. The name and the fields of a request therefore never
change. Something new takes a new request, which an init lists in its greeting if it has it.
"""

from typing import Any, Literal, TypedDict

from .ops import NoFields, Op

StopReason = Literal["deadline", "cancelled", "outputLimit", "capsuleEnded"]

# What an init that lists nothing can do: those of version 0.1.0.
FIRST_OPS = frozenset(
    """
    attach attached claim detach directory drop evict forget hold interpose listen mask pause pid prepare proxy release
    resize resume secret secrets shutdown signal socket spawn stop unlisten variables write
    """.split()
)


class PrepareUser(TypedDict):
    """The capsule's default user, and what to make ready for it."""

    user: str
    # To make for that user.
    directory: str | None
    # Whether to go through a spawn now, so that the first real one is quick.
    warm: bool


class Claim(TypedDict):
    """The working directory and the variables of a capsule's commands."""

    directory: str
    variables: dict[str, str]


class NetworkVariables(TypedDict):
    """The variables that a capsule's network needs its commands to have."""

    variables: dict[str, str]


class Hosts(TypedDict):
    """The capsule's host name, and the addresses of other names."""

    name: str
    others: dict[str, str]


class Ulimits(TypedDict):
    """The soft and the hard limit for commands, by a name such as `nofile`. -1 is none."""

    limits: dict[str, tuple[int, int]]


class ByKey(TypedDict):
    """Names held descriptors or a mount, by a key that the daemon chose."""

    key: str


class ByName(TypedDict):
    """Names a mount, a secret or a file."""

    name: str


class ByCommand(TypedDict):
    """Names a command."""

    id: str


class Release(TypedDict):
    """The commands that the init may forget."""

    # The ids of commands whose results are stored.
    release: list[str]


class Spawn(ByCommand, Release):
    """A command to start."""

    # Either a program with its arguments, or shell text.
    argv: list[str] | None
    text: str | None
    user: str | None
    deny_root: bool
    directory: str | None
    variables: dict[str, str]
    # Whether the packet's bytes are its input, and whether more may be written later.
    stdin: bool
    input: bool
    # Rows and columns.
    terminal: tuple[int, int] | None
    shell: str | None
    # Seconds between SIGTERM and SIGKILL.
    grace: float
    kill_leftovers: bool
    # Whether its output passes through the init, to have secrets masked.
    masked: bool
    # Whether it runs in the network namespace of package operations.
    apart: bool


class WriteInput(ByCommand):
    """Names the command whose input gets the packet's bytes. `write_id` tells a repeated write from a new one."""

    close: bool
    write_id: str | None


class ResizeTerminal(ByCommand):
    """A new size for a command's terminal."""

    rows: int
    columns: int


class SendSignal(ByCommand):
    """A signal for a command's process group."""

    number: int


class StopCommand(ByCommand):
    """Names a command to stop, with all of its processes."""

    # None stops only what a command that has ended left behind.
    reason: StopReason | None


class Shutdown(TypedDict):
    """Says how to stop all of the capsule's processes."""

    # Seconds between SIGTERM and SIGKILL, or None for SIGKILL at once.
    grace: float | None


class Evict(TypedDict):
    """Names a user whose processes are to be killed."""

    user: str


class AttachMount(TypedDict):
    """Says where to attach a mount, and under what name."""

    name: str
    target: str
    # Tells a repeated request from a new mount under the same name.
    key: str
    # The daemon's own record of the mount, which `FIND_MOUNT` gives back.
    note: Any


class MakeHome(TypedDict):
    """The path of a home folder."""

    path: str


class AddSecret(ByName):
    """Says who may read a secret, which variable holds it, and whether to mask it in output."""

    user: str | None
    variable: str | None
    redact: bool


class Listen(TypedDict):
    """Says which of a capsule's two network namespaces is meant."""

    # Whether in the network namespace of package operations.
    apart: bool


class MakeSocket(TypedDict):
    """The address family of a new TCP socket."""

    family: int


# Choose the default user. Replies with its uid and gid.
PREPARE = Op[PrepareUser, tuple[int, int]]("prepare")
# Become a capsule. An init that was never claimed ends with its daemon.
CLAIM = Op[Claim, None]("claim")
MAKE_DIRECTORY = Op[NoFields, None]("directory")
GET_VARIABLES = Op[NoFields, dict[str, str]]("variables")
SET_NETWORK_VARIABLES = Op[NetworkVariables, None]("proxy")
SET_HOSTS = Op[Hosts, None]("hosts")
SET_ULIMITS = Op[Ulimits, None]("ulimits")
# Make the packet's bytes a file that every user can read, in the folder `PROVIDED`.
PROVIDE_FILE = Op[ByName, None]("provide")
# Keep the packet's descriptors for the next daemon, or close them. Neither replies.
HOLD = Op[ByKey, None]("hold")
DROP = Op[ByKey, None]("drop")

# Takes both ends of a pipe for stdout and of one for stderr. There is no reply, but an `ended` event in the end.
SPAWN = Op[Spawn, None]("spawn")
# Asks for a `started` event.
TELL_PID = Op[ByCommand, None]("pid")
# Replies once the command has taken the packet's bytes.
WRITE = Op[WriteInput, None]("write")
RESIZE = Op[ResizeTerminal, None]("resize")
SIGNAL = Op[SendSignal, None]("signal")
# Mask a running command's output from now on, into new pipes that come as for `SPAWN`.
START_MASKING = Op[ByCommand, None]("interpose")
# These three reply once the processes are gone: a command's, all, and a user's.
STOP = Op[StopCommand, None]("stop")
SHUT_DOWN = Op[Shutdown, None]("shutdown")
EVICT = Op[Evict, None]("evict")
RELEASE = Op[Release, None]("release")
# Stop all processes with SIGSTOP, and let them go on.
PAUSE = Op[NoFields, None]("pause")
# Go on, as after `PAUSE`, only at `RESUME`, and not when the daemon has gone.
STAY_PAUSED = Op[NoFields, None]("stayPaused")
RESUME = Op[NoFields, None]("resume")
# The state of the named shells, as the bytes of the reply and of the request. Only inits read them.
GET_SHELLS = Op[NoFields, None]("shells")
SET_SHELLS = Op[NoFields, None]("setShells")

# Takes a detached mount.
ATTACH = Op[AttachMount, None]("attach")
DETACH = Op[ByName, None]("detach")
FIND_MOUNT = Op[ByKey, Any]("attached")
# Replies with a descriptor of the mount.
OPEN_MOUNT = Op[ByName, None]("openMount")
# Give the default user a home folder.
MAKE_HOME = Op[MakeHome, None]("home")
# The packet's bytes are the value.
ADD_SECRET = Op[AddSecret, None]("secret")
REMOVE_SECRET = Op[ByName, None]("forget")
# Replies with the mounted values in hex, and as its bytes the lines that are masked.
GET_SECRETS = Op[NoFields, dict[str, str]]("secrets")
# Mask the lines of the packet's bytes.
MASK = Op[NoFields, None]("mask")

# Replies with a socket that listens at `PROXY`. It is the one way to a socket of the namespace of package operations.
LISTEN = Op[Listen, None]("listen")
UNLISTEN = Op[Listen, None]("unlisten")
# Replies with a new socket of the capsule's network namespace.
MAKE_SOCKET = Op[MakeSocket, None]("socket")
