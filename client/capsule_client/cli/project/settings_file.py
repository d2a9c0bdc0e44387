"""Reads `capsule.toml`, which holds a project's options. Those that widen the sandbox need the user's trust."""

import argparse
import hashlib
import os
import re
import sys
import tomllib
from typing import NamedTuple

from ...wire.commands import DEFAULT_OUTPUT_LIMIT
from ...wire.errors import Denied, InvalidParams
from ..output import harmless
from ..parser import Parser
from ..values import size
from .locating import SETTINGS_FILE, Project
from .surroundings import load, save

LARGEST = 1024 * 1024
ALIASES = {"mounts": "volume", "volumes": "volume", "secrets": "secret", "labels": "label", "ports": "publish"}
# The options that give a capsule nothing that it would not have without them.
NARROWING = ("hide", "deny", "no-root", "cpus", "disk", "timeout", "workdir", "label")
WIDENING = (
    *("volume", "allow", "join", "hostname", "secret", "show", "publish", "env-file", "install", "add-user", "user"),
    "as-host-root",
)
# Of these it depends on the value.
EITHER = ("env", "network", "image", "memory", "pids-limit", "output-limit")
DEFAULT_PROCESSES = 4096


class Option(NamedTuple):
    """One value of the file, as an option of the command line. A flag has no value."""

    key: str
    name: str
    value: str | None

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    @property
    def widens(self) -> bool:
        value = self.value or ""
        match self.name:
            case "env":
                # A bare name takes its value from the user's environment.
                return "=" not in value
            case "network" | "image":
                return value not in ("none", "allowlist") if self.name == "network" else value != "host"
            case "memory":
                return size(value) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
            case "pids-limit":
                return not value.isdecimal() or int(value) > DEFAULT_PROCESSES
            case "output-limit":
                return size(value) > DEFAULT_OUTPUT_LIMIT
            case "hide":
                return value.startswith("!")
        return self.name in WIDENING

    @property
    def host_path(self) -> str | None:
        """The path on the host that it names, if any."""
        path = (self.value or "").partition(":")[0] if self.name == "volume" else self.value or ""
        return path if self.name in ("volume", "env-file") and path.startswith("/") else None


def _words(key: str, value: object) -> list[str | None]:
    """Turn a value into those of as many options as it stands for."""
    match value:
        case bool():
            return [None] * value
        case str() | int() | float():
            return [str(value)]
        case list() if all(isinstance(item, str | int) and not isinstance(item, bool) for item in value):
            return [str(item) for item in value]
        case dict() if key in ("env", "label") and all(isinstance(item, str | int | float) for item in value.values()):
            return [f"{name}={str(item).lower() if isinstance(item, bool) else item}" for name, item in value.items()]
    raise InvalidParams(f"{SETTINGS_FILE}: `{key}` takes a value or a list of values, as on the command line")


def _from_the_top(project: Project, name: str, value: str | None) -> str | None:
    """Make the host path in an option's value absolute. A relative one starts at the project's top."""
    if value and name in ("hide", "show") and "/" in value.rstrip("/") and not value.startswith(("**/", "!")):
        return "/" + value.removeprefix("./").lstrip("/")
    if value and (name in ("env-file", "workdir") or (name == "volume" and value.startswith((".", "~")))):
        path, colon, rest = value.partition(":") if name == "volume" else (value, "", "")
        return os.path.normpath(os.path.join(project.top, os.path.expanduser(path))) + colon + rest
    return value


class SettingsFile:
    """A project's `capsule.toml`, as it is now."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.path = f"{project.top}/{SETTINGS_FILE}"
        if not os.path.isfile(self.path) or os.path.getsize(self.path) > LARGEST:
            raise InvalidParams(f"{self.path} is not there, or is not a regular file of at most 1 MiB")
        try:
            with open(self.path, encoding="utf-8-sig") as file:
                self.text = file.read()
            table = tomllib.loads(self.text)
        except UnicodeDecodeError:
            raise InvalidParams(f"{self.path} is not UTF-8, as TOML must be; save it in that encoding") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InvalidParams(f"{self.path}: {error}") from None
        self.options = [option for key, value in table.items() for option in self._options(key, value)]
        # Where its paths lead counts too, since a capsule could replace one with a link.
        places = [os.path.realpath(path) for option in self.options if (path := option.host_path)]
        self._digest = hashlib.sha256(os.fsencode(repr((self.path, self.text, places)))).hexdigest()

    def _options(self, key: str, value: object) -> list[Option]:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", key).lower()
        name = ALIASES.get(name, name)
        if name not in (known := (*NARROWING, *WIDENING, *EITHER)):
            keys = ", ".join(sorted("mounts" if each == "volume" else each for each in known))
            raise InvalidParams(f"{self.path}: there is no key `{key}`; the keys are {keys}")
        return [Option(key, name, _from_the_top(self._project, name, word)) for word in _words(name, value)]

    def widening(self) -> list[Option]:
        try:
            return [option for option in self.options if option.widens]
        except argparse.ArgumentTypeError as error:
            raise InvalidParams(f"{self.path}: {error}") from None

    def is_trusted(self) -> bool:
        return load(self._project.state_file("trusted"), str) == self._digest

    def trust(self) -> None:
        """Accept the file as it is, also that it no longer hides what it once did."""
        save(self._project.state_file("trusted"), self._digest)
        save(self._project.state_file("hidden"), [])

    def show(self) -> None:
        """Print the file, and what it gives a capsule."""
        print(harmless(f"{self.path}:\n\n{self.text.rstrip()}\n", keep="\n\t"))
        for option in self.widening():
            real = option.host_path and os.path.realpath(option.host_path)
            print(
                harmless(f"It gives the capsule: {option}" + f" (which leads to {real})" * (real != option.host_path))
            )
        sys.stdout.flush()

    def check(self, parser: Parser) -> None:
        """Refuse the file if it widens the sandbox and is not trusted, or if it has a value that its option would."""
        if (widening := self.widening()) and not self.is_trusted():
            keys = ", ".join(dict.fromkeys(f"`{option.key}`" for option in widening))
            raise Denied(f"{self.path} widens the sandbox by {keys}; `capsule trust` prints it and accepts it")
        for option in self.options:
            if problem := parser.problem_with(str(option)):
                raise InvalidParams(f"{self.path}: `{option.key}`: {problem}")
