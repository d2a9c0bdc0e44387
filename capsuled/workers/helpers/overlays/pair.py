"""The two sides of one overlay, and its manifest."""

import contextlib
import functools
import os
from collections.abc import Iterable

from ....link.failures import Failure
from ....link.overlay_messages import HostOverlay
from ....link.state_paths import overlay_folders, stored_files
from ....linux.descriptors import closing
from ....linux.paths import FOLDER, openat2
from ..common.durability import require_whole
from ..common.rights import OWN, acting_in, open_as, rights_of
from ..common.stacks import Layer, open_stack
from .content import Contents, load_hash
from .git.ignoring import Ignores
from .hiding import Hiding
from .journal import Journal
from .manifest import COPY, HOST, Manifest, unknown
from .paths import join, relative
from .scanning import Scan
from .target import Target
from .tree import READING, LayeredTree, Tree, read_whole


class Pair:
    """Opens what an overlay consists of. The host folder is opened only when needed, since it may be gone."""

    def __init__(self, overlay: HostOverlay, prefix: str, stack: contextlib.ExitStack) -> None:
        """`prefix` begins the names of the kernel's attributes on layers. All is closed with `stack`."""
        load_hash()
        self.overlay = overlay
        self._stack = stack
        # An overlay of one file is one of its folder, in which only that name counts.
        self.only = os.path.basename(overlay["path"]) if overlay["is_file"] else None
        self.host_path = os.path.dirname(overlay["path"]) if self.only else overlay["path"]
        require_whole(overlay["stored"] or overlay["folder"])
        require_whole(overlay["folder"], if_marked=True)
        upper, _ = overlay_folders(overlay["folder"])
        if stored := overlay["stored"]:
            layers = [(Layer(True), upper), (Layer(False), stored_files(stored))]
            self.copy: Tree = LayeredTree(open_stack(layers, prefix, stack))
        else:
            self.copy = Tree(self._keep(os.open(upper, FOLDER)))
        stack.callback(self.copy.refresh)
        self.manifest = Manifest(overlay["folder"], stored)
        stack.callback(self.manifest.close)
        self.contents = Contents(is_git_folder=overlay["is_git_folder"], hides_logins=overlay["hide"]["git_logins"])
        self.hiding = Hiding(
            overlay["hide"], Ignores(self.read_on_host, self.host_path, overlay["ignore"]), self.manifest.hidden
        )

    def _keep(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    @functools.cached_property
    def host(self) -> Tree:
        """The host folder, unless another has taken its place since it was mounted."""
        rights = rights_of(self.overlay["caller"])
        fd = self._keep(open_as(rights, self.host_path))
        if os.fstat(fd).st_ino != self.overlay["inode"]:
            remedy = "move that one back, or copy out what you need and delete the capsule"
            raise Failure(f"{self.host_path} is no longer the folder that was mounted; {remedy}", "conflict")
        tree = Tree(fd, acting_in(fd, rights, self.only), self.only)
        self._stack.callback(tree.refresh)
        return tree

    def inside(self, path: str) -> str:
        """Return the path in the capsule of one in the overlay."""
        return self.overlay["target"] if self.only else f"{self.overlay['target']}/{path}"

    def target(self, side: int, mount: int | None = None) -> Target:
        """Open a side for writing. An upper layer on a stored copy must be written through its mount."""
        journal = Journal(f"{self.overlay['folder']}/{'applying' if side == HOST else 'syncing'}")
        self._stack.callback(journal.close)
        if side == HOST:
            return Target(self.host.top, self.host.rights, None, journal)
        return Target(self.copy.top if mount is None else mount, OWN, self.overlay["owner"], journal)

    def side(self, side: int) -> Tree:
        return self.host if side == HOST else self.copy

    def read_on_host(self, path: str) -> bytes | None:
        """Return the content of a file of the host's, which may lie outside the folder, if there is one to read."""
        with contextlib.suppress(OSError, ValueError):
            with self.host.rights.assumed():
                fd = openat2(path, READING & ~os.O_NOFOLLOW)
            with closing(fd):
                return read_whole(fd)
        return None

    def read_in_copy(self, path: str) -> bytes | None:
        """Return the capsule's copy of a file of the host's. Outside the folder, the host's stands in for it."""
        inner = relative(path, self.host_path)
        return self.copy.read(inner) if inner else self.read_on_host(path)

    def ignores(self, side: int) -> Ignores:
        """Return what git ignores on one side."""
        read = self.read_in_copy if side == COPY else self.read_on_host
        return Ignores(read, self.host_path, self.overlay["ignore"])

    def recover_manifest(self) -> None:
        """Forget what was agreed on wherever writing that was cut short may have got through.

        The two sides are then either equal or in conflict. Otherwise the written entry could pass for that side's work.
        """
        for side, paths in self.manifest.unfinished_writing():
            tree = self.side(side)
            for path in paths:
                base = self.manifest.get(path)
                found = tree.look(path)
                if not (
                    self.contents.matching(tree, side, path, found, base) if found and base else not (found or base)
                ):
                    self.manifest.agree(path, unknown())
            self.manifest.end_writing()

    def scan(self, side: int, repositories: Iterable[str] = ()) -> Scan:
        """Find one side's changes. Those to the refs of these repositories are left to `git_merging`."""
        skipped = {join(folder, name) for folder in repositories for name in ("refs", "packed-refs")}
        skipped.update(self.overlay["covered"])
        return Scan(self.side(side), side, self.manifest, self.contents, self.hiding, skipped)
