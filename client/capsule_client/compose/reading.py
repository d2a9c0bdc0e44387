"""Reading a compose file's YAML as Docker does, and files of variables."""

import io
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from dotenv.parser import parse_stream

from ..wire.errors import InvalidParams, NotFound
from .interpolation import interpolate

LARGEST_FILE = 16 * 1024 * 1024
# An alias can stand for a tree of any size.
MOST_VALUES = 1_000_000
DEEPEST = 64
# The types of YAML 1.2. In 1.1, `no` would be false and `22:22` a number.
PLAIN_TYPES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*|0[0-7]+|0x[0-9a-fA-F]+)",
    "float": r"[-+]?[0-9]*\.[0-9]+",
    "merge": r"<<",
}

type Tree = dict[str, Any]


class Tagged(NamedTuple):
    """A value under `!override`, or with None under `!reset`. Either drops what an earlier file has there."""

    value: Any


class Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        None: [(f"tag:yaml.org,2002:{name}", re.compile(rf"(?:{pattern})\Z")) for name, pattern in PLAIN_TYPES.items()]
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuse a key that is there twice, where the library would let the second win."""
        if not hasattr(node, "is_checked"):
            node.is_checked = True  # type: ignore[attr-defined]
            seen = set()
            for key, _ in node.value:
                if isinstance(key.value, Hashable) and key.value != "<<" and key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is there twice", problem_mark=key.start_mark)
                seen.add(key.value if isinstance(key.value, Hashable) else None)
            super().flatten_mapping(node)
            # Or merges of merges would double in length each time.
            node.value = list({str(key.value): (key, value) for key, value in node.value}.values())

    def construct_override(self, node: Any) -> Tagged:
        if isinstance(node, yaml.ScalarNode):
            return Tagged(node.value)
        build = self.construct_mapping if isinstance(node, yaml.MappingNode) else self.construct_sequence
        return Tagged(build(node, deep=True))


Loader.add_constructor("!override", Loader.construct_override)
Loader.add_constructor("!reset", lambda loader, node: Tagged(None))


def read_text(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise InvalidParams(f"{path} is larger than 16 MiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidParams(f"{path} is not UTF-8; save it in that encoding") from None


def read_yaml(path: str) -> list[Any]:
    """Return the documents of a file."""
    try:
        return [each for each in yaml.load_all(read_text(path), Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InvalidParams(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidParams(f"{path} is not YAML: {error}") from None


class Expansion:
    """Copies a document with its variables filled in, and notes where it drops what earlier files have."""

    def __init__(self, variables: Mapping[str, str], unset: set[str]) -> None:
        self._variables = variables
        self._unset = unset
        self._room = MOST_VALUES
        self.dropped: list[tuple[str, ...]] = []

    def copy(self, value: Any, path: tuple[str, ...] = ()) -> Any:
        self._room -= 1
        if self._room < 0 or len(path) > DEEPEST:
            raise InvalidParams(f"it has more than {MOST_VALUES:,} values, or is more than {DEEPEST} levels deep")
        match value:
            case Tagged():
                self.dropped.append(path)
                return self.copy(value.value, path)
            case dict():
                copies = {str(key): (item, self.copy(item, (*path, str(key)))) for key, item in value.items()}
                return {key: copy for key, (item, copy) in copies.items() if item != Tagged(None)}
            case list():
                return [self.copy(item, (*path, str(index))) for index, item in enumerate(value)]
            case str():
                try:
                    return interpolate(value, self._variables, self._unset)
                except ValueError as error:
                    raise InvalidParams(f"`{'.'.join(path)}`: {error}") from None
        return value


def read_variables(path: str, outer: Mapping[str, str], *, is_raw: bool = False) -> dict[str, str]:
    """Read a file such as `.env`. A value may use `outer` and the lines above it, unless it is in single quotes."""
    found: dict[str, str] = {}
    text = read_text(path)
    if is_raw:
        pairs = (line.lstrip().partition("=") for line in text.splitlines() if not line.lstrip().startswith("#"))
        return {name: value for name, equals, value in pairs if equals}
    for line in parse_stream(io.StringIO(text, newline=None)):
        written = line.original.string
        number = line.original.line + written[: len(written) - len(written.lstrip())].count("\n")
        try:
            if line.error:
                raise ValueError("it is not NAME=VALUE")
            if line.key and line.value is not None:
                is_literal = written.partition("=")[2].lstrip().startswith("'")
                value = line.value.replace("\\$", "$$")
                found[line.key] = line.value if is_literal else interpolate(value, found | dict(outer), set())
            elif line.key and line.key in outer:
                found[line.key] = outer[line.key]
        except ValueError as error:
            raise InvalidParams(f"{path}, line {number}: {error}") from None
    return found
