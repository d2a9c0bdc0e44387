"""What git ignores, by the rules of gitignore(5)."""

import functools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..paths import above, name_of, parent_of
from .checkouts import Checkout, Reader, checkout_at
from .index import parse_index

TOKEN = re.compile(r"\*+|\?|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]])*\]|\\.|.", re.DOTALL)
CLASSES = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "lower": "a-z", "upper": "A-Z", "space": r"\s"}
NEVER = "(?!)"


def _translate_set(token: str) -> str:
    """Turn a set such as `[!a-c]` into a regular expression."""
    is_negated = token[1] in "!^"
    parts = []
    for name, first, last in re.findall(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", token[1 + is_negated : -1], re.DOTALL):
        parts.append(CLASSES.get(name, "") if name else f"{re.escape(first)}-{re.escape(max(first, last))}")
    return f"(?!/)[{'^' * is_negated}{''.join(parts)}]" if any(parts) else NEVER


def _translate(token: str) -> str:
    if token[0] == "[":
        return _translate_set(token) if len(token) > 1 else NEVER
    return "." if token == "?" else NEVER if token == "\\" else re.escape(token[-1])


def _compile_name(tokens: list[str]) -> re.Pattern[str] | None:
    """Compile the pattern for one name, or return None for `**`. No star but the last is ever tried twice."""
    if len(tokens) == 1 and tokens[0].startswith("**"):
        return None
    first, *rest = "".join("\0" if token[0] == "*" else _translate(token) for token in tokens).split("\0")
    return re.compile(
        first + "".join(f"(?>.*?{text})" for text in rest[:-1]) + "".join(f".*{text}" for text in rest[-1:]), re.DOTALL
    )


@functools.cache
def _compile(pattern: str) -> list[re.Pattern[str] | None]:
    names: list[list[str]] = [[]]
    for token in TOKEN.findall(pattern.partition("\0")[0]):
        if token in ("/", "\\/"):
            names.append([])
        else:
            names[-1].append(token)
    return [_compile_name(tokens) for tokens in names]


def _matches(pattern: str, path: str) -> bool:
    """Match name by name, keeping the set of how many names can have been used up."""
    names = path.split("/")
    parts = _compile(pattern)
    used = {0}
    for place, part in enumerate(parts, 1):
        if part:
            used = {count + 1 for count in used if count < len(names) and part.fullmatch(names[count])}
        elif used:
            used = set(range(min(used) + (place == len(parts)), len(names) + 1))
    return len(names) in used


class Pattern(NamedTuple):
    text: str
    is_negated: bool
    is_for_folders: bool
    # Whether it is matched against the whole path, and not just the name.
    is_anchored: bool
    # Plain text with which a match begins and ends. Most patterns are ruled out by these, and never compiled.
    start: str
    end: str


def _parse(line: str) -> Pattern:
    text = line.removeprefix("!").removesuffix("/")
    plain = re.split(r"[][*?\\]", text.removeprefix("/"))
    return Pattern(
        text.removeprefix("/"), line[0] == "!", line[-1] == "/", "/" in text, plain[0], plain[-1].removeprefix("/")
    )


class Patterns:
    """The lines of one ignore file."""

    def __init__(self, lines: Iterable[str]) -> None:
        trimmed = (re.sub(r"(?<![\\ ]) +$|(?<=\\ ) +$", "", line.removesuffix("\r")) for line in lines)
        self._last_first = [_parse(line) for line in trimmed if line and line[0] != "#"][::-1]

    def match(self, path: str, is_folder: bool) -> bool | None:
        """Say whether the last pattern that matches a path excludes it, or return None if none matches."""
        name = name_of(path)
        for text, is_negated, is_for_folders, is_anchored, start, end in self._last_first:
            subject = path if is_anchored else name
            may_match = subject.startswith(start) and subject.endswith(end) and (is_folder or not is_for_folders)
            if may_match and _matches(text, subject):
                return not is_negated
        return None


class Scope(NamedTuple):
    """What holds within one folder."""

    checkout: Checkout | None
    # Each file of patterns that applies, the nearest first, with the folder that its paths start at.
    files: tuple[tuple[str, Patterns], ...] = ()
    is_excluded: bool = False

    def excludes(self, path: str, is_folder: bool) -> bool:
        if self.is_excluded:
            return True
        verdicts = (patterns.match(path[len(folder) + 1 :], is_folder) for folder, patterns in self.files)
        return next((verdict for verdict in verdicts if verdict is not None), False)


class Ignores:
    """Says which paths of a folder git ignores. The folder may lie within a checkout, or hold several."""

    def __init__(self, read: Reader, top: str, everywhere: Iterable[str] = ()) -> None:
        """`top` is the folder's path on the host, and `everywhere` has the patterns of the user's own ignore file."""
        self._read = read
        self._top = top.rstrip("/")
        self._everywhere = Patterns(everywhere)
        self._scopes: dict[str, Scope] = {}
        self._tracked: dict[Checkout, set[str]] = {}

    def _patterns(self, path: str) -> Patterns:
        return Patterns(os.fsdecode(self._read(path) or b"").removeprefix("\ufeff").split("\n"))

    def _scope(self, folder: str) -> Scope:
        if folder not in self._scopes:
            self._scopes[folder] = self._enter(self._scope(parent_of(folder)) if folder else Scope(None), folder)
        return self._scopes[folder]

    def _enter(self, outer: Scope, folder: str) -> Scope:
        # A checkout above the folder, such as one of the home's dotfiles, has no say in a checkout at its top.
        if outer.excludes(folder, True) and not (folder == self._top and checkout_at(self._read, folder)):
            return outer._replace(is_excluded=True)
        if checkout := checkout_at(self._read, folder):
            files = (folder, self._patterns(f"{checkout.common}/info/exclude")), (folder, self._everywhere)
            outer = Scope(checkout, files)
        return outer._replace(files=((folder, self._patterns(f"{folder}/.gitignore")), *outer.files))

    def _is_tracked(self, checkout: Checkout, path: str) -> bool:
        """Say whether the index has a path, or something beneath it."""
        if checkout not in self._tracked:
            index = parse_index(self._read(f"{checkout.own}/index") or b"")
            files = set(os.fsdecode(b"\0".join(index.paths if index else [])).split("\0"))
            self._tracked[checkout] = files.union(*map(above, {f"{parent_of(each)}/" for each in files}))
        return path[len(checkout.top) + 1 :] in self._tracked[checkout]

    def is_in_checkout(self, path: str) -> bool:
        return self._scope(parent_of(f"{self._top}/{path}")).checkout is not None

    def has(self, path: str, is_folder: bool = False) -> bool:
        """Say whether git ignores a path within the folder. It never ignores what it tracks."""
        outside, separator, _ = f"/{path}/".partition("/.git/")
        if separator:
            # No pattern applies to git's own files, unless their whole checkout is ignored.
            return bool(outside) and self.has(outside[1:], True)
        path = f"{self._top}/{path}"
        scope = self._scope(parent_of(path))
        if scope.checkout is None or not scope.excludes(path, is_folder):
            return False
        return not self._is_tracked(scope.checkout, path)
