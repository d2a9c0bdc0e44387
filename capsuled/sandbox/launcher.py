"""Starting the launcher, replacing it when it dies, and asking it for processes."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import structlog
import trio

import capsule_client
from capsule_client.wire.descriptors import closing
from capsule_client.wire.errors import RpcError, StartFailed

from ..base.concurrency import Tasks
from ..link import launcher_messages as messages
from ..link.failures import Failure, explain
from ..link.helper_messages import DELETE_FOLDERS, Disks
from ..link.ops import Op
from ..linux.descriptors import pidfd_send_signal
from ..linux.mountinfo import filesystem_of
from .channel import Channel, LinkClosed, Response, socket_pair
from .ids import Ids

log = structlog.get_logger()
UNFIT_FILESYSTEMS = {"overlay": "overlayfs", "nfs": "NFS", "nfs4": "NFS", "cifs": "SMB", "ecryptfs": "eCryptfs"}

# A setting that forbids user namespaces, its forbidding value, and the remedy.
RESTRICTIONS = [
    ("user/max_user_namespaces", "0", "run `sysctl user.max_user_namespaces=15000` as root"),
    ("kernel/unprivileged_userns_clone", "0", "run `sysctl kernel.unprivileged_userns_clone=1` as root"),
    ("kernel/apparmor_restrict_unprivileged_userns", "1", "load systemd/capsuled.apparmor, or use the system service"),
]


def refusal(cause: str) -> StartFailed:
    """Build the error for a sandbox that could not be made, with the likeliest remedy."""
    for setting, forbidding, remedy in RESTRICTIONS:
        with contextlib.suppress(OSError):
            if Path("/proc/sys", setting).read_text().strip() == forbidding:
                return StartFailed(f"cannot make a sandbox: {cause}. This host restricts user namespaces: {remedy}")
    return StartFailed(
        f"cannot make a sandbox: {cause}. It takes Linux 5.19 or later, user namespaces and a state folder on a local"
        " filesystem such as ext4, xfs or btrfs; in a container, also --privileged and a volume for that folder"
    )


def _check_state_folder(state: str) -> None:
    """Refuse a filesystem that cannot hold the upper layers of overlays."""
    with closing(os.open(state, os.O_PATH)) as fd:
        kind = filesystem_of(fd)
    if kind in UNFIT_FILESYSTEMS:
        raise StartFailed(
            f"cannot make a sandbox: the state folder {state} is on {UNFIT_FILESYSTEMS[kind]}, which cannot hold a"
            " capsule's files. Put it on a local filesystem such as ext4, xfs or btrfs, with --state-dir or"
            " XDG_STATE_HOME; in a container, mount a volume there"
        )


def python_argv(module: str) -> list[str]:
    """Return the command line that calls a module's `main` with a descriptor, whose number is to be added."""
    roots = [str(Path(file).parents[depth]) for file, depth in ((__file__, 2), (capsule_client.__file__, 1))]
    paths = [*roots, *filter(os.path.isabs, sys.path)]
    code = f"import sys; sys.path += {paths!r}; from {module} import main; main(int(sys.argv[1]))"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code]


def _argv(module: str, fd: int) -> list[str]:
    return [*python_argv(f"capsuled.workers.launcher.{module}"), str(fd)]


def _environment() -> dict[str, str]:
    # Symbols that are bound on first use would be bound again in every fork.
    return {"LD_BIND_NOW": "1"} | {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}


