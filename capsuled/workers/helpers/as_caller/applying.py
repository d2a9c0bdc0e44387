"""Writing an overlay's changes to its host folder. Runs in a helper; the host is touched with the caller's rights.

Everything is checked before anything is written. The host may go on writing, so each entry is checked again as it is
replaced. Each step is journaled, so that one that is cut short can be finished or undone.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from capsule_client.trees.removal import remove_tree

from ....link.failures import Failure, printable
from ....link.helper_messages import ChangeCounts, OnOverlay, Overlay
from ....linux.descriptors import closing
from ....linux.paths import FOLDER, openat2
from ...serving import Request
from ..common.baseline import PERMISSIONS, Path
from ..common.changes import Walk, baseline_of, open_part, renamed
from ..common.stacks import Layer, Node
from .conflicts import Conflicts
from .creating import create_entry
from .host_folder import HostFolder, shown
from .journal import Intent, Journal
from .swapping import Swap, Version

# What opening a folder gives once the host has moved or replaced it.
MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EXDEV)
# A time of change that no entry has, for one that the host wrote to as soon as it was applied.
OVERTAKEN = 1
REMEDY = "make the two copies of each equal, then apply again"


class Step(NamedTuple):
    """One change to write to the host."""

    path: Path
    # The host's entry as it was checked, and its time of change.
    old: Version | None
    changed: int | None
    # The mode of the capsule's entry.
    new: int | None

    @property
    def was_folder(self) -> bool:
        return bool(self.old and self.old.is_folder)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.new or 0)


class Application:
    """One run of applying an overlay's changes: `recover`, then `plan`, then `carry_out`."""

    def __init__(self, part: Overlay, prefix: str, stack: contextlib.ExitStack) -> None:
        assert part["host"] is not None
        self._view = open_part(part, prefix, stack)
        layer, fd = self._view.levels[-1]
        self._host = HostFolder(fd, layer.rights)
        self._baseline = baseline_of(part)
        self._conflicts = Conflicts(self._host, self._baseline, part["host"]["since"])
        self._journal = Journal(os.path.dirname(part["upper"]))
        # Entries that the host changed during the apply, and its copies that had to be kept under another name.
        self._skipped: dict[Path, None] = {}
        self._kept: list[Path] = []

    def recover(self) -> None:
        """Finish or undo the step at which an earlier apply was cut short."""
        if intent := self._journal.read():
            with self._folder(intent.path[:-1]) as parent:
                if parent is not None:
                    self._settle(parent, intent)
            self._journal.write(None)

    def plan(self) -> list[Step]:
        """List the changes, or refuse them all if any conflicts."""
        for name in renamed(self._view):
            raise Failure(f"nothing was written, since {printable(name)} was renamed meanwhile; try again", "conflict")
        steps = []
        conflicts = []
        walk = Walk(self._baseline)
        walk.on_equal = self._baseline.note_equal
        for change in walk.changes(self._view, self._view.unchanged(), ()):
            path, old, new = change
            if self._conflicts.has(change):
                conflicts.append(path)
            # Replacing a file changes the time of its other hard links.
            changed = old.stat.st_ctime_ns if old and not old.is_folder and old.stat.st_nlink == 1 else None
            steps.append(Step(path, old and Version.of(old.stat), changed, new and new.stat.st_mode))
        if conflicts:
            message = f"nothing was written, since the host has changed these too: {shown(conflicts)}; {REMEDY}"
            raise Failure(message, "conflict")
        return steps

    def carry_out(self, steps: list[Step]) -> None:
        """Write the changes, and raise at the end if any was skipped because the host got there first.

        New entries come first, then removals from the deepest up, and last the folders' modes, which may forbid all
        that.
        """
        for step in steps:
            if step.new and not step.was_folder:
                self._replace(step)
        for step in reversed(steps):
            if not step.new or (step.was_folder and not step.is_folder):
                self._replace(step)
        for step in reversed(steps):
            if step.new and step.is_folder:
                self._set_mode(step, step.new & PERMISSIONS)
        if self._skipped:
            skipped = shown([*self._skipped])
            message = f"the host changed these during the apply, or has them open for writing: {skipped}"
            message += f". All else was written; {REMEDY}"
            if self._kept:
                message += f". Copies of the host's that had to make way are kept as {shown(self._kept)}"
            raise Failure(message, "conflict")

    @contextlib.contextmanager
    def _folder(self, path: Path) -> Iterator[int | None]:
        """Open a folder of the host, or yield None if it is gone or is not the one that was meant."""
        fd = None
        try:
            if not (self._skipped and any(path[:length] in self._skipped for length in range(len(path) + 1))):
                fd = self._host.open(path)
        except OSError as error:
            if error.errno not in MOVED:
                raise
        with contextlib.nullcontext() if fd is None else closing(fd):
            yield fd

    @contextlib.contextmanager
    def _own_copy(self, path: Path) -> Iterator[Node]:
        """Find an entry in the overlay's upper layer."""
        with closing(openat2("/".join((".", *path[:-1])), FOLDER, root=self._view.levels[0][1], links=False)) as fd:
            yield Node(Layer(changed=True), fd, path[-1], os.lstat(path[-1], dir_fd=fd))

    def _replace(self, step: Step) -> None:
        """Write or remove one entry of the host's, or note that it had to be skipped."""
        with self._folder(step.path[:-1]) as parent:
            if parent is None or not self._swap(parent, step):
                self._skipped[step.path] = None

    def _swap(self, parent: int, step: Step) -> bool:
        """Build the new entry and swap it in, journaling each stage. Says whether the change is in place."""
        intent = Intent(step.path, f".capsuled-{os.urandom(6).hex()}", "building", step.old)
        try:
            if step.new:
                self._journal.write(intent)
                intent = intent._replace(new=self._build(parent, intent))
            # Building takes time, in which the host may have moved the folder or removed what we built.
            folder = self._host.look(step.path[:-1])
            if not (folder and os.path.samestat(folder, os.fstat(parent)) and _swap_of(parent, intent).is_staged()):
                return False
            # Until the journal has the new stage, a failure must be settled as one while building.
            self._journal.write(intent._replace(stage="swapping"))
            intent = intent._replace(stage="swapping")
            with self._host.rights.assumed():
                if step.changed is None or step.changed == _time_of_change(parent, step.path[-1]):
                    _swap_of(parent, intent).begin()
        except OSError as error:
            error.filename = "/".join(step.path)
            if error.errno != errno.ENOENT:
                raise
        finally:
            stands = self._settle(parent, intent)
            self._journal.write(None)
        return stands

    def _build(self, parent: int, intent: Intent) -> Version:
        """Copy the capsule's entry to its temporary name on the host, and return the copy's version."""
        with self._own_copy(intent.path) as node, contextlib.ExitStack() as stack:
            # The upper layer is read with our rights, before we take the caller's.
            source: int | str | None = node.target() if stat.S_ISLNK(node.stat.st_mode) else None
            if stat.S_ISREG(node.stat.st_mode):
                source = node.open()
                stack.callback(os.close, source)
            with self._host.rights.assumed():
                create_entry(node, source, parent, intent)
                return Version.of(os.lstat(intent.temporary, dir_fd=parent))

    def _settle(self, parent: int, intent: Intent) -> bool:
        """Bring a step to its end, from any stage, and say whether the capsule's change is in place."""
        swap = _swap_of(parent, intent)
        rights = self._host.rights
        if intent.stage == "building":
            with rights.assumed(), contextlib.suppress(FileNotFoundError):
                remove_tree(intent.temporary, parent)
            return False
        with rights.assumed():
            stands = intent.stage == "swapping" and swap.settle()
        if stands:
            self._note(parent, intent)
            return True
        self._journal.write(intent._replace(stage="undoing"))
        with rights.assumed():
            if kept := swap.discard():
                self._kept.append((*intent.path[:-1], kept))
        return False

    def _note(self, parent: int, intent: Intent) -> None:
        """Tell the baseline that both sides now agree on an entry."""
        path = intent.path
        new = intent.new
        if path[:-1]:
            self._baseline.note(path[:-1], os.fstat(parent).st_ctime_ns)
        if new is None:
            self._baseline.note(path, None)
            return
        changed = _time_of_change(parent, path[-1], new) or OVERTAKEN
        # After a kill, the capsule may have gone on and removed its copy.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._own_copy(path) as node:
            if new.is_folder:
                self._baseline.note_new_folder(path, new.inode, new.mode)
                self._make_opaque(node)
            is_what_was_written = not node.is_folder and (
                not stat.S_ISREG(new.mode) or (node.stat.st_size, node.stat.st_mtime_ns) == (new.size, new.modified)
            )
            self._baseline.note(path, changed, node if is_what_was_written else None)
            return
        self._baseline.note(path, changed)

    def _make_opaque(self, node: Node) -> None:
        """Mark a folder as the capsule's own. The overlay would not record a later deletion of the host's new files."""
        if node.is_folder:
            with closing(node.open()) as fd:
                os.setxattr(fd, f"{self._view.prefix}opaque", b"y")

    def _set_mode(self, step: Step, mode: int) -> None:
        """Give a host folder the capsule's mode, unless the host has changed it meanwhile."""
        expected = step.old.mode & PERMISSIONS if step.old and step.was_folder else mode | 0o700
        if mode == expected:
            return
        with self._folder(step.path) as fd:
            if fd is None or os.fstat(fd).st_mode & PERMISSIONS not in (expected, mode):
                self._skipped[step.path] = None
                return
            with self._host.rights.assumed():
                os.fchmod(fd, mode | os.fstat(fd).st_mode & stat.S_ISGID)
            self._baseline.note_mode(step.path, mode)
            self._baseline.note(step.path, os.fstat(fd).st_ctime_ns)


def _swap_of(parent: int, intent: Intent) -> Swap:
    return Swap(parent, intent.path[-1], intent.temporary, intent.old, intent.new)


def _time_of_change(parent: int, name: str, version: Version | None = None) -> int | None:
    """Return an entry's time of change, if it exists and, where one is given, is in this version."""
    try:
        found = os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return None
    return found.st_ctime_ns if version in (None, Version.of(found)) else None


def recover(request: Request[OnOverlay, None], prefix: str) -> None:
    """Finish or undo the step at which an apply was cut short."""
    with contextlib.ExitStack() as stack:
        Application(request.fields["part"], prefix, stack).recover()
    request.reply()


def apply(request: Request[OnOverlay, ChangeCounts], prefix: str) -> None:
    """Write an overlay's changes to its host folder, and reply with how many there were of each kind."""
    with contextlib.ExitStack() as stack:
        application = Application(request.fields["part"], prefix, stack)
        application.recover()
        steps = application.plan()
        application.carry_out(steps)
    added = sum(not step.old for step in steps)
    modified = sum(bool(step.old and step.new) for step in steps)
    request.reply({"added": added, "modified": modified, "deleted": len(steps) - added - modified})
