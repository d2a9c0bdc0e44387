"""A project's services as capsules: bringing them up in order, and taking them down."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Literal, Self

import anyio

from .._transport.requests import new_id
from ..capsule import AsyncCapsule
from ..client import AsyncClient
from ..options import StartOptions
from ..wire.capsules import CapsuleSummary
from ..wire.errors import CapsuleError, Conflict, NotFound, RpcError
from ..wire.network import Address
from .loading import Project
from .service_images import Progress, ServiceImages, When
from .support import check_limits, check_support
from .together import together
from .translating import Translator, limits_of, make_bound_folders, short_hash, usual_allowlist

PROJECT_LABEL = "compose.project"
SERVICE_LABEL = "compose.service"
HASH_LABEL = "compose.hash"
SHOWN_BYTES = 2000
UNTIL: dict[str, Literal["started", "healthy", "ended"]] = {
    "service_started": "started",
    "service_healthy": "healthy",
    "service_completed_successfully": "ended",
}


class ServiceFailed(CapsuleError):
    """A service did not come up. The message has the end of its output."""

    def __init__(self, service: str, why: str, output: str = "") -> None:
        super().__init__(f"the service {service} {why}" + f"; its last output:\n{output}" * bool(output))
        self.service = service
        self.why = why
        self.output = output

    def __reduce__(self) -> tuple[object, ...]:
        return ServiceFailed, (self.service, self.why, self.output)


class AsyncStack:
    """The services of a project. Its `with` block brings them up, waits until they are ready, and removes them after.

    A `copy` has a name, networks and volumes of its own, and ends with this process, so that many run side by side.
    A service with a way out reaches every public address and the hosts in `CAPSULE_COMPOSE_ALLOW`, or only `allow`.
    """

    def __init__(
        self,
        client: AsyncClient,
        project: Project,
        *,
        copy: bool = False,
        allow: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        as_host_root: bool = False,
        progress: Progress | None = None,
    ) -> None:
        usual = usual_allowlist()
        self.client = client
        self.project = project
        self.name = f"{project.name[:40]}-{new_id()[:8]}" if copy else project.name
        self.images = ServiceImages(client, project, usual, copy, progress)
        # By service and port, where each published port is on the host.
        self.ports: dict[tuple[str, int], Address] = {}
        self._usual = usual
        self._translator = Translator(project, self.name, usual if allow is None else allow, as_host_root)
        self._labels = dict(labels or {})
        self._is_copy = copy
        self._ids: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        await self.up(wait=True)
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.down(volumes=self._is_copy, timeout=0 if self._is_copy else None)

    async def ps(self) -> dict[str, CapsuleSummary]:
        """Return each service's capsule, whether that is running or has ended."""
        found = await self.client.capsules(labels={PROJECT_LABEL: self.name}, own=True)
        # A fork has its parent's labels, but no name.
        return {each.labels.get(SERVICE_LABEL, ""): each for each in found if each.name}

    async def service(self, name: str) -> AsyncCapsule:
        """Return a handle on a service's capsule, in which to run commands."""
        if name not in self._ids:
            self._ids |= {service: each.id for service, each in (await self.ps()).items()}
        if name not in self._ids:
            raise NotFound(f"the service {name!r} of {self.name} is not up")
        return self.client.capsule(self._ids[name])

    async def logs(self, name: str, last_bytes: int = 2**53) -> str:
        """Return what a service's main process has written, or the end of that."""
        status = (await (await self.service(name)).get()).service
        pieces = []
        for id in status.command_ids if status else ():
            with contextlib.suppress(NotFound):
                pieces.append(await self.client.command(id).read(offset=-last_bytes))
        return b"".join(pieces)[-last_bytes:].decode(errors="replace")

    async def build(
        self, services: Sequence[str] = (), *, no_cache: bool = False, arguments: Mapping[str, str] | None = None
    ) -> None:
        """Build the images of these services, or of all."""
        names = [name for name in self.project.with_dependencies(services) if not services or name in services]
        check_support(self.project, names)
        built = {self.images.name_of(name): name for name in names if "build" in self.project.services[name]}
        await together(lambda name: self.images.build(name, no_cache=no_cache, arguments=arguments), built.values())

    async def up(
        self,
        services: Sequence[str] = (),
        *,
        wait: bool = False,
        build: When = "missing",
        pull: When | None = None,
        recreate: bool = False,
        dependencies: bool = True,
        ends_with_client: bool = False,
    ) -> None:
        """Start these services, or all, each as soon as those that it depends on are ready.

        One that runs as the project describes it stays. With `wait`, each must also be healthy or have ended well.
        If anything fails, all that this call has made is removed.
        """
        names = [
            name for name in self.project.with_dependencies(services) if dependencies or name in (services or [name])
        ]
        await self._check(names)
        images = await self.images.prepare(names, build, pull)
        wanted = {name: self._translator.options(name, images[name].name, images[name].settings) for name in names}
        present = {} if self._is_copy and not self._ids else await self.ps()
        known = [] if self._is_copy else [volume.name for volume in await self.client.volumes()]
        started = {name: anyio.Event() for name in names}
        made: list[str] = []

        async def bring_up(name: str) -> None:
            for other, need in self.project.services[name].get("depends_on", {}).items():
                if other in started:
                    await started[other].wait()
                    with contextlib.suppress(*() if need["required"] else [ServiceFailed]):
                        await self._await(
                            other, UNTIL[need["condition"]], is_checked=need["condition"] == "service_healthy"
                        )
            options = wanted[name]
            hash = short_hash(options, images[name].digest, self.project.services[name].get("ports"))
            options["labels"] = {
                **options["labels"],
                **self._labels,
                PROJECT_LABEL: self.name,
                SERVICE_LABEL: name,
                HASH_LABEL: hash,
            }
            options["ends_with_client"] = ends_with_client or self._is_copy
            try:
                await self._start(name, options, present.get(name), made, recreate=recreate)
            except RpcError as error:
                raise ServiceFailed(name, f"could not start: {error}") from None
            await self._await(name, "started")
            started[name].set()

        try:
            await together(bring_up, names)
            await together(lambda name: self._await(name, "healthy"), names * wait)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await together(self._delete, made)
                await self._delete_volumes(
                    [name for name in self._translator.volumes(with_named=True) if name not in known]
                )
            raise

    async def _check(self, names: list[str]) -> None:
        check_support(self.project, names)
        limits = {name: limits_of(self.project.services[name]) for name in names}
        asked = {
            name: {"memoryLimit": each.memory_bytes, "cpuLimit": each.cpus, "processLimit": each.processes}
            for name, each in limits.items()
        }
        check_limits(asked, (await self.client.info()).features)

    async def _start(
        self, name: str, options: StartOptions, old: CapsuleSummary | None, made: list[str], *, recreate: bool
    ) -> None:
        """Give a service a running capsule: the one that it has if that is as described, or else a new one."""
        service = self.project.services[name]
        if old and old.labels.get(HASH_LABEL) == options["labels"][HASH_LABEL] and not recreate:
            self._ids[name] = old.id
            await self.client.capsule(old.id).resume(variables=options["variables"])
        else:
            if old:
                await self.client.capsule(old.id).stop_service()
                await self._delete(old.id)
            make_bound_folders(service)
            self._ids[name] = options["id"] = new_id()
            made.append(options["id"])
            # Or the capsule could come into being after the attempt to remove it.
            with anyio.CancelScope(shield=True):
                await self.client.start(**options)
        for port in service.get("ports", ()):
            outer = port.get("published", "")
            capsule = self.client.capsule(self._ids[name])
            self.ports[name, port["target"]] = await capsule.forward_port(
                port["target"], int(outer.partition("-")[0] or 0)
            )

    async def _await(
        self, name: str, until: Literal["started", "healthy", "ended"], *, is_checked: bool = False
    ) -> None:
        """Wait until a service has come this far, and raise if it fails instead."""
        capsule = self.client.capsule(self._ids[name])
        found = await capsule.wait_for_service(until)
        status = found.service
        assert status is not None
        if is_checked and status.health is None:
            raise ServiceFailed(name, "has no health check, which another service waits for")
        if until == "healthy" and status.health == "unhealthy" and found.status == "Running":
            why = "is unhealthy" + f": its check said {status.health_output!r}" * bool(status.health_output)
        elif found.status == "Error":
            why = f"could not run: {found.failure_details}"
        elif until != "started" and found.status != "Running" and (status.exit_status != 0 or is_checked):
            why = f"ended with the status {status.exit_status}"
        else:
            return
        raise ServiceFailed(name, why, (await self.logs(name, SHOWN_BYTES)).strip())

    async def set_allow(self, allow: Sequence[str] | None) -> None:
        """Change what the services with a way out may reach. None is every public address."""
        self._translator = self._translator._replace(allow=self._usual if allow is None else allow)
        for name, found in (await self.ps()).items():
            if found.status == "Running":
                await self.client.capsule(found.id).set_network(self._translator.network(name))

    async def stop(self, services: Sequence[str] = (), *, timeout: float | None = None) -> None:
        """Stop these services or all, each after those that depend on it, and keep their files and logs."""
        present = {name: each for name, each in (await self.ps()).items() if not services or name in services}
        stopped = {name: anyio.Event() for name in present}

        async def stop_one(name: str) -> None:
            for other in present:
                if name in self.project.services.get(other, {}).get("depends_on", ()):
                    await stopped[other].wait()
            with contextlib.suppress(NotFound):
                await self.client.capsule(present[name].id).stop_service(timeout)
            stopped[name].set()

        await together(stop_one, present)

    async def down(self, *, volumes: bool = False, timeout: float | None = None) -> None:
        """Stop and remove all services, with their anonymous volumes. `volumes` removes the named ones too."""
        if timeout != 0:
            await self.stop(timeout=timeout)
        ids = list(self._ids.values()) if self._is_copy else [each.id for each in (await self.ps()).values()]
        await together(self._delete, ids)
        self._ids.clear()
        await self._delete_volumes(self._translator.volumes(with_named=volumes))

    async def _delete(self, id: str) -> None:
        with contextlib.suppress(NotFound):
            await self.client.capsule(id).delete()

    async def _delete_volumes(self, names: list[str]) -> None:
        for name in names:
            # As under Docker, one that another capsule has mounted stays.
            with contextlib.suppress(NotFound, Conflict):
                await self.client.delete_volume(name)
