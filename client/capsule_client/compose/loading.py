"""From compose files to one project, as the Compose specification says."""

import contextlib
import graphlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..options import Path as AnyPath
from ..wire.errors import InvalidParams, NotFound
from .long_forms import absolute, convert, listed, long_service, mapping, text, truth
from .merging import merge, without
from .reading import Expansion, Tree, read_variables, read_yaml

USUAL_FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
SECTIONS = ("services", "networks", "volumes", "secrets", "configs")
MOST_FILES = 1000

# A file's path, or what one would hold.
type Source = AnyPath | Mapping[str, Any]


class Project(NamedTuple):
    """Compose files that have been read, merged and filled in."""

    name: str
    folder: str
    # As `docker compose config` shows it.
    model: Tree
    # The variables that the files use, and that had no value.
    unset: set[str]
    variables: Mapping[str, str]

    @property
    def services(self) -> dict[str, Tree]:
        services: dict[str, Tree] = self.model["services"]
        return services

    def with_dependencies(self, names: Sequence[str]) -> list[str]:
        """List these services, or else all, with those that they depend on. Each comes after what it needs."""
        graph: dict[str, list[str]] = {}
        waiting = list(names or self.services)
        while waiting:
            if (name := waiting.pop()) not in self.services:
                raise NotFound(f"the project has no service {name!r}, only {', '.join(self.services)}")
            if name not in graph:
                graph[name] = list(self.services[name].get("depends_on", ()))
                waiting += graph[name]
        try:
            return list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            raise InvalidParams(f"services depend on each other: {' → '.join(error.args[1])}") from None


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    """Put a file's name or a key before the message of a mistake in the block."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        if cause.startswith("/"):
            raise InvalidParams(cause) from None
        is_key = place.startswith("`") and cause.startswith("`")
        raise InvalidParams(f"{place[:-1]}.{cause[1:]}" if is_key else f"{place}: {cause}") from None


class Reader:
    """Reads files with one set of variables."""

    def __init__(self, variables: Mapping[str, str], unset: set[str], trail: list[object], count: list[int]) -> None:
        """`trail` has the includes and services that are being read, and `count` how many files have been."""
        self._variables = variables
        self._unset = unset
        self._trail = trail
        self._count = count

    @contextlib.contextmanager
    def _following(self, step: object) -> Iterator[None]:
        self._count[0] += 1
        if step in self._trail or self._count[0] > MOST_FILES or len(self._trail) > 50:
            raise ValueError(f"`include` or `extends` goes in a circle, or too far, at {step}")
        self._trail.append(step)
        try:
            yield
        finally:
            self._trail.pop()

    def _expanded(self, document: Any) -> tuple[Tree, list[tuple[str, ...]]]:
        expansion = Expansion(self._variables, self._unset)
        return mapping(expansion.copy(document)), expansion.dropped

    def _service(self, tree: Tree, dropped: list[tuple[str, ...]], name: str, folder: str) -> Tree:
        """Return a service of a document in its long form, on top of any that it extends."""
        services = mapping(tree.get("services"))
        if name not in services:
            raise ValueError(f"there is no service {name!r} to extend")
        with _within(f"`services.{name}`"):
            service = long_service(services[name], folder)
            if (extends := service.pop("extends", None)) is None:
                return service
            extends = extends if isinstance(extends, dict) else {"service": extends}
            path = extends.get("file") and absolute(extends["file"], folder)
            with self._following((path or id(tree), extends["service"])):
                other = self._expanded(read_yaml(path)[0]) if path else (tree, dropped)
                base = self._service(*other, text(extends["service"]), os.path.dirname(path) if path else folder)
        own = [each[2:] for each in dropped if each[:2] == ("services", name)]
        merged: Tree = merge(without(base, own), service)
        return merged

    def _included(self, include: Any, folder: str) -> Tree:
        given = include if isinstance(include, dict) else {"path": include}
        paths = [absolute(path, folder) for path in listed(given["path"])]
        inner = absolute(given.get("project_directory", os.path.dirname(paths[0])), folder)
        files = [absolute(path, folder) for path in listed(given.get("env_file", []))]
        reader = Reader(_variables_of(inner, files, self._variables), self._unset, self._trail, self._count)
        with self._following(paths):
            model = reader.read(paths, inner)
        return {section: model[section] for section in SECTIONS if section in model}

    def _document(self, document: Any, folder: str, model: Tree) -> Tree:
        tree, dropped = self._expanded(document)
        long = {key: value for key, value in tree.items() if key not in ("include", "version") and value is not None}
        long["services"] = {name: self._service(tree, dropped, name, folder) for name in mapping(tree.get("services"))}
        for section in SECTIONS[1:]:
            forms = {"file": lambda path: absolute(path, folder), "internal": truth, "name": text}
            with _within(f"`{section}`"):
                long[section] = {name: convert(each, forms) for name, each in mapping(tree.get(section)).items()}
        for include in listed(tree.get("include") or []):
            model = merge(model, self._included(include, folder))
        merged: Tree = merge(without(model, dropped), long)
        return merged

    def read(self, sources: Sequence[Source], folder: str) -> Tree:
        """Merge files in order. Relative paths in all of them start at `folder`."""
        model: Tree = {section: {} for section in SECTIONS}
        for source in sources:
            is_tree = isinstance(source, Mapping)
            with _within("the compose settings" if is_tree else str(source)):
                for document in [dict(source)] if isinstance(source, Mapping) else read_yaml(os.fspath(source)):
                    model = self._document(document, folder, model)
        return model


def _variables_of(folder: str, files: Sequence[AnyPath], outer: Mapping[str, str]) -> dict[str, str]:
    """Add to `outer` the variables of these files, or else of the folder's `.env`."""
    found: dict[str, str] = {}
    for path in files or filter(os.path.isfile, [os.path.join(folder, ".env")]):
        found |= read_variables(os.fspath(path), found | dict(outer))
    return found | dict(outer)


