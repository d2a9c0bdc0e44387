"""The sandbox environment `capsule` for Inspect AI."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import Any, Literal, overload

from inspect_ai import util
from inspect_ai.tool import ToolError
from inspect_ai.util import ExecResult, SandboxEnvironment, SandboxEnvironmentConfigType, SandboxEnvironmentLimits
from pydantic import BaseModel

from .._exit_status import CANNOT_RUN
from ..capsule import AsyncCapsule
from ..client import AsyncClient
from ..wire.errors import CapsuleEnded, InvalidParams, NotFound, Unsupported
from ..wire.settings import Limits, Network
from .common import MOST_INLINE, builtin_errors, execute, streams


class CapsuleConfig(BaseModel, frozen=True, extra="forbid"):
    """The settings of each sample's capsule. A plain string in its place names the image."""

    image: str = "host"
    user: str | None = None
    directory: str | None = None
    allow: tuple[str, ...] = ()
    memory_bytes: int | None = None
    cpus: float | None = None
    address: str | None = None


@contextlib.contextmanager
def _translated(path: str = "", user: str | None = None) -> Iterator[None]:
    """Turn the client's errors in the block into those that Inspect expects."""
    try:
        with builtin_errors(path):
            yield
    except InvalidParams as error:
        # What a model wrote, such as a NUL, is for the model to hear of. It must not end the evaluation.
        raise ToolError(str(error)) from error
    except (NotFound, CapsuleEnded, Unsupported) as error:
        if user is not None and error.field == "user":
            raise util.SandboxUserUnsupportedError(str(error)) from error
        raise util.SandboxUnavailableError(str(error)) from error


@util.sandboxenv(name="capsule")
class CapsuleSandbox(SandboxEnvironment):
    """Gives each sample a capsule, which ends with the evaluation's process at the latest."""

    def __init__(self, client: AsyncClient, capsule: AsyncCapsule) -> None:
        super().__init__()
        self.client = client
        self.capsule = capsule

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Rebuild the settings from an evaluation's log."""
        return CapsuleConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Start a sample's capsule."""
        settings = (
            CapsuleConfig(image=config) if isinstance(config, str) else CapsuleConfig.model_validate(config or {})
        )
        client = AsyncClient(settings.address)
        capsule = await client.start(
            image=settings.image,
            default_user=settings.user,
            directory=settings.directory,
            network=Network("allowlist", list(settings.allow)) if settings.allow else None,
            limits=Limits(settings.memory_bytes, settings.cpus),
            labels={"inspect.task": task_name},
            ends_with_client=True,
        )
        return {"default": cls(client, capsule)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Delete a sample's capsule."""
        for environment in environments.values():
            sandbox = environment.as_type(cls)
            with contextlib.closing(sandbox.client), contextlib.suppress(NotFound):
                await sandbox.capsule.delete()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a program, and return its exit status and output."""
        with _translated():
            status, result = await execute(
                self.capsule,
                cmd,
                timeout,
                stdin=input,
                directory=cwd,
                variables=env or {},
                user=user,
                retain=MOST_INLINE,
            )
            stdout, stderr = await streams(self.capsule, result, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
        if result.timed_out:
            raise util.SandboxTimeoutError(f"it was stopped after {timeout} s", stdout + stderr, reason="command")
        if status == CANNOT_RUN and result.pid is None:
            raise PermissionError(stderr.strip())
        return ExecResult(success=status == 0, returncode=status, stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        """Write a file, making its folders if need be."""
        with _translated(file, user):
            await self.capsule.write_file(file, contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        """Return a file's content, unless it is larger than Inspect allows."""
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _translated(file, user):
            data = await self.capsule.read_file(file, length=limit + 1, user=user)
        if len(data) > limit:
            raise util.OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> util.SandboxConnection:
        """Return the command that opens a shell in the capsule."""
        as_user = ["-u", user] if user else []
        words = ["capsule", "-H", self.client.address, "shell", *as_user, self.capsule.id]
        return util.SandboxConnection(type="capsule", command=shlex.join(words))

    def default_polling_interval(self) -> float:
        """Return the seconds between Inspect's polls, which are cheap here."""
        return 0.2
