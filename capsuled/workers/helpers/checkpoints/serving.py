"""The requests about a capsule's store."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from capsule_client.trees.removal import remove_tree

from ....link import checkpoint_messages as ops
from ....link.overlay_messages import ChangesPage
from ....link.state_paths import UPPERS, capsule_folder, layer_folder
from ....linux.descriptors import closing
from ....linux.libc import check, libc
from ....linux.paths import FOLDER
from ...serving import Handlers, Request
from ..as_root.copying import copy_changes
from ..as_root.diffing import Found, page_of
from ..common import durability
from ..common.changes import Walk, open_part, split
from .capturing import NeedsAll, mark_as_continuing, require_worthwhile, write_delta
from .restoring import Restorer, expand
from .store import Store
from .surveying import TreeSurvey

UNFINISHED = "unfinished"


def _tree_file(notes: str) -> str:
    return f"{layer_folder(notes)}/tree"


def _compared(capsule: str) -> str:
    """Return where two trees are laid out, from a comparison's first page to its last."""
    return f"{capsule_folder(capsule)}/compared"


def _remove(compared: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(compared):
            # So that no comparison finds a half of it.
            os.rename(f"{compared}/{name}", f"{compared}/{UNFINISHED}")
        remove_tree(compared)


class StoreRequests:
    def __init__(self, handlers: Handlers, prefix: str) -> None:
        self._prefix = prefix
        handlers.add(ops.RECORD_TREE, self._record)
        handlers.add(ops.RESTORE_TREE, self._restore)
        handlers.add(ops.CAPTURE_TREE, self._capture)
        handlers.add(ops.EXPAND_TREE, self._expand)
        handlers.add(ops.COMPARE_TREES, self._compare)
        handlers.add(ops.SWEEP_STORE, self._sweep)
        handlers.add(ops.FLUSH_STORE, self._flush)

    @contextlib.contextmanager
    def _open(self, capsule: str) -> Iterator[tuple[Store, int]]:
        """Provide a capsule's store, and its open folder."""
        with closing(os.open(capsule_folder(capsule), FOLDER)) as top, contextlib.ExitStack() as stack:
            yield Store(capsule, self._prefix, stack), top

    def _record(self, request: Request[ops.RecordTree, ops.Recorded]) -> None:
        for folder in request.fields["whole"]:
            durability.require_whole(folder)
        with self._open(request.fields["capsule"]) as (store, top):
            root = (survey := TreeSurvey(store)).take(top, request.fields["paths"])
            store.keep(top, root)
            survey.save()
            request.reply({"root": root, "size": store.copied_bytes})

    def _restore(self, request: Request[ops.RestoreTree, None]) -> None:
        fields = request.fields
        with self._open(fields["capsule"]) as (store, top), contextlib.ExitStack() as stack:
            for folder in fields["whole"]:
                durability.mark_new(folder)
                stack.callback(durability.flush_later, folder)
            present = (survey := TreeSurvey(store)).take(top, fields["paths"])
            Restorer(store, top, fields["root"], survey.note).restore(present, fields["covered"])
            survey.save()
        request.reply()

    def _capture(self, request: Request[ops.CaptureTree, ops.Captured | None]) -> None:
        fields = request.fields
        with self._open(fields["capsule"]) as (store, top):
            listings = store.listings
            if not (root := fields["root"]):
                root = (survey := TreeSurvey(store)).take(top, fields["paths"])
                survey.save()
            new = listings.entries(root)[UPPERS]
            if new == fields["unless"]:
                request.reply(None)
                return
            weight = self._write_changes(store, fields, root) if fields["since"] else None
            is_delta = weight is not None
            if weight is None:
                weight = self._write_all(store, fields, root)
            os.mkdir(layer_folder(fields["notes"]))
            listings.save_tree(new, _tree_file(fields["notes"]))
        request.reply({"tree": new, "weight": weight, "is_delta": is_delta})

    def _write_changes(self, store: Store, fields: ops.CaptureTree, root: str) -> int | None:
        """Write a layer with what has changed since the earlier capture and return its weight, if that will do."""
        listings = store.listings
        new, old = listings.entries(root)[UPPERS], listings.load_tree(_tree_file(fields["since"] or ""))
        try:
            require_worthwhile(listings, new, old, fields["weight"])
            if fields["root"]:
                expand(store, fields["folder"], root, listings.add_top({UPPERS: old}), [UPPERS])
            return write_delta(listings, fields["layer"], self._prefix, new, old)
        except NeedsAll:
            for folder in (layer_folder(fields["layer"]["scratch"]), fields["root"] and fields["folder"]):
                if folder and os.path.exists(folder):
                    remove_tree(folder)
            return None

    def _write_all(self, store: Store, fields: ops.CaptureTree, root: str) -> int:
        if fields["root"]:
            expand(store, fields["folder"], root, None, [UPPERS])
        weight = copy_changes(fields["layer"], self._prefix)
        if fields["layer"]["merged"]:
            mark_as_continuing(fields["layer"])
        return weight

    def _expand(self, request: Request[ops.ExpandTree, None]) -> None:
        fields = request.fields
        with self._open(fields["capsule"]) as (store, _):
            expand(store, fields["target"], fields["root"], None, fields["paths"])
        request.reply()

    def _compare(self, request: Request[ops.CompareTrees, ChangesPage]) -> None:
        fields = request.fields
        walk = Walk(split(fields["within"]), split(os.fsdecode(bytes.fromhex(fields["after"]))))
        compared = _compared(fields["capsule"])
        scratch = f"{compared}/{'-'.join(fields['roots'])}"
        found: list[Found] = []
        with self._open(fields["capsule"]) as (store, _), contextlib.ExitStack() as stack:
            if not os.path.isdir(scratch):
                _remove(compared)
                # What is equal in both is left out of both.
                for side, root in enumerate(fields["roots"]):
                    expand(store, f"{compared}/{UNFINISHED}/{side}", root, fields["roots"][1 - side])
                os.rename(f"{compared}/{UNFINISHED}", scratch)
            for part in fields["parts"]:
                uppers = (f"{scratch}/{side}/{part['upper']}" for side in range(2))
                old, new = (open_part(part | {"upper": upper}, self._prefix, stack) for upper in uppers)
                changes = itertools.islice(walk.changes(new, old, split(part["target"])), fields["limit"] + 1)
                found += ((each.path, each.kind, False) for each in changes)
        if len(found) <= fields["limit"]:
            _remove(compared)
        request.reply(page_of(sorted(found), fields["limit"]))

    def _sweep(self, request: Request[ops.SweepStore, None]) -> None:
        with self._open(request.fields["capsule"]) as (store, _):
            _remove(_compared(request.fields["capsule"]))
            store.sweep(request.fields["roots"])
        request.reply()

    def _flush(self, request: Request[ops.OnStore, None]) -> None:
        # A capsule with a limit on the disk has a filesystem of its own, which lies in a file of the other.
        for folder in (capsule_folder(request.fields["capsule"]), "."):
            with closing(os.open(folder, FOLDER)) as fd:
                check(libc.syncfs(fd), "syncfs")
        request.reply()
