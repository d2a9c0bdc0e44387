"""What `diff`, `apply`, `sync` and `rm` share: the capsule that they mean, and which of its changes count."""

import os
from typing import NamedTuple

from ..blocking import Capsule, Client
from ..wire.capsules import CapsuleSummary
from ..wire.errors import InvalidParams, NotFound
from ..wire.settings import Mount
from .parser import Arguments, Parser
from .project.locating import GIT_MOUNT, find_project, is_within


def declare(parser: Parser) -> None:
    """Add the options that say which changes count."""
    add = parser.add_argument
    add("--only", metavar="PATH", nargs="+", action="extend", help="only at or beneath these paths")
    add("-a", "--all", action="store_true", help="with no capsule named: count what git ignores too")
    add("--skip-ignored", action="store_true", help="with a capsule named: leave out what git ignores")


class Subject(NamedTuple):
    """A capsule that was named, or that is this project's."""

    capsule: Capsule
    summary: CapsuleSummary
    is_project: bool

    def skips_ignored(self, arguments: Arguments) -> bool:
        return bool(not arguments.all and (self.is_project or arguments.skip_ignored))

    def name(self, path: str) -> str:
        """Word a path of the capsule's. A project's start where the user stands."""
        return os.path.relpath(path) if self.is_project and is_within(path, self.summary.directory) else path

    def where(self, repository: str) -> str:
        """Say which repository is meant, unless it is that of a mount's top."""
        targets = [mount.target for mount in self.summary.virtual_file_system_mounts]
        return (
            ""
            if repository.removesuffix("/.git") in targets or repository in targets
            else f" in {self.name(repository)}"
        )

    def paths_in(self, mount: Mount, paths: list[str]) -> list[str]:
        """Return those of the user's paths that concern a mount, as paths in the capsule."""
        target = mount.target or "/"
        full = [
            os.path.abspath(path) if self.is_project else os.path.normpath(os.path.join(target, path)) for path in paths
        ]
        outer = [each.target or "" for each in self.summary.virtual_file_system_mounts if each.mount_name == GIT_MOUNT]
        if self.is_project and outer:
            # There, `.git` only points to the git folder.
            full = [outer[0] if path == f"{self.summary.directory}/.git" else path for path in full]
        return [
            target if is_within(target, path) else path
            for path in full
            if is_within(path, target) or is_within(target, path)
        ]

    def select(self, mounts: list[Mount], only: list[str] | None) -> list[tuple[Mount, list[str] | None]]:
        """Pair each mount that `--only` concerns with its paths, or with None if it counts whole."""
        if only is None:
            return [(mount, None) for mount in mounts]
        for path in only:
            if not any(self.paths_in(mount, [path]) for mount in mounts):
                raise InvalidParams(f"{path} lies in no overlay of a host folder")
        return [(mount, paths) for mount in mounts if (paths := self.paths_in(mount, only))]


def find(client: Client, name: str | None) -> Subject:
    """Find the capsule of this name or, with none, that of the project in which the user stands."""
    if name:
        summary: CapsuleSummary | None = client.capsule(name).get()
    else:
        project = find_project()
        summary = project.find_capsule(client)
    if summary is None:
        raise NotFound(f"{project.top} has no capsule; name one, or start its own with `capsule here`")
    return Subject(client.capsule(summary.id), summary, not name)