def _find_files(start: str, variables: Mapping[str, str]) -> list[str]:
    if named := variables.get("COMPOSE_FILE"):
        return [absolute(path, start) for path in named.split(variables.get("COMPOSE_PATH_SEPARATOR", ":"))]
    for folder in (Path(start), *Path(start).parents):
        for path in (folder / name for name in USUAL_FILES if (folder / name).is_file()):
            overrides = (folder / name.replace(".y", ".override.y") for name in USUAL_FILES)
            return [str(path), *[str(each) for each in overrides if each.is_file()][:1]]
    raise NotFound(f"there is no compose.yaml in {start} or above it; name one with -f")


def _fill_in(service: Tree, folder: str, variables: Mapping[str, str]) -> None:
    """Give a merged service its defaults, and the variables of its `env_file`."""
    environment: Tree = {}
    for each in service.pop("env_file", ()):
        if each["required"] or os.path.exists(each["path"]):
            environment |= read_variables(
                each["path"], environment | dict(variables), is_raw=each.get("format") == "raw"
            )
    environment |= {
        name: variables.get(name, environment.get(name)) if value is None else value
        for name, value in service.get("environment", {}).items()
    }
    if environment:
        service["environment"] = environment
    if (build := service.get("build")) is not None:
        service["build"] = (
            {"context": folder} | ({} if "dockerfile_inline" in build else {"dockerfile": "Dockerfile"}) | build
        )
        if "args" in build:
            filled = {name: variables.get(name) if value is None else value for name, value in build["args"].items()}
            service["build"]["args"] = {name: value for name, value in filled.items() if value is not None}
    for link in service.get("links", ()):
        implied = {link.partition(":")[0]: {"condition": "service_started", "restart": True, "required": True}}
        service["depends_on"] = implied | service.get("depends_on", {})
    if "network_mode" not in service and not service.get("networks"):
        service["networks"] = {"default": None}


def _active(services: Tree, profiles: Sequence[str], asked: Sequence[str]) -> Tree:
    """Leave out the services of other profiles, and what depends on them without requiring them."""
    wanted = {*profiles}.union(*(services[name].get("profiles", ()) for name in asked if name in services))
    active = {
        name: each
        for name, each in services.items()
        if "*" in wanted or not each.get("profiles") or wanted & {*each["profiles"]}
    }
    for name, service in active.items():
        for other, need in list(service.get("depends_on", {}).items()):
            if other not in active and need["required"]:
                raise InvalidParams(
                    f"`services.{name}.depends_on`: there is no service {other!r}, or its profile is off"
                )
            if other not in active:
                service["depends_on"] = without(service["depends_on"], [(other,)])
    return active


def _used(model: Tree, section: str, project: str) -> Tree:
    """Return the networks, volumes, secrets or configs that the services use, each with its full name."""
    declared = model[section] | ({"default": model[section].get("default", {})} if section == "networks" else {})
    found = {}
    for name, service in model["services"].items():
        uses = [
            *service.get(section, ()),
            *(service.get("build", {}).get("secrets", ()) if section == "secrets" else ()),
        ]
        for use in uses:
            if section == "networks" or (use.get("source") and use.get("type", "volume") == "volume"):
                if (key := use if section == "networks" else use["source"]) not in declared:
                    raise InvalidParams(f"`services.{name}.{section}`: {key!r} is not among the project's `{section}`")
                found[key] = {"name": key if declared[key].get("external") else f"{project}_{key}"} | declared[key]
    return found


def load_project(
    *files: Source,
    name: str | None = None,
    folder: AnyPath | None = None,
    variables: Mapping[str, str] | None = None,
    env_files: Sequence[AnyPath] = (),
    profiles: Sequence[str] = (),
    services: Sequence[str] = (),
) -> Project:
    """Read compose files, each a path or a mapping; by default, those that `docker compose` would find.

    `variables` stands in for the environment. The `services` are active whatever their profiles.
    """
    outer = dict(os.environ if variables is None else variables)
    start = os.path.abspath(folder or ".")
    sources = [each if isinstance(each, Mapping) else os.path.abspath(each) for each in files]
    sources = sources or [*_find_files(start, _variables_of(start, env_files, outer))]
    top = start if folder or not isinstance(sources[0], str) else os.path.dirname(sources[0])
    known = _variables_of(top, env_files, outer)
    name = name or known.get("COMPOSE_PROJECT_NAME")
    unset: set[str] = set()

    def plain(text: str) -> str:
        return re.sub(r"[^a-z0-9_-]", "", text.lower()).lstrip("_-") or "project"

    known["COMPOSE_PROJECT_NAME"] = plain(name or os.path.basename(top))
    model = Reader(known, unset, [], [0]).read(sources, top)
    if not name and model.get("name"):
        known["COMPOSE_PROJECT_NAME"] = plain(str(model["name"]))
        model = Reader(known, unset, [], [0]).read(sources, top)
    name = known["COMPOSE_PROJECT_NAME"]
    model["services"] = _active(model["services"], profiles or known.get("COMPOSE_PROFILES", "").split(","), services)
    for service in model["services"].values():
        _fill_in(service, top, known)
    model |= {section: _used(model, section, name) for section in SECTIONS[1:]}
    model = {"name": name} | {
        key: value for key, value in model.items() if key != "name" and (value or key == "services")
    }
    project = Project(name, top, model, unset, known)
    project.with_dependencies(())
    return project
