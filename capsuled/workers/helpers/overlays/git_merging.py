"""Carrying one repository's changes across, by what they mean to git.

File by file, a branch that one side has packed and the other has moved would be no conflict, and a commit would be
lost. So refs are compared by name and value. No object is ever replaced or removed, and an apply deletes no ref.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ....link.overlay_messages import CheckoutReport
from . import git_hidden
from .git.objects import Commit, Objects, descends, history
from .git.refs import RefWriter, read_refs
from .git_checkout import STATE, CheckoutMerge
from .manifest import COPY, HOST
from .pair import Pair
from .paths import above, is_within, join, name_of, parent_of
from .steps import Step
from .target import Target
from .tree import is_folder

OBJECTS = re.compile(r"objects(?:/(?:pack|[0-9a-f]{2})(?:/(?:[0-9a-f]+|(?:pack|loose)-[0-9a-f]+\.\w+))?)?")
# Notes that git keeps for a person's convenience. Where both sides have changed one, each keeps its own.
NOTES = re.compile(r"(?:worktrees/[^/]+/)?(?:COMMIT_EDITMSG|FETCH_HEAD|ORIG_HEAD|AUTO_MERGE|gc\.log|info/refs)")
LOGS = re.compile(r"(?:worktrees/[^/]+/)?logs(?:/.*)?", re.DOTALL)
STASH = "refs/stash"
# The name for commits that were made on no branch.
DETACHED = "refs/heads/detached"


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
        kind, short = ("heads", "stash") if self.name == STASH else self.name.removeprefix("refs/").partition("/")[::2]
        name = f"refs/{kind}/{short.replace('/', '-')}"
        if self.is_conflict and self.new:
            return f"{name}.capsule-{self.new[:7]}"
        return f"{name}.before-{self.old[:7]}" if self.is_rewrite and self.old else None


class Merge:
    """Judges and carries over the changes to one repository that both sides have."""

    def __init__(self, pair: Pair, side: int, folder: str, refs: dict[str, str], *, keeps_objects: bool) -> None:
        """`folder` is the repository's git folder, and `refs` are those of the side that the changes come from."""
        self._pair = pair
        self._side = side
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
        # Why refs or an index are in conflict, where that is not that both sides have changed them.
        self.causes: set[str] = set()
        # The checkouts in which the two sides have different branches.
        self.checkouts: list[CheckoutReport] = []

    def has(self, path: str) -> bool:
        """Say whether a path is this repository's own, and not a submodule's."""
        return is_within(path, self.folder) and not is_within(path, join(self.folder, "modules"))

    def _find(self, id: str | None) -> Commit | None:
        """Read a commit. The host's copy comes first, since a capsule could forge one."""
        first, second = self._their_objects, self._our_objects
        if not self._is_apply:
            first, second = second, first
        return first.commit(id) or second.commit(id)

    def new_commits(self, move: Move) -> Iterator[Commit]:
        """Yield the commits of a ref that the other side does not have, newest first."""

        def find_new(id: str) -> Commit | None:
            return None if self._their_objects.commit(id) else self._our_objects.commit(id)

        return history(find_new, move.new or "")

    def judge(self, own_steps: list[Step], all_steps: list[Step], *, is_forced: bool) -> list[Step]:
        """Find the moves of refs, correct the verdicts on the steps, and return any further steps that are needed.

        With `is_forced`, our side is to win, so nothing is held back for the other's checkout.
        """
        if not own_steps and self._ours == self._agreed:
            return []
        self._steps = {step.path.removeprefix(join(self.folder, "")): step for step in own_steps}
        for name, step in self._steps.items():
            self._judge_file(name, step)
        self._theirs = read_refs(self._target, self.folder)
        names = {name for name, _ in self._ours.items() ^ self._agreed.items()}
        moves = [move for name in sorted(names) if (move := self._judge_ref(name))]
        self.moves = list(map(self._sparing_hidden_files, self._with_clashes_marked(moves)))
        worktrees = {match[1] or "" for name in self._steps if (match := STATE.fullmatch(name))}
        for worktree in () if is_forced else worktrees:
            self._judge_checkout(worktree, all_steps)
        self._pair.manifest.agree_on_refs(self.folder, dict(self._agreed))
        return self._missing_objects()

    def _with_clashes_marked(self, moves: list[Move]) -> list[Move]:
        """Put deletions first, and make a conflict of a ref `a/b` where the other side keeps an `a`, or the reverse."""
        deletions = [move for move in moves if move.new is None]
        kept = self._theirs.keys() - {move.name for move in deletions}
        folders = {folder for name in kept for folder in above(name)}

        def marked(move: Move) -> Move:
            is_clash = move.name in folders or not kept.isdisjoint(above(move.name))
            return move._replace(is_conflict=True) if is_clash else move

        return deletions + [marked(move) for move in moves if move.new]

    def _read(self, id: str) -> bytes:
        return self._their_objects.read(id) or self._our_objects.read(id)

    def _deletes_hidden(self, deleted: Iterable[str]) -> bool:
        """Say whether an apply would take the deletion of a hidden file along, and note that as a cause."""
        if not (self._is_apply and self._pair.hiding.has_rules and name_of(self.folder) == ".git"):
            return False
        if paths := git_hidden.hidden_among(self._pair.hiding, parent_of(self.folder), deleted):
            self.causes.add(git_hidden.explain(paths))
        return bool(paths)

    def _sparing_hidden_files(self, move: Move) -> Move:
        is_branch = move.name.startswith("refs/heads/")
        if is_branch and self._deletes_hidden(git_hidden.deleted_by(self.new_commits(move), self._find, self._read)):
            return move._replace(is_conflict=True)
        return move

    def _unstaged_by(self, checkout: CheckoutMerge) -> Iterator[str]:
        """Yield the files whose deletion our side has staged, and that the other side's index has."""
        if checkout.source.index:
            missing = map(os.fsdecode, checkout.target.staged().keys() - checkout.source.staged().keys())
            yield from git_hidden.among_files_of(self._find(checkout.source.commit), missing, self._read)

    def _judge_file(self, name: str, step: Step) -> None:
        if is_within(name, "objects") and self._keeps_objects and not name.endswith("alternates"):
            step.verdict = None if step.new and not step.old and OBJECTS.fullmatch(name) else "dropped"
        elif LOGS.fullmatch(name) and (self._is_apply or step.verdict):
            step.verdict = None if self._only_grows(step) else "dropped"
        elif NOTES.fullmatch(name) and step.verdict:
            step.verdict = "dropped"
        elif name.startswith("worktrees") and self._is_apply and step.new is None and self._is_pruned(name):
            # In the capsule the host's other worktrees look gone, so git prunes them.
            step.verdict = "dropped"
        elif step.makes_folder and not step.old and not name.startswith("worktrees/"):
            # Git removes its folders when they are empty, and makes them again.
            step.verdict = None

    def _is_pruned(self, name: str) -> bool:
        """Say whether a path is that of a worktree which our side no longer has, or of the folder of them all."""
        return not self._source.look(join(self.folder, "/".join(name.split("/")[:2])))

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
        if not name.startswith("refs/tags/") and descends(self._find, new, old):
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

    def _judge_checkout(self, worktree: str, all_steps: list[Step]) -> None:
        """Carry a checkout's state and its current branch together, or hold them back with the branch's files."""
        matches = ((STATE.fullmatch(name), step) for name, step in self._steps.items() if not NOTES.fullmatch(name))
        state = {m[0].removeprefix(worktree): step for m, step in matches if m and (m[1] or "") == worktree}
        folder = join(self.folder, worktree).removesuffix("/")
        checkout = CheckoutMerge(self._pair, self._side, folder, (self._ours, self._theirs))
        moved = {move.name: None if move.is_conflict else move.new for move in self.moves}
        is_refused = "index" in state and self._deletes_hidden(self._unstaged_by(checkout))
        outcome = checkout.judge(state, moved, self._find, is_refused=is_refused)
        ours, theirs = checkout.source.head, checkout.target.head
        if outcome.is_conflict:
            # The branch that the other side has checked out cannot move without its index.
            self.moves = [move._replace(is_conflict=True) if move.name == theirs else move for move in self.moves]
        if outcome.is_parted and self._is_apply and not self._their_objects.commit(ours) and self._find(ours):
            self.moves.append(Move(DETACHED, None, ours, is_conflict=True))
        if "index" in state and state["index"].verdict:
            checkout.hold_back_files(all_steps)
        if ours != theirs and (outcome.is_parted or ("HEAD" in state and not outcome.is_conflict)):
            self.checkouts.append(checkout.report(follows=not outcome.is_parted))

    def _missing_objects(self) -> list[Step]:
        """Make steps for the objects that the other side has pruned, if a commit that is to arrive is among them."""
        commits = (commit.id for move in self.moves for commit in self.new_commits(move))
        if all(f"objects/{id[:2]}/{id[2:]}" in self._steps for id in commits):
            return []
        steps = []
        waiting = ["objects"]
        for folder in waiting:
            listing = self._source.listing(join(self.folder, folder))
            for name, found in listing.entries.items() if listing else ():
                if OBJECTS.fullmatch(inner := f"{folder}/{name}"):
                    waiting += [inner] * is_folder(found)
                    if inner not in self._steps and not self._target.look(join(self.folder, inner)):
                        steps.append(Step(join(self.folder, inner), None, found))
        return steps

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
