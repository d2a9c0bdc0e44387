"""Listing what a capsule has changed. Runs in a helper, with the launcher's privileges."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from ....link.failures import printable
from ....link.overlay_messages import ChangedPath, ChangeKind, ChangesPage, ListChanges
from ...serving import Request
from ..common.changes import Walk, open_part, split
from ..overlays.reviewing import list_changes

type Path = tuple[str, ...]
# A path, its change, and whether that is in conflict.
type Found = tuple[Path, ChangeKind, bool]


def _in_layers(fields: ListChanges, after: Path, prefix: str) -> Iterator[Found]:
    """Yield the first changes in each overlay of stored layers or of a volume."""
    targets = [split(part["target"]) for part in fields["parts"]] + list(map(split, fields["covered"]))
    for part in fields["parts"]:
        top = split(part["target"])
        covers = [target for target in targets if len(target) > len(top)]
        with contextlib.ExitStack() as stack:
            folder = open_part(part, prefix, stack)
            changes = Walk(split(fields["within"]), after).changes(folder, folder.unchanged(), top)
            visible = (each for each in changes if not any(each.path[: len(cover)] == cover for cover in covers))
            yield from ((each.path, each.kind, False) for each in itertools.islice(visible, fields["limit"] + 1))


def _in_host_overlays(fields: ListChanges, after: Path, prefix: str) -> Iterator[Found]:
    within = split(fields["within"])
    for overlay in fields["overlays"]:
        top = split(overlay["target"])
        if top[: len(within)] == within[: len(top)]:
            changes = ((split(text), kind, conflict) for text, kind, conflict in list_changes(overlay, prefix))
            yield from (each for each in changes if each[0] > after and each[0][: len(within)] == within)


def diff(request: Request[ListChanges, ChangesPage], prefix: str) -> None:
    """Reply with one page of the changes in some overlays, in the order of their paths."""
    fields = request.fields
    after = split(os.fsdecode(bytes.fromhex(fields["after"])))
    found = sorted([*_in_layers(fields, after, prefix), *_in_host_overlays(fields, after, prefix)])
    request.reply(page_of(found, fields["limit"]))


def page_of(found: list[Found], limit: int) -> ChangesPage:
    items = [
        ChangedPath(path=printable("/" + "/".join(path)), change=kind, conflict=conflict)
        for path, kind, conflict in found[:limit]
    ]
    last = os.fsencode("/".join(found[limit - 1][0])).hex() if len(found) > limit else None
    return {"items": items, "next": last}
