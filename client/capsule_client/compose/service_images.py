"""Building or pulling the images of a project's services."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..client import AsyncClient
from ..wire.errors import BuildFailed, InvalidParams, NotFound
from ..wire.images import BuildEvent, ImageDetails
from ..wire.settings import Network
from .loading import Project
from .reading import Tree
from .together import together
from .translating import short_hash

# When to build a service's image, or to pull it.
type When = Literal["missing", "always", "never"]
type Progress = Callable[[str, BuildEvent], object]


class ServiceImages(NamedTuple):
    """The images of one project."""

    client: AsyncClient
    project: Project
    # What the steps of a build may reach.
    allow: Sequence[str]
    # Whether a built image is named after how it is built, so that all copies of a stack share it.
    is_shared: bool
    progress: Progress | None

    def name_of(self, service: str) -> str:
        given = self.project.services[service]
        if "build" in given and self.is_shared:
            return f"compose-{short_hash(given['build'])}"
        return str(given.get("image") or f"{self.project.name}-{service}".lower())

    async def _is_here(self, name: str) -> bool:
        with contextlib.suppress(NotFound):
            return bool(await self.client.inspect_image(name))
        return False

    def _secrets(self, build: Tree) -> dict[str, bytes]:
        found = {}
        for use in build.get("secrets", ()):
            declared = self.project.model["secrets"][use["source"]]
            variable = self.project.variables.get(declared.get("environment", ""), "")
            found[use.get("target", use["source"])] = (
                Path(declared["file"]).read_bytes() if "file" in declared else os.fsencode(variable)
            )
        return found

    async def build(self, service: str, *, no_cache: bool = False, arguments: Mapping[str, str] | None = None) -> None:
        given = self.project.services[service]
        build, progress = given["build"], self.progress
        names = [self.name_of(service), *filter(None, [given.get("image")]), *build.get("tags", ())]
        try:
            await self.client.build(
                build["context"],
                list(dict.fromkeys(names)),
                dockerfile=os.path.join(build["context"], build["dockerfile"]) if "dockerfile" in build else None,
                text=build.get("dockerfile_inline"),
                arguments=build.get("args", {}) | dict(arguments or {}),
                target=build.get("target"),
                secrets=self._secrets(build),
                no_cache=no_cache or build.get("no_cache", False),
                network=Network("none") if build.get("network") == "none" else Network("allowlist", list(self.allow)),
                progress=(lambda event: progress(service, event)) if progress else None,
            )
        except (BuildFailed, InvalidParams, NotFound) as error:
            raise type(error)(f"the service {service} cannot be built: {error}") from None

    async def prepare(self, services: Sequence[str], build: When, pull: When | None) -> dict[str, ImageDetails]:
        """Build or pull as need be, and return each service's image. A service's `pull_policy` is the default."""
        given = self.project.services
        found: dict[str, ImageDetails] = {}

        async def build_one(service: str) -> None:
            is_wanted = build == "always" or (given[service].get("pull_policy") == "build" and not self.is_shared)
            if build != "never" and (is_wanted or not await self._is_here(self.name_of(service))):
                await self.build(service)

        async def find_one(service: str) -> None:
            name, policy = self.name_of(service), pull or given[service].get("pull_policy")
            # Each copy of a stack would otherwise ask the registry again.
            is_forced = policy == "always" and (pull or not self.is_shared)
            if "build" not in given[service] and policy != "never" and (is_forced or not await self._is_here(name)):
                if self.progress:
                    self.progress(service, BuildEvent(0, f"pull {name}", "started"))
                await self.client.pull_image(name, if_missing=not is_forced)
            found[service] = await self.client.inspect_image(name)

        # Builds come first, since one service may use the image that another's build names.
        await together(build_one, {self.name_of(each): each for each in services if "build" in given[each]}.values())
        await together(find_one, services)
        return found
