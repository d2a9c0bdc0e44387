"""The steps that carry one side's changes to the other, and the reasons for which one is not taken."""

import os
from typing import Literal

from .paths import above, parent_of
from .tree import is_folder

Verdict = Literal[
    # The other side has changed it too.
    "conflict",
    # The host's git would run it, or lose by it.
    "unsafe",
    "ignored",
    # It is not asked for, or is no change that matters.
    "dropped",
]


class Step:
    """One entry to write or remove, unless there is a verdict against that."""

    __slots__ = ("new", "old", "path", "verdict", "why")

    def __init__(
        self, path: str, old: os.stat_result | None, new: os.stat_result | None, verdict: Verdict | None = None
    ) -> None:
        """`old` is what the side to be written has there, and `new` what the other has."""
        self.path = path
        self.old = old
        self.new = new
        self.verdict = verdict
        self.why = ""

    @property
    def kind(self) -> Literal["added", "modified", "deleted"]:
        if self.new is None:
            return "deleted"
        return "added" if self.old is None else "modified"

    @property
    def makes_folder(self) -> bool:
        return is_folder(self.new) and not is_folder(self.old)

    @property
    def removes_folder(self) -> bool:
        return is_folder(self.old) and not is_folder(self.new)


def in_order(steps: list[Step]) -> list[Step]:
    """Sort steps so that each folder is followed by what it holds."""
    return sorted(steps, key=lambda step: step.path.replace("/", "\0"))


def spread_verdicts(steps: list[Step], mount_points: list[str]) -> None:
    """Hold back the steps that depend on those held back.

    Nothing is made in a folder that is not made, and no folder is removed while it holds something. A folder that was
    made only for what is left out, or for a mount point, is left out too.
    """
    unmade: dict[str, Step] = {}
    for step in steps:
        if not step.verdict and (parent := unmade.get(parent_of(step.path))):
            step.verdict = parent.verdict
            step.why = parent.why
        if step.verdict and step.makes_folder:
            unmade[step.path] = step
    held: dict[str, Verdict] = {folder: "dropped" for point in mount_points for folder in above(point)}
    needed = set()
    for step in reversed(steps):
        if not step.verdict and step.path in held:
            if step.removes_folder and step.new:
                step.verdict = "conflict" if held[step.path] != "dropped" else "dropped"
            elif step.removes_folder or (step.makes_folder and not step.old and step.path not in needed):
                step.verdict = "dropped"
        if not step.verdict:
            needed.add(parent_of(step.path))
        elif held.get(parent_of(step.path), "dropped") == "dropped":
            held[parent_of(step.path)] = step.verdict
