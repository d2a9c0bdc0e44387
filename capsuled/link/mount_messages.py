"""What mounts, and the `full` network, ask of helpers. Paths are relative to the state folder."""

from typing import Literal, TypedDict

from .file_messages import Enter
from .helper_messages import CallerIds, OnDisks
from .ops import IdRows, Op


class ForAccount(TypedDict):
    """Says who is to own a mount's files."""

    ids: IdRows
    # The uid and gid of the capsule's default user.
    account: tuple[int, int]


class MakeVolume(ForAccount):
    """The folder of a new volume."""

    volume: str
    # The layers of an image, and the path in it whose content the volume starts with.
    model: tuple[list[str], str] | None


class BuildMount(ForAccount, OnDisks):
    """What to mount, how, and with whose rights."""

    # Either something in the state folder, such as a volume, or a path on the host.
    stored: str | None
    path: str | None
    mode: Literal["readOnly", "readWrite", "overlay"]
    as_host_root: bool
    caller: CallerIds
    # Paths on the host that the mount must not show.
    hidden: list[str]
    # More of those, relative to its top.
    covers: list[str]
    # Where an overlay keeps its changes.
    folder: str


class MakeTmpfs(TypedDict):
    """A folder in memory, which is to be the capsule's root's."""

    ids: IdRows
    mode: int
    size: int | None


class StartPasta(Enter):
    """The capsule to give the `full` network, and the paths of `pasta` and `nft`."""

    # The init's, whose pidfd comes with the request.
    pid: int
    programs: dict[str, str]


MAKE_VOLUME = Op[MakeVolume, None]("mounting.make_volume")
# Replies with a detached mount.
BUILD_MOUNT = Op[BuildMount, None]("mounting.build")
MAKE_TMPFS = Op[MakeTmpfs, None]("mounting.make_tmpfs")
START_PASTA = Op[StartPasta, None]("pasta.start")
