"""Planning how one side's changes are carried to the other."""

import os
import stat
from collections.abc import Container, Sequence

from ....link.overlay_messages import CheckoutReport
from .git.refs import read_refs
from .git_merging import Merge
from .manifest import COPY, HOST, Agreed
from .pair import Pair
from .paths import above, is_within, join, name_of, parent_of
from .scanning import Difference
from .steps import Step, in_order, spread_verdicts
from .target import Target
from .tree import is_folder
from .writing import StepWriter

MOUNTED = "the host has something mounted there, which the capsule never saw"


class Transfer:
    """The changes of one side. `compare` turns them into steps, the caller adds verdicts, and `settle` ends that."""

    def __init__(self, pair: Pair, side: int) -> None:
        """Scan a side. This does not touch the other."""
        self._pair = pair
        self.side = side
        self._other = HOST if side == COPY else COPY
        pair.recover_manifest()
        source = pair.side(side)
        # Refs are read before objects are looked for, so that none is carried without its objects.
        self._refs = {
            folder: read_refs(source, folder)
            for folder in pair.manifest.repositories
            if source.look(join(folder, "HEAD")) and not any(is_within(folder, at) for at in pair.overlay["covered"])
        }
        self.scan = pair.scan(side, self._refs)
        self.steps: list[Step] = []
        self.merges: list[Merge] = []

    @property
    def is_empty(self) -> bool:
        agreed = self._pair.manifest.repositories
        return not self.scan.differences and all(refs == agreed[folder] for folder, refs in self._refs.items())

    def compare(self, *, keeps_objects: bool = True, forced: Sequence[str] = ()) -> None:
        """Look at the other side, and make a step of each change that it lacks. Beneath `forced`, our side will win."""
        if self.is_empty:
            return
        pair = self._pair
        self._source = pair.side(self.side)
        self._target = pair.side(self._other)
        new_folders = set()
        for difference in self.scan.differences:
            is_in_new_folder = parent_of(difference.path) in new_folders
            if step := self._step(difference, None if is_in_new_folder else self._target.look(difference.path)):
                self.steps.append(step)
                if step.makes_folder:
                    new_folders.add(step.path)
        if more := self._missing_folders() + self._left_in_removed_folders():
            self.steps = in_order(self.steps + more)
        self._mark_mounted()
        gits = [step for step in self.steps if pair.contents.is_gits(f"{step.path}/")] if self._refs else []
        for folder, refs in self._refs.items():
            self.merges.append(merge := Merge(pair, self.side, folder, refs, keeps_objects=keeps_objects))
            is_forced = any(is_within(folder, path) for path in forced)
            if more := merge.judge([step for step in gits if merge.has(step.path)], self.steps, is_forced=is_forced):
                self.steps = in_order(self.steps + more)

    def _step(self, difference: Difference, old: os.stat_result | None) -> Step | None:
        """Make the step for a change, or return None if the other side has made the same."""
        path, base, new = difference
        manifest = self._pair.manifest
        if is_folder(old) and is_folder(new) and not (base and stat.S_ISDIR(base.mode)):
            is_untouched = True
        elif old is None or base is None:
            is_untouched = old is None and base is None
        else:
            is_untouched = bool(self._pair.contents.matching(self._target, self._other, path, old, base))
        if old is None and new is None:
            manifest.agree(path, None)
            return None
        if (
            old
            and new
            and not (is_untouched and base and not is_folder(new))
            and (entry := self._equal(path, old, new))
        ):
            manifest.agree(path, entry)
            return None
        return Step(path, old, new, None if is_untouched else "conflict")

    def _equal(self, path: str, old: os.stat_result, new: os.stat_result) -> Agreed | None:
        """Describe an entry if both sides have it alike."""
        contents = self._pair.contents
        if not (is_folder(new) or old.st_size == new.st_size or contents.counts_by_meaning(path)):
            return None
        ours = contents.describe(self._source, self.side, path, new)
        theirs = ours and contents.matching(self._target, self._other, path, old, ours)
        if ours and theirs:
            ours.stamps[self._other] = theirs.stamps[self._other]
            return ours
        return None

    def _missing_folders(self) -> list[Step]:
        """Make a conflict of each folder that a step writes in, and that the other side has removed."""
        known = {"", *(step.path for step in self.steps)}
        steps = []
        for folder in {parent_of(step.path) for step in self.steps if step.new}:
            for path in (folder, *above(folder)):
                if path not in known and not is_folder(old := self._target.look(path)):
                    steps.append(Step(path, old, self._source.look(path), "conflict"))
                known.add(path)
        return steps

    def _left_in_removed_folders(self) -> list[Step]:
        """Make a conflict of each entry that the other side has added to a folder that is to be removed."""
        known = {step.path for step in self.steps}.union(self._pair.overlay["covered"])
        waiting = [step.path for step in self.steps if step.removes_folder]
        steps = []
        for folder in waiting:
            listing = self._target.listing(folder)
            for name, found in listing.entries.items() if listing else ():
                if (path := join(folder, name)) not in known:
                    steps.append(Step(path, found, None, "conflict"))
                    waiting += [path] * is_folder(found)
        return steps

    def _mark_mounted(self) -> None:
        if self._target.mount_points:
            for step in self.steps:
                if self._target.is_under_a_mount(step.path):
                    step.verdict = "conflict"
                    step.why = MOUNTED

    def drop_ignored(self, *, wanted: Container[str] = (), only_conflicts: bool = False) -> None:
        """Leave out the changes to what git ignores, on each side that has the entry, unless it is in `wanted`."""
        ours = self._pair.ignores(self.side)
        theirs = self._pair.ignores(self._other)
        ignored = []
        for step in self.steps:
            is_open = step.verdict == "conflict" or not (step.verdict or only_conflicts)
            sides = ((ours, step.new), (theirs, step.old))
            if is_open and all(ignores.has(step.path, is_folder(found)) for ignores, found in sides if found):
                ignored.append(step)
        named = [step.path for step in ignored if step.path in wanted]
        for step in ignored:
            if not any(is_within(step.path, path) or is_within(path, step.path) for path in named):
                step.verdict = "ignored"

    def settle(self) -> list[Step]:
        """Spread the verdicts, and return the steps that are left to take."""
        spread_verdicts(self.steps, self._pair.overlay["covered"])
        return [step for step in self.steps if not step.verdict]

    def checkouts(self) -> list[CheckoutReport]:
        return [checkout for merge in self.merges for checkout in merge.checkouts]

    def conflicts(self) -> list[str]:
        """List the paths that both sides have changed. A folder stands for all that it holds."""
        paths = {step.path: step for step in self.steps if step.verdict == "conflict"}
        files = [path for path in paths if parent_of(path) not in paths]
        refs = [join(merge.folder, move.name) for merge in self.merges for move in merge.moves if move.is_conflict]
        return files + refs

    def carry_out(self, writer: StepWriter, target: Target, steps: list[Step], *, is_in_use: bool = True) -> None:
        """Take these steps and move the refs. Git's objects come first, so that nothing names a missing one."""
        stores = tuple(join(merge.folder, "objects/") for merge in self.merges)
        self._pair.manifest.begin_writing(self._other, [step.path for step in steps] if is_in_use else [])
        try:
            writer.write([step for step in steps if step.path.startswith(stores)])
            writer.write([step for step in steps if not step.path.startswith(stores)])
            for merge in self.merges:
                if not any(map(merge.has, writer.overtaken)):
                    writer.overtaken |= dict.fromkeys(merge.carry_out(target))
            self._pair.manifest.end_writing()
        finally:
            self.finish()

    def finish(self) -> None:
        """Store what has been agreed on."""
        self._register_repositories()
        self._pair.manifest.commit_if_there_is_room()

    def _register_repositories(self) -> None:
        """Note the refs of each repository that both sides have just come to share. They are merged from now on."""
        pair = self._pair
        pair.copy.refresh()
        for path, base, found in self.scan.differences:
            if found and not base and name_of(path) == "HEAD" and pair.contents.is_gits(path):
                folder = parent_of(path)
                if pair.manifest.get(path) and pair.manifest.get(join(folder, "objects")):
                    pair.host.refresh()
                    equal = read_refs(pair.copy, folder).items() & read_refs(pair.host, folder).items()
                    pair.manifest.agree_on_refs(folder, dict(equal))
