"""The requests about a capsule's store."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator

from capsule_client.trees.removal import remove_tree

from ....link import checkpoint_messages as ops
from ....link.overlay_messages import ChangesPage
from ....link.state_paths import capsule_folder
from ....linux.descriptors import closing
from ....linux.libc import check, libc
from ....linux.paths import FOLDER
from ...serving import Handlers, Request
from ..as_root.diffing import Found, page_of
from ..common import durability
from ..common.changes import Walk, open_part, split
from .store import FolderRecord, Store
from .trees import Restorer, entries_at, record


def _expand(store: Store, root: str, target: str) -> None:
    entries = store.listing(root).entries
    for path in entries:
        os.makedirs(os.path.dirname(f"{target}/{path}"), exist_ok=True)
    with closing(os.open(target, FOLDER)) as top:
        Restorer(store, top, links=True).restore(top, {}, entries)


class StoreRequests:
    def __init__(self, handlers: Handlers, prefix: str) -> None:
        self._prefix = prefix
        handlers.add(ops.RECORD_TREE, self._record)
        handlers.add(ops.RESTORE_TREE, self._restore)
        handlers.add(ops.EXPAND_TREE, self._expand)
        handlers.add(ops.COMPARE_TREES, self._compare)
        handlers.add(ops.SWEEP_STORE, self._sweep)
        handlers.add(ops.FLUSH_STORE, self._flush)

    @contextlib.contextmanager
    def _open(self, capsule: str) -> Iterator[tuple[Store, int]]:
        """Provide a capsule's store, and its open folder."""
        with (
            closing(os.open(capsule_folder(capsule), FOLDER)) as top,
            contextlib.closing(Store(capsule, self._prefix)) as store,
        ):
            yield store, top

    def _record(self, request: Request[ops.RecordTree, ops.Recorded]) -> None:
        for folder in request.fields["whole"]:
            durability.require_whole(folder)
        with self._open(request.fields["capsule"]) as (store, top):
            entries = record(store, top, entries_at(top, request.fields["paths"]))
            root = store.add_listing(FolderRecord(0, 0, 0, 0, {}, entries))
            store.save_index()
            request.reply({"root": root, "size": store.copied_bytes})

    def _restore(self, request: Request[ops.RestoreTree, None]) -> None:
        fields = request.fields
        with self._open(fields["capsule"]) as (store, top), contextlib.ExitStack() as stack:
            for folder in fields["whole"]:
                durability.mark_new(folder)
                stack.callback(durability.flush_later, folder)
            wanted = {path: id for path, id in store.listing(fields["root"]).entries.items() if path in fields["paths"]}

            def go_through(*, only_removes: bool = False) -> None:
                Restorer(store, top, only_removes=only_removes).restore(top, entries_at(top, fields["paths"]), wanted)

            try:
                go_through()
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                # What has filled the disk may be among the files that are yet to go.
                go_through(only_removes=True)
                go_through()
            store.save_index()
        request.reply()

    def _expand(self, request: Request[ops.ExpandTree, None]) -> None:
        with self._open(request.fields["capsule"]) as (store, _):
            _expand(store, request.fields["root"], request.fields["target"])
        request.reply()

    def _compare(self, request: Request[ops.CompareTrees, ChangesPage]) -> None:
        fields = request.fields
        walk = Walk(split(fields["within"]), split(os.fsdecode(bytes.fromhex(fields["after"]))))
        scratch = f"{capsule_folder(fields['capsule'])}/compared"
        found: list[Found] = []
        with self._open(fields["capsule"]) as (store, _), contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                remove_tree(scratch)
            stack.callback(remove_tree, scratch)
            for side, root in enumerate(fields["roots"]):
                _expand(store, root, f"{scratch}/{side}")
            for part in fields["parts"]:
                uppers = (f"{scratch}/{side}/{part['upper']}" for side in range(2))
                old, new = (open_part(part | {"upper": upper}, self._prefix, stack) for upper in uppers)
                changes = itertools.islice(walk.changes(new, old, split(part["target"])), fields["limit"] + 1)
                found += ((each.path, each.kind, False) for each in changes)
        request.reply(page_of(sorted(found), fields["limit"]))

    def _sweep(self, request: Request[ops.SweepStore, None]) -> None:
        with self._open(request.fields["capsule"]) as (store, _):
            store.sweep(request.fields["roots"])
        request.reply()

    def _flush(self, request: Request[ops.OnStore, None]) -> None:
        # A capsule with a limit on the disk has a filesystem of its own, which lies in a file of the other.
        for folder in (capsule_folder(request.fields["capsule"]), "."):
            with closing(os.open(folder, FOLDER)) as fd:
                check(libc.syncfs(fd), "syncfs")
        request.reply()
