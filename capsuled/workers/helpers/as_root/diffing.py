"""Listing what a capsule has changed. Runs in a helper, with the launcher's privileges."""

import contextlib
import itertools
import os

from ....link.failures import printable
from ....link.helper_messages import ChangedPath, ChangesPage, FindRenamed, ListChanges
from ...serving import Request
from ..common.baseline import Path
from ..common.changes import Walk, baseline_of, open_part, renamed, split
from ..common.stacks import Layer, open_stack


def _is_beneath_any(path: Path, folders: list[Path]) -> bool:
    return any(path[: len(folder)] == folder for folder in folders)


def diff(request: Request[ListChanges, ChangesPage], prefix: str) -> None:
    """Reply with one page of the changes in some overlays, in the order of their paths."""
    fields = request.fields
    after = split(os.fsdecode(bytes.fromhex(fields["after"])))
    limit = fields["limit"]
    found = []
    targets = [split(part["target"]) for part in fields["parts"]] + list(map(split, fields["covered"]))
    for part in fields["parts"]:
        # With no change there is no need for the host folder, which may be gone.
        if os.path.isdir(part["upper"]) and not os.listdir(part["upper"]):
            continue
        top = split(part["target"])
        covers = [target for target in targets if len(target) > len(top)]
        walk = Walk(baseline_of(part) if part["host"] else None, split(fields["within"]), after)
        with contextlib.ExitStack() as stack:
            folder = open_part(part, prefix, stack)
            changes = walk.changes(folder, folder.unchanged(), top)
            visible = (change for change in changes if not _is_beneath_any(change.path, covers))
            found += [(change.path, change.kind) for change in itertools.islice(visible, limit + 1)]
    found.sort()
    items = [ChangedPath(path=printable("/" + "/".join(path)), change=kind) for path, kind in found[:limit]]
    last = os.fsencode("/".join(found[limit - 1][0])).hex() if len(found) > limit else None
    request.reply({"items": items, "next": last})


def find_renamed(request: Request[FindRenamed, None], prefix: str) -> None:
    """Reply with the paths of an upper layer's renamed folders, as bytes with a NUL between each two."""
    with contextlib.ExitStack() as stack:
        upper = open_stack([(Layer(changed=True), request.fields["upper"])], prefix, stack)
        request.reply(data=os.fsencode("\0".join(renamed(upper))))
