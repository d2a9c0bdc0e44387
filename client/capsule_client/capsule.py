"""A handle on one capsule."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from ._change_methods import ChangeMethods
from ._checkpoint_methods import CheckpointMethods
from ._file_methods import FileMethods
from ._operation_methods import OperationMethods
from ._transport.foreground import ForegroundRun
from ._transport.paging import collect
from ._transport.requests import listed, new_id, run_call, timespan
from ._transport.session import Exchange, Session
from .command import AsyncCommand
from .options import CommandLine, Duration, RunOptions, SpawnOptions
from .wire import capsules, commands, images, network, operations
from .wire.errors import CapsuleEnded, NotFound
from .wire.results import AuditEntry, CapsuleProcessCommand, Connections, RunResult
from .wire.settings import Limits, Network, Policy


class AsyncCapsule(FileMethods, ChangeMethods, CheckpointMethods, OperationMethods):
    """A handle on one capsule, for running commands in it and working with its files.

    Leaving its `with` block terminates the capsule, and keeps its records and files until `delete`. In the file
    methods, a relative path starts at the capsule's directory, and `user` is whose rights to use, by default the
    default user's.
    """

    def __init__(self, session: Session, id: str) -> None:
        self._session = session
        self.id = id

    def __repr__(self) -> str:
        return f"<capsule {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and not issubclass(kind, Exception):
            await self._session.clean_up(lambda session: AsyncCapsule(session, self.id).terminate())
            return
        with self._session.io.shielded(), contextlib.suppress(NotFound):
            await self.terminate()

    async def run(self, command: CommandLine, **options: Unpack[RunOptions]) -> RunResult:
        """Run a command to its end, and return its result. A string is shell text, and a list is a program's argv.

        A non-zero exit raises `CommandFailed` only if `check` is set. A deadline raises `DeadlineExceeded`. Whatever
        interrupts the call also cancels the command.
        """
        return await ForegroundRun(self._session, self.id, command, options).run()

    async def spawn(self, command: CommandLine, **options: Unpack[SpawnOptions]) -> AsyncCommand:
        """Start a command in the background, and return a handle on it. With `input=True` it can be written to."""
        fields: dict[str, Any] = {**options, "wait_ms": 0}
        call = run_call(self.id, command, fields)
        if "id" in options:
            # The caller can find the command again, so an interruption need not cancel it.
            result = await self._session.call(call)
        else:
            result = await self._session.queue(call, fields["id"])
        return AsyncCommand(self._session, result.command_id)

    async def exec(
        self,
        command: str,
        arguments: Sequence[str] = (),
        *,
        run_as_user: str | None = None,
        maximum_duration: Duration | None = None,
        is_async: bool = False,
    ) -> CapsuleProcessCommand:
        """Add shell text to the queue, and return its entry at once. `get_command` waits for its end."""
        words = listed("arguments", arguments)
        id = new_id()
        limit = timespan(maximum_duration)
        call = operations.Exec(self.id, command, words, run_as_user, is_async, id=id, maximum_duration=limit)
        return await self._session.queue(call, id)

    async def wait_for_service(
        self, until: Literal["started", "healthy", "ended"] = "healthy"
    ) -> capsules.CapsuleProcess:
        """Wait until the main process has come this far or the capsule has ended, and describe the capsule."""
        return await self._session.call(capsules.WaitForService(self.id, until))

    async def stop_service(self, grace_seconds: float | None = None) -> capsules.CapsuleProcess:
        """Send the main process its stop signal, and end the capsule once that has ended or the grace is over."""
        grace_ms = None if grace_seconds is None else round(grace_seconds * 1000)
        return await self._session.call(capsules.StopService(self.id, grace_ms))

    async def set_network(self, setting: Network) -> None:
        """Change the allowlist or the private networks. Connections no longer allowed are cut."""
        await self._session.call(network.SetNetwork(self.id, setting))

    async def connection_problems(self, seconds: float) -> list[Connections]:
        """List the connections that were refused or failed in the last so many seconds."""
        return (await self._session.call(network.GetConnectionProblems(self.id, math.ceil(seconds * 1000)))).connections

    async def forward_port(self, port: int, host_port: int | None = None) -> network.Address:
        """Forward a loopback port of the host to `port` in the capsule, and return the host's address.

        A free port is chosen unless you give `host_port`. It stays open until the capsule ends.
        """
        return await self._session.call(network.ForwardPort(self.id, port, host_port))

    async def snapshot(self, name: str) -> images.ImageInfo:
        """Save the capsule's files as an image with this name. The capsule is paused during the copy."""
        return await self._session.call(images.Snapshot(self.id, name, new_id()))

    async def fork(self, count: int = 1, *, checkpoint: str | None = None) -> list[AsyncCapsule]:
        """Start `count` new capsules with this one's settings and mounts, and with its files or a checkpoint's."""
        call = images.Fork(self.id, count, new_id(), checkpoint)

        async def delete(session: Session) -> None:
            for fork in (await session.call(call)).items:
                await session.remove(capsules.Delete(fork.id))

        forks = await Exchange(self._session, call).complete(lambda: self._session.clean_up(delete, may_be_slow=True))
        return [AsyncCapsule(self._session, fork.id) for fork in forks.items]

    async def stats(self) -> capsules.Stats:
        """Return the CPU time, memory and disk that the capsule uses, and its processes."""
        return await self._session.call(capsules.GetStats(self.id))

    def command(self, id: str) -> AsyncCommand:
        """Return a handle on a command, given its id or the start of its id. Nothing is sent yet."""
        return AsyncCommand(self._session, id)

    async def history(self) -> list[CapsuleProcessCommand]:
        """List every command and operation in the capsule's queue, oldest first."""
        return await collect(self._session, commands.ListCommands(self.id))

    async def audit(self) -> list[AuditEntry]:
        """List who asked for each command and operation. This works even after the capsule is deleted."""
        return await collect(self._session, commands.ListAudit(self.id))

    async def get(self) -> capsules.CapsuleProcess:
        """Return the capsule's status and settings, with the newest 100 entries of its queue."""
        return await self._session.call(capsules.Get(self.id))

    async def wait(self, wait_ms: int | None = None) -> capsules.CapsuleProcess:
        """Wait until the capsule has ended, or for at most `wait_ms`, and return what `get` does."""
        return await self._session.call(capsules.WaitCapsule(self.id, wait_ms))

    async def terminate(self, *, drain: bool = False) -> None:
        """End the capsule and wait until it has ended. Its processes get SIGTERM, then SIGKILL.

        With `drain`, what is already queued runs first. The records and files stay until `delete`.
        """
        with contextlib.suppress(CapsuleEnded):
            entry = await self._session.call(operations.Terminate(self.id, drain, id=new_id()))
            if (await self.get_command(entry.id)).status == "AbortedOnTermination":
                await self.wait()

    async def pause(self) -> None:
        """Hold the capsule's processes still until `resume`. New commands wait, and no deadline comes nearer."""
        await self._session.call(capsules.Pause(self.id))

    async def resume(
        self,
        *,
        variables: Mapping[str, str] | None = None,
        network: Network | None = None,
        limits: Limits | None = None,
        policy: Policy | None = None,
        keep_mounts: Sequence[str] | None = None,
        forget_variables: bool = False,
    ) -> None:
        """Let a paused capsule go on, or start an ended one again on its files, perhaps with other settings.

        An ended one needs the variables that it had, unless they were stored or you `forget_variables`. With
        `keep_mounts`, all other mounts are unmounted.
        """
        kept = None if keep_mounts is None else listed("keep_mounts", keep_mounts)
        given = dict(variables or {})
        await self._session.call(capsules.Resume(self.id, given, network, limits, policy, kept, forget_variables))

    async def kill(self) -> None:
        """End the capsule at once, with SIGKILL. The records and files stay until `delete`."""
        await self._session.call(capsules.Kill(self.id))

    async def delete(self) -> None:
        """Kill the capsule if it is live, and remove its records, output and files."""
        await self._session.remove(capsules.Delete(self.id))
