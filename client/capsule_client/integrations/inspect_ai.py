"""The sandbox environment `capsule` for Inspect AI."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, overload

from inspect_ai import util
from inspect_ai.tool import ToolError
from inspect_ai.util import ExecResult, SandboxEnvironment, SandboxEnvironmentConfigType, SandboxEnvironmentLimits
from pydantic import BaseModel

from .._exit_status import CANNOT_RUN
from ..capsule import AsyncCapsule
from ..client import AsyncClient
from ..compose import AsyncStack, Project, load_project
from ..compose.reading import read_text
from ..compose.support import check_support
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


def _is_for_docker(config: SandboxEnvironmentConfigType | None) -> bool:
    """Say whether a config is a Dockerfile or a compose file, or what one holds. Any other string names an image."""
    if isinstance(config, str):
        return util.is_dockerfile(config) or config.endswith((".yaml", ".yml"))
    return isinstance(config, util.ComposeConfig)


def _project(task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]) -> Project:
    """Read a task's services. A Dockerfile alone is one service that has no network, as in Inspect's own provider."""
    variables = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
    source: Any = config
    if isinstance(config, BaseModel):
        source = config.model_dump(mode="json", by_alias=True, exclude_none=True)
    elif util.is_dockerfile(source):
        folder, name = os.path.split(os.path.abspath(source).replace("$", "$$"))
        build = {"context": folder, "dockerfile": name}
        source = {"services": {"default": {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}}}
    return load_project(source, name=task_name, variables={**os.environ, **variables})


def _default_service(project: Project) -> str:
    marked = [name for name, service in project.services.items() if service.get("x-default")]
    if not marked and "default" not in project.services:
        raise InvalidParams("the compose file needs a service named `default`, or one with `x-default: true`")
    return marked[-1] if marked else "default"


@util.sandboxenv(name="capsule")
class CapsuleSandbox(SandboxEnvironment):
    """Gives each sample a capsule, or one for each service. They end with the evaluation's process at the latest."""

    # The images that have been built since a task last started. An older one may be of other files.
    _built: ClassVar[set[str]] = set()

    def __init__(self, client: AsyncClient, capsule: AsyncCapsule, stack: AsyncStack | None = None) -> None:
        super().__init__()
        self.client = client
        self.capsule = capsule
        self.stack = stack

    @classmethod
    def config_files(cls) -> list[str]:
        """Return the names of the files that are found beside a task, as for Docker."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Rebuild the settings from an evaluation's log."""
        return util.ComposeConfig(**config) if "services" in config else CapsuleConfig(**config)

    @classmethod
    async def _build(cls, stack: AsyncStack) -> None:
        names = {name: stack.images.name_of(name) for name, each in stack.project.services.items() if "build" in each}
        if stale := [name for name, image in names.items() if image not in cls._built]:
            await stack.build(stale)
            cls._built.update(names.values())

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Refuse what cannot be honoured, and build or pull the images once for all samples."""
        cls._built.clear()
        # What depends on a sample's metadata is left to that sample.
        if _is_for_docker(config) and "SAMPLE_METADATA_" not in (
            read_text(config) if isinstance(config, str) else repr(config)
        ):
            async with AsyncClient() as client:
                stack = AsyncStack(client, project := _project(task_name, config, {}), copy=True)
                _default_service(project)
                check_support(project, list(project.services))
                await cls._build(stack)
                await stack.images.prepare(list(project.services), "missing", None)

    @classmethod
    async def _start_stack(cls, project: Project, task_name: str) -> dict[str, SandboxEnvironment]:
        first = _default_service(project)
        with contextlib.ExitStack() as on_failure:
            client = on_failure.enter_context(contextlib.closing(AsyncClient()))
            stack = AsyncStack(client, project, copy=True, labels={"inspect.task": task_name})
            await cls._build(stack)
            await stack.up(wait=True)
            on_failure.pop_all()
        return {
            name: cls(client, await stack.service(name), stack) for name in dict.fromkeys([first, *project.services])
        }

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Start a sample's capsule, or its services."""
        if _is_for_docker(config):
            return await cls._start_stack(_project(task_name, config, metadata), task_name)
        settings = (
            CapsuleConfig(image=config) if isinstance(config, str) else CapsuleConfig.model_validate(config or {})
        )
        client = AsyncClient(settings.address)
        if settings.image != "host":
            await client.pull_image(settings.image, if_missing=True)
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
        """Delete a sample's capsules, and their volumes."""
        for environment in list(environments.values())[:1]:
            sandbox = environment.as_type(cls)
            with contextlib.closing(sandbox.client), contextlib.suppress(NotFound):
                await (sandbox.stack.down(volumes=True, timeout=0) if sandbox.stack else sandbox.capsule.delete())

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