def kill(pidfd: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        pidfd_send_signal(pidfd, signal.SIGKILL)


class Helper:
    """A fork of the launcher that serves one piece of work."""

    def __init__(self, channel: Channel, pidfd: int) -> None:
        self.channel = channel
        self._pidfd = pidfd
        self.call = channel.call

    def kill(self) -> None:
        if not self.channel.closed:
            self.channel.close()
            kill(self._pidfd)

    async def aclose(self) -> None:
        """Kill it, and wait until it is gone."""
        self.channel.close()
        kill(self._pidfd)
        with trio.CancelScope(shield=True):
            await trio.lowlevel.wait_readable(self._pidfd)
        os.close(self._pidfd)


class Launcher:
    """The daemon's client of the launcher process, which it starts on first use."""

    def __init__(self, tasks: Tasks, ids: Ids, state: str, host_parts: dict[str, str], namespace: int | None) -> None:
        self._tasks = tasks
        self._ids = ids
        self._settings: messages.LauncherSettings = {
            "state": state,
            "host_parts": host_parts,
            "ids": ids.rows(0),
            "rootless": ids.rootless,
        }
        # Without root, every launcher has this one user namespace: from another, no helper could enter older capsules.
        self._namespace = namespace
        self._channel: Channel | None = None
        self._starting = trio.Lock()

    async def connect(self) -> Channel:
        if self._channel is None or self._channel.closed:
            async with self._starting:
                if self._channel is None or self._channel.closed:
                    self._channel = await self._start()
        return self._channel

    async def _start(self) -> Channel:
        _check_state_folder(self._settings["state"])
        ours, theirs = socket_pair()
        channel = Channel(self._tasks.watcher, ours, "the launcher")
        try:
            with theirs:
                fd = theirs.fileno()
                process = await trio.lowlevel.open_process(
                    _argv("boot", fd),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[fd],
                    env=_environment(),
                    start_new_session=True,
                )
            self._tasks.start(self._reap, process)
            await self._enter_namespaces(channel, process.pid)
            await channel.call(messages.RESTART, {"argv": _argv("server", fd)})
            await channel.call(messages.PREPARE, self._settings)
        except BaseException as error:
            channel.close()
            if isinstance(error, RpcError | OSError | Failure):
                raise refusal(str(error) if isinstance(error, RpcError) else explain(error)) from error
            raise
        return channel

    async def _enter_namespaces(self, channel: Channel, pid: int) -> None:
        if self._namespace is not None:
            await channel.call(messages.UNSHARE, {"new_user": False}, fds=[self._namespace])
            return
        await channel.call(messages.UNSHARE, {"new_user": self._ids.rootless})
        await self._ids.map_launcher(pid)
        if self._ids.rootless:
            self._namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)

    @staticmethod
    async def _reap(process: trio.Process) -> None:
        log.warning("the launcher ended; the next start replaces it", status=await process.wait())

    async def fork[Fields: Mapping[str, object]](
        self, op: Op[Fields, int], fields: Fields, fds: Sequence[int]
    ) -> tuple[int, int]:
        """Have the launcher start a process, and return its pid and a pidfd."""
        with trio.CancelScope(shield=True):
            response = await (await self.connect()).call(op, fields, fds=fds)
        return response.value, response.fds[0]

    async def open_helper(self) -> Helper:
        try:
            return await self._open_helper()
        except LinkClosed:
            # The launcher had died, and we had not yet seen it.
            return await self._open_helper()

    async def _open_helper(self) -> Helper:
        ours, theirs = socket_pair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            _, pidfd = await self.fork(messages.START_HELPER, {}, [theirs.fileno()])
            on_failure.pop_all()
        return Helper(Channel(self._tasks.watcher, ours, "a helper process"), pidfd)

    @contextlib.asynccontextmanager
    async def helper(self) -> AsyncIterator[Helper]:
        """Provide a new helper for the block, and kill it afterwards."""
        async with contextlib.aclosing(await self.open_helper()) as helper:
            yield helper

    async def ask[Fields: Mapping[str, object], Result](
        self, op: Op[Fields, Result], fields: Fields
    ) -> Response[Result]:
        """Have a new helper serve one request."""
        async with self.helper() as helper:
            return await helper.call(op, fields)

    async def delete_folders(self, paths: list[str], disks: Disks = ()) -> None:
        await self.ask(DELETE_FOLDERS, {"paths": paths, "disks": disks})
