"""Taking the steps of a plan.

Each new entry is built under a temporary name, a new folder with all that it holds, and then renamed into place. Others
may go on writing, so the old entry is checked again as it is replaced. Each step is journaled, so that one that is cut
short can be finished or undone.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from capsule_client.trees.removal import remove_tree
from capsule_client.trees.writing import is_being_written

from ....link.overlay_messages import ChangeCounts
from ....linux.descriptors import closing
from ....linux.paths import FOLDER
from .content import MODE_BITS, reliable_stamp
from .creating import PERMISSIONS, Creator, set_mode
from .journal import Intent
from .manifest import Agreed
from .pair import Pair
from .paths import above, parent_of
from .steps import Step
from .swapping import Swap, Version
from .target import Target
from .tree import is_folder


def _with_contents(steps: list[Step]) -> Iterator[list[Step]]:
    """Group the steps that make entries: a folder where there was nothing is one with all that it holds."""
    group: list[Step] = []
    within = None
    for step in steps:
        if within and step.path.startswith(within):
            group.append(step)
        elif step.new and not is_folder(step.old):
            if group:
                yield group
            group = [step]
            within = None if step.old else f"{step.path}/"
    if group:
        yield group


def _swap_of(parent: int, intent: Intent) -> Swap:
    return Swap(parent, intent.path[-1], intent.temporary, intent.old, intent.new)


def settle(target: Target, parent: int, intent: Intent, kept: list[str]) -> bool:
    """Bring a step to its end, from any stage, and say whether its swap stands.

    If another's copy had to be kept under a new name, that path is added to `kept`.
    """
    swap = _swap_of(parent, intent)
    with target.rights.assumed():
        if intent.stage == "building":
            with contextlib.suppress(FileNotFoundError):
                remove_tree(intent.temporary, parent, force=True)
            return False
        if intent.stage == "swapping" and swap.settle():
            return True
    target.journal.write(intent._replace(stage="undoing"))
    with target.rights.assumed():
        if name := swap.discard():
            kept.append("/".join((*intent.path[:-1], name)))
    return False


def recover(target: Target) -> None:
    """Finish or undo the step at which earlier writing was cut short."""
    if intent := target.journal.read():
        with target.folder("/".join(intent.path[:-1])) as parent:
            if parent is not None:
                settle(target, parent, intent, [])
        target.journal.write(None)


class StepWriter:
    """Writes one side's changes to the other, and notes in the manifest what both then agree on."""

    # Whether others may write to the target meanwhile.
    has_rivals = True

    def __init__(self, pair: Pair, side: int, target: Target) -> None:
        self._pair = pair
        self._side = side
        self._target = target
        self.creator = Creator(pair.side(side), side, pair.contents, target)
        self._temporary = f".capsuled-{os.urandom(6).hex()}"
        self.done: list[Step] = []
        # Entries that others changed meanwhile or have open for writing, and their copies that had to make way.
        self.overtaken: dict[str, None] = {}
        self.kept: list[str] = []

    def write(self, steps: list[Step]) -> None:
        """Make new entries, then remove old ones from the deepest up, and last set modes, which may forbid all that."""
        for group in _with_contents(steps):
            self._take(group)
        for step in reversed(steps):
            if not step.new or step.removes_folder:
                self._take([step])
        for step in reversed(steps):
            if step.old and is_folder(step.new):
                self._set_mode(step)
        self._target.journal.write(None)

    def _is_beneath_overtaken(self, path: str) -> bool:
        return bool(self.overtaken) and any(folder in self.overtaken for folder in above(path))

    def _take(self, group: list[Step]) -> None:
        """Write or remove one entry, with the steps for what a new folder holds."""
        step = group[0]
        with self._target.folder(parent_of(step.path)) as parent:
            if parent is None or self._is_beneath_overtaken(step.path) or not self._replace(parent, group):
                self.overtaken[step.path] = None

    def _replace(self, parent: int, group: list[Step]) -> bool:
        """Build the new entry and put it in place. Says whether that was done, or is needless as its source is gone."""
        step = group[0]
        target = self._target
        intent = Intent(tuple(step.path.split("/")), self._temporary, "building", step.old and Version.of(step.old))
        made = []
        is_placed = False
        try:
            if step.new:
                target.journal.write(intent)
                if not (made := self._build(parent, group)):
                    return True
                intent = intent._replace(new=Version.of(os.lstat(intent.temporary, dir_fd=parent)))
                # Building takes time, in which the folder may have been moved.
                if not target.is_still_at(parent, parent_of(step.path)):
                    return False
            if step.old and self.has_rivals:
                # Until the journal has the new stage, a failure must be settled as one while building.
                target.journal.write(intent._replace(stage="swapping"))
                intent = intent._replace(stage="swapping")
            with target.rights.assumed():
                is_placed = self._put(step, _swap_of(parent, intent))
        except OSError as error:
            error.filename = error.filename if error.filename in (each.path for each in group) else step.path
            if error.errno != errno.ENOENT:
                raise
        finally:
            is_placed = is_placed or settle(target, parent, intent, self.kept)
        if is_placed:
            self._note(parent, group, intent, made)
        return is_placed

    def _build(self, parent: int, group: list[Step]) -> list[tuple[str, Agreed]]:
        """Make a new entry under the temporary name, and describe all that was made."""
        step, *inner = group
        if (entry := self.creator.create(step, parent, self._temporary)) is None:
            return []
        if not is_folder(step.new):
            return [(step.path, entry)]
        if step.old:
            # What it holds comes in steps of its own, and its mode after those.
            return [(step.path, entry._replace(mode=stat.S_IFDIR | 0o700))]
        with closing(os.open(self._temporary, FOLDER, dir_fd=parent)) as fd:
            made = self.creator.create_within(fd, inner, step.path)
        self.creator.finish(step, parent, self._temporary)
        return [(step.path, entry), *made]

    def _put(self, step: Step, swap: Swap) -> bool:
        """Begin to put the new entry in the old one's place, and say whether that is already the end of it."""
        if step.old is None:
            swap.begin()
            return not swap.is_staged()
        # Replacing a file changes the time of its other hard links, and a folder's changes with its entries.
        has_own_time = step.old.st_nlink == 1 and not is_folder(step.old)
        if not has_own_time or os.lstat(swap.name, dir_fd=swap.parent).st_ctime_ns == step.old.st_ctime_ns:
            swap.begin()
        return False

    def _note(self, parent: int, group: list[Step], intent: Intent, made: list[tuple[str, Agreed]]) -> None:
        manifest = self._pair.manifest
        if not made:
            manifest.agree(group[0].path, None)
        elif not is_folder(group[0].new):
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(intent.path[-1], dir_fd=parent)
                made[0][1].stamps[1 - self._side] = reliable_stamp(found) if Version.of(found) == intent.new else 0
        for path, entry in made:
            manifest.agree(path, entry)
        paths = {path for path, _ in made}
        self.done += [step for step in group if step.path in paths or not step.new]

    def _set_mode(self, step: Step) -> None:
        """Give a folder its new mode, unless another has changed that meanwhile."""
        assert step.old is not None and step.new is not None
        expected = step.old.st_mode & PERMISSIONS if is_folder(step.old) else 0o700
        with self._target.folder(step.path) as fd:
            is_ours = step.path not in self.overtaken and not self._is_beneath_overtaken(step.path)
            if fd is None or not is_ours or os.fstat(fd).st_mode & PERMISSIONS != expected:
                self.overtaken[step.path] = None
                return
            with self._target.rights.assumed():
                set_mode(fd, step.new.st_mode)
        self._pair.manifest.agree(step.path, Agreed(step.new.st_mode & MODE_BITS, 0, 0, [0, 0]))
        self.done += [step] * is_folder(step.old)


def count_kinds(steps: list[Step], pair: Pair) -> ChangeCounts:
    """Count steps by their kind, leaving out git's own files."""
    kinds = [step.kind for step in steps if not pair.contents.is_gits(f"{step.path}/")]
    return {"added": kinds.count("added"), "modified": kinds.count("modified"), "deleted": kinds.count("deleted")}


class SoleWriter(StepWriter):
    """Writes to a copy that nobody else is writing to. An exchange would make an overlay copy each old file up."""

    has_rivals = False

    def _put(self, step: Step, swap: Swap) -> bool:
        parent, name = swap.parent, swap.name
        if step.old and stat.S_ISREG(step.old.st_mode) and is_being_written(name, parent):
            return False
        if is_folder(step.old):
            try:
                os.rmdir(name, dir_fd=parent)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EBUSY):
                    return False
                raise
        elif step.old and (step.new is None or is_folder(step.new)):
            os.unlink(name, dir_fd=parent)
        if step.new:
            os.rename(swap.temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        return True
