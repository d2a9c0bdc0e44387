"""Patterns as `.dockerignore` has them. Unlike git's, each starts at the top."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

WILDCARDS = re.compile(r"[*?\[]")


def compile_part(part: str) -> re.Pattern[str]:
    """Compile the pattern for one name."""
    plain = re.sub(
        r"\\(.)|\[\^",
        lambda found: "[!" if found[1] is None else f"[{found[1]}]" if found[1] in "*?[" else found[1],
        part,
    )
    return re.compile(fnmatch.translate(plain))


class AnchoredPattern(NamedTuple):
    # None stands for `**`, which matches any number of folders.
    parts: list[re.Pattern[str] | None]
    is_exception: bool

    def _reach(self, places: set[int]) -> set[int]:
        for place in range(len(self.parts) - 1):
            if place in places and self.parts[place] is None:
                places.add(place + 1)
        return places

    def start(self) -> set[int]:
        return self._reach({0})

    def advance(self, places: set[int], name: str) -> set[int]:
        """Say at which of its parts the pattern can be after one more name. Once past the last, it stays there."""
        reached = places & {len(self.parts)}
        for place in places - reached:
            if (part := self.parts[place]) is None:
                reached |= {place, place + 1}
            elif part.match(name):
                reached.add(place + 1)
        return self._reach(reached)


def _parse(line: str) -> AnchoredPattern:
    text = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    # In `**.log`, the stars cross folders too.
    names = re.sub(r"(^|/)\*\*(?=[^/*])", r"\1**/*", text).split("/")
    return AnchoredPattern([None if name == "**" else compile_part(name) for name in names], line.startswith("!"))


class Position(NamedTuple):
    """How far each pattern has matched a path. The last that matches it, or a folder above it, decides."""

    patterns: list[tuple[AnchoredPattern, set[int]]]

    @classmethod
    def at_top(cls, lines: Iterable[str]) -> Position:
        patterns = [
            _parse(line.strip()) for line in lines if line.strip() not in ("", "!") and not line.startswith("#")
        ]
        return cls([(pattern, pattern.start()) for pattern in patterns])

    def enter(self, name: str) -> Position:
        moved = ((pattern, pattern.advance(places, name)) for pattern, places in self.patterns)
        return Position([each for each in moved if each[1]]) if self.patterns else self

    def follow(self, path: str) -> Position:
        position = self
        for name in filter(None, path.split("/")):
            position = position.enter(name)
        return position

    @property
    def is_excluded(self) -> bool:
        deciding = (pattern for pattern, places in reversed(self.patterns) if len(pattern.parts) in places)
        return not next(deciding, AnchoredPattern([], True)).is_exception

    @property
    def may_hold_exceptions(self) -> bool:
        return any(pattern.is_exception for pattern, _ in self.patterns)
