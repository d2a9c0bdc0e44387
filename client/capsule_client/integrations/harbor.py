"""An environment for Harbor: `harbor run --env capsule_client.integrations.harbor:CapsuleEnvironment`."""

import os
import posixpath
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode

from ..client import AsyncClient
from ..compose import AsyncStack, Project, load_project
from ..compose.interpolation import literal
from ..wire.errors import Unsupported
from .common import MOST_INLINE, builtin_errors, combined, execute

MAIN = "main"
COMPOSE_FILE = "docker-compose.yaml"
# A task's compose file may name these folders, which Docker's environment shares with the host.
LOG_FOLDERS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent", "ARTIFACTS": "/logs/artifacts"}
MOST_OUTPUT = 256 * 1024 * 1024


def _allowed(policy: NetworkPolicy) -> list[str] | None:
    """Return a policy's allowlist, or None for every public address."""
    return None if policy.network_mode == NetworkMode.PUBLIC else [f"{host}:*" for host in policy.allowed_hosts]


class CapsuleEnvironment(BaseEnvironment):  # type: ignore[misc]
    """Runs a task's image, Dockerfile or compose file as a stack of capsules. The agent's service is `main`."""

    _stack: AsyncStack | None = None
    _failure: Unsupported | None = None

    @staticmethod
    def type() -> str:
        """Return the name under which Harbor reports this environment."""
        return "capsule"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """What it can do. Nothing is mounted from the trial's folder, so Harbor downloads the logs."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Return which of a task's resources can be enforced."""
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def _uses_compose(self) -> bool:
        return bool((self.environment_dir / COMPOSE_FILE).exists() or self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        image, extra = self.task_env_config.docker_image, self.extra_docker_compose_paths
        require_agent_environment_definition(self.environment_dir, docker_image=image, extra_docker_compose_paths=extra)

    def _project(self, force_build: bool) -> Project:
        """Put the task's compose files between the defaults for `main` and what Harbor adds, as under Docker."""
        folder, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build)
        cpus, megabytes = (self._resource_limit_value(each, auto_mode=ResourceMode.LIMIT) for each in ("cpu", "memory"))
        memory = megabytes and f"{megabytes}M"
        first = {
            "command": ["sh", "-c", "sleep infinity"],
            "deploy": {"resources": {"limits": {"cpus": cpus, "memory": memory}}},
        }
        first |= {"image": image} if is_prebuilt else {"build": str(folder)} if (folder / "Dockerfile").exists() else {}
        last = {"environment": self._startup_env(), "volumes": [dict(mount) for mount in self._host_mounts]}
        own = {"CONTEXT_DIR": folder, "PREBUILT_IMAGE_NAME": image, "CPUS": cpus, "MEMORY": memory}
        own["MAIN_IMAGE_NAME"] = f"hb__{self.environment_name}".lower().replace("/", "_")
        trial = self.trial_paths
        for (name, inside), outside in zip(
            LOG_FOLDERS.items(), (trial.verifier_dir, trial.agent_dir, trial.artifacts_dir), strict=True
        ):
            own |= {f"ENV_{name}_PATH": inside, f"HOST_{name}_PATH": outside.resolve()}
        return load_project(
            {"services": {MAIN: literal(first)}},
            *[path for path in [folder / COMPOSE_FILE] if path.exists()],
            *self.extra_docker_compose_paths,
            {"services": {MAIN: literal(last)}},
            name=self.environment_name,
            folder=folder,
            variables={
                **os.environ,
                **self._startup_env(),
                **{name: str(value) for name, value in own.items() if value},
            },
        )

    @property
    def stack(self) -> AsyncStack:
        """The task's services, once it has been started."""
        if self._failure:
            # Harbor goes on to fetch the logs, and shows the error of that last.
            raise self._failure
        if self._stack is None:
            raise RuntimeError("the environment has not been started")
        return self._stack

    async def start(self, force_build: bool) -> None:
        """Build or pull the task's images, and bring its services up."""
        labels = {"harbor.session": self.session_id}
        project = self._project(force_build)
        self._stack = AsyncStack(AsyncClient(), project, copy=True, allow=_allowed(self.network_policy), labels=labels)
        self._failure = None
        try:
            await self._stack.up(wait=True, build="always")
        except Unsupported as error:
            self._failure = error
            raise
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs([*LOG_FOLDERS.values(), *self._mount_targets(writable_only=True)])

    async def stop(self, delete: bool) -> None:
        """Remove the services and their volumes. Their images stay, for the next trial."""
        if stack := self._stack:
            self._stack = None
            async with stack.client:
                await stack.down(volumes=True, timeout=0)

    async def stop_service(self, service: str) -> None:
        """Stop one service, and keep its files."""
        await self.stack.stop([service], timeout=0)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.stack.set_allow(_allowed(network_policy))

    async def _run(self, service: str, argv: list[str], timeout: int | None, **options: Any) -> ExecResult:
        capsule = await self.stack.service(service)
        status, result = await execute(capsule, argv, timeout, retain=MOST_INLINE, **options)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        # As under Docker, both streams come as one.
        output = await combined(capsule, result, MOST_OUTPUT)
        if output and (tell := self._output_callback()):
            await tell(output, "stdout")
        return ExecResult(stdout=output or None, stderr=None, return_code=status)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run shell text in `main`."""
        options = {"directory": cwd or self.task_env_config.workdir, "variables": self._merge_env(env) or {}}
        return await self._run(MAIN, ["bash", "-c", command], timeout_sec, **options, user=self._resolve_user(user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run shell text in a service."""
        if service in (None, MAIN):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(
            str(service), ["sh", "-c", command], timeout_sec, directory=cwd, variables=env or {}, user=user
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Copy a file into `main`, as its root."""
        capsule = await self.stack.service(MAIN)
        with builtin_errors(target_path):
            await capsule.mkdir(posixpath.dirname(target_path) or ".", user="root")
            await capsule.upload(os.path.realpath(source_path), target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Copy what a folder holds into `main`, as its root."""
        capsule = await self.stack.service(MAIN)
        with builtin_errors(target_dir):
            await capsule.mkdir(target_dir, user="root")
            await capsule.upload(f"{source_dir}/.", target_dir, user="root")

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        """Copy a file out of a service."""
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        with builtin_errors(source_path):
            await (await self.stack.service(service or MAIN)).download(source_path, target_path, user="root")

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        """Copy what a folder holds out of a service."""
        with builtin_errors(source_dir):
            await (await self.stack.service(service or MAIN)).download(f"{source_dir}/.", f"{target_dir}/", user="root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        """Copy a file out of `main`."""
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Copy what a folder holds out of `main`."""
        await self.service_download_dir(source_dir, target_dir)
