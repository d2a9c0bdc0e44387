"""Carrying one repository's changes across, by what they mean to git.

File by file, a branch that one side has packed and the other has moved would be no conflict, and a commit would be
lost. So refs are compared by name and value. No object is ever replaced or removed, and an apply deletes no ref.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from .git.index import parse_index
from .git.objects import Commit, Objects, descends, history
from .git.refs import RefWriter, read_refs
from .manifest import COPY, HOST
from .pair import Pair
from .paths import is_within, join
from .steps import Step
from .target import Target
from .tree import Tree, is_folder

OBJECTS = re.compile(r"objects(?:/(?:pack|[0-9a-f]{2})(?:/(?:[0-9a-f]+|(?:pack|loose)-[0-9a-f]+\.\w+))?)?")
# Notes that git keeps for a person's convenience. Where both sides have changed one, each keeps its own.
NOTES = re.compile(r"(?:worktrees/[^/]+/)?(?:COMMIT_EDITMSG|FETCH_HEAD|ORIG_HEAD|AUTO_MERGE|gc\.log|info/refs)")
LOGS = re.compile(r"(?:worktrees/[^/]+/)?logs(?:/.*)?", re.DOTALL)
# What says which commit is checked out, what is staged, and what merge or rebase is under way.
STATE = re.compile(r"(worktrees/[^/]+/)?(?:index|[A-Z_]+|sharedindex\..*|(?:rebase-\w+|sequencer|reftable)(?:/.*)?)")
STASH = "refs/stash"


class Move(NamedTuple):
    """A new value for a ref. None stands for no ref."""

    name: str
    old: str | None
    new: str | None
    # Whether both sides have moved it, each its own way.
    is_conflict: bool = False
    # Whether the old commit is not among the new one's ancestors.
    is_rewrite: bool = False

    @property
    def spare_name(self) -> str | None:
        """The ref under which an apply keeps the commit that this one does not end up at."""
        name = "refs/heads/stash" if self.name == STASH else self.name
        if self.is_conflict and self.new:
            return f"{name}.capsule-{self.new[:7]}"
        return f"{name}.before-{self.old[:7]}" if self.is_rewrite and self.old else None


class Merge:
    """Judges and carries over the changes to one repository that both sides have."""

    def __init__(self, pair: Pair, side: int, folder: str, refs: dict[str, str], *, keeps_objects: bool) -> None:
        """`folder` is the repository's git folder, and `refs` are those of the side that the changes come from."""
        self._pair = pair
        self._is_apply = side == COPY
        self._source = pair.side(side)
        self._target = pair.side(HOST if self._is_apply else COPY)
        self.folder = folder
        self._ours = refs
        self._agreed = dict(pair.manifest.repositories.get(folder, {}))
        self._keeps_objects = keeps_objects
        self._our_objects = Objects(self._source, folder)
        self._their_objects = Objects(self._target, folder)
        self.moves: list[Move] = []

    def has(self, path: str) -> bool:
        """Say whether a path is this repository's own, and not a submodule's."""
        return is_within(path, self.folder) and not is_within(path, join(self.folder, "modules"))

    def _find(self, id: str | None) -> Commit | None:
        return self._our_objects.commit(id) or self._their_objects.commit(id)

    def new_commits(self, move: Move) -> Iterator[Commit]:
        """Yield the commits of a ref that the other side does not have, newest first."""

        def find_new(id: str) -> Commit | None:
            return None if self._their_objects.commit(id) else self._our_objects.commit(id)

        return history(find_new, move.new or "")

    def judge(self, steps: list[Step]) -> None:
        """Find the moves of refs, and correct the verdicts on the steps for this repository's files."""
        if not steps and self._ours == self._agreed:
            return
        self._steps = {step.path.removeprefix(join(self.folder, "")): step for step in steps}
        for name, step in self._steps.items():
            self._judge_file(name, step)
        self._theirs = read_refs(self._target, self.folder)
        names = {name for name, _ in self._ours.items() ^ self._agreed.items()}
        self.moves = [move for name in sorted(names) if (move := self._judge_ref(name))]
        worktrees = {match[1] or "" for name in self._steps if (match := STATE.fullmatch(name))}
        for worktree in worktrees:
            self._judge_checkout(worktree)
        self._pair.manifest.agree_on_refs(self.folder, dict(self._agreed))

    def _judge_file(self, name: str, step: Step) -> None:
        if is_within(name, "objects") and self._keeps_objects and not name.endswith("alternates"):
            step.verdict = None if step.new and not step.old and OBJECTS.fullmatch(name) else "dropped"
        elif LOGS.fullmatch(name) and (self._is_apply or step.verdict):
            step.verdict = None if self._only_grows(step) else "dropped"
        elif NOTES.fullmatch(name) and step.verdict:
            step.verdict = "dropped"
        elif step.makes_folder and not step.old and not name.startswith("worktrees/"):
            # Git removes its folders when they are empty, and makes them again.
            step.verdict = None

    def _only_grows(self, step: Step) -> bool:
        """Say whether writing a reflog would keep all of the entries that it has."""
        if step.new is None or step.old is None or is_folder(step.new):
            return step.old is None
        return (self._source.read(step.path) or b"").startswith(self._target.read(step.path) or b"\0")

    def _agree(self, name: str, value: str | None) -> None:
        if value:
            self._agreed[name] = value
        else:
            self._agreed.pop(name, None)

    def _judge_ref(self, name: str) -> Move | None:
        """Return the move of a ref that our side has changed, if the other is to follow."""
        new = self._ours.get(name)
        old = self._theirs.get(name)
        is_untouched = old == self._agreed.get(name)
        if new == old or (new is None and not is_untouched):
            self._agree(name, new)
            return None
        if new is None or old is None:
            return None if new is None and self._is_apply else Move(name, old, new)
        if name == STASH:
            return self._judge_stash(old, new)
        if descends(self._find, new, old):
            return Move(name, old, new)
        if is_untouched:
            return Move(name, old, new, is_rewrite=self._is_apply and not name.startswith("refs/remotes/"))
        if descends(self._find, old, new) or name.startswith("refs/remotes/"):
            self._agree(name, new)
            return None
        return Move(name, old, new, is_conflict=True)

    def _judge_stash(self, old: str, new: str) -> Move | None:
        """Move the stash only with its reflog, which is what holds its older entries."""
        log = self._steps.get(f"logs/{STASH}")
        if log and not log.verdict:
            return Move(STASH, old, new)
        is_known = new.encode() in (self._target.read(join(self.folder, f"logs/{STASH}")) or b"")
        return None if is_known else Move(STASH, old, new, is_conflict=True)

    def _head(self, tree: Tree, worktree: str) -> str:
        """Return the branch that is checked out on one side, or else the commit."""
        return os.fsdecode(tree.read(join(self.folder, f"{worktree}HEAD")) or b"").strip().removeprefix("ref: ")

    def _stages_nothing(self, tree: Tree, worktree: str, commit: str) -> bool:
        index = parse_index(tree.read(join(self.folder, f"{worktree}index")) or b"")
        found = self._find(commit)
        return bool(index and found and index.tree == found.tree)

    def _judge_checkout(self, worktree: str) -> None:
        """Carry a checkout's `HEAD`, index and current branch together, or hold them all back."""
        state = [
            step for name, step in self._steps.items() if (m := STATE.fullmatch(name)) and (m[1] or "") == worktree
        ]
        our_head = self._head(self._source, worktree)
        their_head = self._head(self._target, worktree)
        next_head = our_head if f"{worktree}HEAD" in self._steps else their_head
        move = next((move for move in self.moves if move.name == next_head), None)
        index = self._steps.get(f"{worktree}index")
        if index and index.verdict == "conflict":
            # An index that stages nothing holds no work, so it may give way.
            our_commit = self._ours.get(our_head, our_head)
            their_commit = self._theirs.get(their_head, their_head)
            next_commit = move.new if move else self._theirs.get(next_head, next_head)
            if next_commit == their_commit and self._stages_nothing(self._source, worktree, our_commit):
                index.verdict = "dropped"
            elif next_commit == our_commit and self._stages_nothing(self._target, worktree, their_commit):
                index.verdict = None
        if any(step.verdict == "conflict" for step in state) or (move and move.is_conflict):
            for step in state:
                step.verdict = step.verdict or "conflict"
            if move:
                self.moves[self.moves.index(move)] = move._replace(is_conflict=True)

    def carry_out(self, target: Target) -> list[str]:
        """Move the refs, once the objects are there. Returns the paths of those that git has moved or locked since."""
        writer = RefWriter(target, self._target, self.folder)
        overtaken = []
        for move in self.moves:
            spare = move.spare_name if self._is_apply else None
            is_kept = not spare or writer.move(spare, None, move.new if move.is_conflict else move.old)
            if is_kept and not move.is_conflict and writer.move(move.name, move.old, move.new):
                self._agree(move.name, move.new)
            elif not (is_kept and move.is_conflict):
                overtaken.append(join(self.folder, move.name))
        self._pair.manifest.agree_on_refs(self.folder, dict(self._agreed))
        return overtaken
