"""Carrying a checkout across: its `HEAD`, its index and its current branch go together or not at all.

If they do not, neither do the files that differ only because the two sides have other commits checked out. Git would
take those for edits, and the next commit would sweep them in.
"""

import os
import re
import stat
from collections.abc import Callable
from typing import NamedTuple

from ....link.failures import printable
from ....link.overlay_messages import CheckoutReport
from .git.index import parse_index
from .git.objects import Commit
from .manifest import COPY, HOST
from .pair import Pair
from .paths import is_within, join, name_of, parent_of
from .steps import Step

# What says which commit is checked out, what is staged, and what merge or rebase is under way.
STATE = re.compile(r"(worktrees/[^/]+/)?(?:index|[A-Z_]+|sharedindex\..*|(?:rebase-\w+|sequencer|reftable)(?:/.*)?)")


class CheckoutSide:
    """A checkout as one side has it."""

    def __init__(self, pair: Pair, side: int, folder: str, refs: dict[str, str]) -> None:
        self.tree = pair.side(side)
        # The name of the branch or, if none is checked out, the commit.
        self.head = os.fsdecode(self.tree.read(join(folder, "HEAD")) or b"").strip().removeprefix("ref: ")
        self.commit = refs.get(self.head, self.head)
        self.index = parse_index(self.tree.read(join(folder, "index")) or b"")

    def stages_nothing(self, find: Callable[[str], Commit | None]) -> bool:
        commit = find(self.commit)
        return bool(self.index and commit and self.index.tree == commit.tree)

    def staged(self) -> dict[bytes, bytes]:
        return dict(zip(self.index.paths, self.index.ids, strict=True)) if self.index else {}


class Outcome(NamedTuple):
    """What becomes of a checkout."""

    # Whether it is held back as a conflict, and so its branch must be too.
    is_conflict: bool
    # Whether the two sides stay on different branches, each having gone its own way.
    is_parted: bool


def _object_id(source: CheckoutSide, step: Step, size: int) -> bytes | None:
    """Return the id that git would give to what a step writes."""
    import hashlib  # Kept out of the launcher, whose memory every capsule copies.

    if step.new is None or stat.S_ISDIR(step.new.st_mode):
        return None
    tree = source.tree
    data = os.fsencode(tree.read_link(step.path)) if stat.S_ISLNK(step.new.st_mode) else tree.read(step.path) or b""
    return hashlib.new("sha1" if size == 20 else "sha256", b"blob %d\0%b" % (len(data), data)).digest()


class CheckoutMerge:
    """Judges the steps of one checkout, whose own git folder is `folder`."""

    def __init__(self, pair: Pair, side: int, folder: str, refs: tuple[dict[str, str], dict[str, str]]) -> None:
        """`refs` has those of the side that the changes come from, and those of the other."""
        self._pair = pair
        self._side = side
        self._other = HOST if side == COPY else COPY
        self._folder = folder
        self._target_refs = refs[1]
        self.source = CheckoutSide(pair, side, folder, refs[0])
        self.target = CheckoutSide(pair, self._other, folder, refs[1])

    def _has_target_moved(self) -> bool:
        """Say whether the other side has changed its `HEAD` or what it stages."""
        for path in (join(self._folder, "HEAD"), join(self._folder, "index")):
            base = self._pair.manifest.get(path)
            found = self.target.tree.look(path)
            if base and found and not self._pair.contents.matching(self.target.tree, self._other, path, found, base):
                return True
        return False

    def judge(
        self,
        state: dict[str, Step],
        moved: dict[str, str | None],
        find: Callable[[str], Commit | None],
        *,
        is_refused: bool,
    ) -> Outcome:
        """Decide on the steps for the checkout's own files, which `state` has by name.

        `moved` has the new value of each ref that is to move, and None for one in conflict. With `is_refused`, the
        index must not cross.
        """
        source, target = self.source, self.target
        self._is_source_clean = source.stages_nothing(find)
        has_no_work = self._is_source_clean or self._side == HOST
        if source.head != target.head and state.keys() & {"HEAD", "index"} and has_no_work and self._has_target_moved():
            for step in state.values():
                step.verdict = "dropped"
            return Outcome(is_conflict=False, is_parted=True)
        head = source.head if "HEAD" in state else target.head
        commit = moved.get(head, self._target_refs.get(head, head))
        if (index := state.get("index")) and index.verdict == "conflict":
            # An index that stages nothing holds no work, so it may give way.
            if commit == target.commit and self._is_source_clean:
                index.verdict = "dropped"
            elif commit == source.commit and target.stages_nothing(find):
                index.verdict = None
        is_conflict = is_refused or commit is None or any(step.verdict == "conflict" for step in state.values())
        for step in state.values() if is_conflict else ():
            step.verdict = step.verdict or "conflict"
        return Outcome(is_conflict, is_parted=False)

    def hold_back_files(self, steps: list[Step]) -> None:
        """Drop the changes that came with the commit that is checked out. An edit on top of one is a conflict."""
        if not self._is_source_clean or name_of(self._folder) != ".git":
            return
        top = parent_of(self._folder)
        ours, theirs = self.source.staged(), self.target.staged()
        for step in steps:
            if step.verdict in (None, "conflict") and is_within(step.path, top):
                path = os.fsencode(step.path.removeprefix(join(top, "")))
                staged, other = ours.get(path), theirs.get(path)
                if staged != other and not (step.makes_folder and not step.old):
                    is_as_staged = _object_id(self.source, step, len(staged or other or b"")) == staged
                    step.verdict = "dropped" if is_as_staged else "conflict"

    def report(self, *, follows: bool) -> CheckoutReport:
        """Describe how the two sides' `HEAD`s differ."""
        host, copy = (self.source, self.target) if self._side == HOST else (self.target, self.source)
        return {
            "repository": printable(self._pair.inside(self._folder).removesuffix("/")),
            "host": printable(host.head[:300]),
            "capsule": printable(copy.head[:300]),
            "follows": follows,
        }
