"""`capsule apply`: write an overlay mount's changes to its host folder."""

import msgspec

from ...blocking import Client
from ...wire.changes import Applied
from ...wire.errors import Conflict, InvalidParams
from ...wire.settings import Mount
from .. import mount_specs, overlays, subject
from ..output import complain, harmless, print_json
from ..parser import Arguments, Parser, Verb
from ..project.locating import GIT_MOUNT
from ..subject import Subject


def _declare(parser: Parser) -> None:
    parser.add_capsule("?", or_project=True)
    parser.add_argument("mount", metavar="MOUNT", nargs="?", help="its name or target, if there are several")
    subject.declare(parser)
    parser.add_argument("--skip-conflicts", action="store_true", help="write all that the host has not changed too")
    parser.add_json()


def _overlays_to_apply(found: Subject, given: str | None) -> list[Mount]:
    """List the overlays that the user means, whether or not they are still mounted."""
    mounts = overlays.of_host_folders(found.summary)
    if found.is_project:
        # Commits come before the index of a worktree that may name them.
        return sorted(mounts, key=lambda mount: mount.mount_name != GIT_MOUNT)
    if not (given and mount_specs.is_mount_name(given)):
        unmounted = found.summary.unmounted_overlays
        mounts = [
            each for each in mounts if each not in unmounted or found.capsule.review_changes(each.mount_name).has_work
        ]
    name = mount_specs.mount_name(given, mounts, found.summary.directory)
    if chosen := [mount for mount in mounts if mount.mount_name == name]:
        return chosen
    raise InvalidParams(f"the capsule has no overlay of a host folder named {name!r}")


def _refuse_conflicts(found: Subject, chosen: list[tuple[Mount, list[str] | None]], skip_ignored: bool) -> None:
    """Check several overlays before any is written."""
    reviews = (found.capsule.review_changes(each.mount_name, only, skip_ignored=skip_ignored) for each, only in chosen)
    if paths := [found.name(path) for review in reviews for path in review.conflicts]:
        message = f"nothing was written, since the host has changed these too: {overlays.first_few(paths)}"
        raise Conflict(message, field="skipConflicts")


def _apply(client: Client, arguments: Arguments) -> None:
    found = subject.find(client, arguments.capsule)
    chosen = found.select(_overlays_to_apply(found, arguments.mount), arguments.only)
    options = {"skip_ignored": found.skips_ignored(arguments), "skip_conflicts": arguments.skip_conflicts}
    if len(chosen) > 1 and not arguments.skip_conflicts:
        _refuse_conflicts(found, chosen, options["skip_ignored"])
    total = Applied(0, 0, 0)
    for mount, only in chosen:
        applied = found.capsule.apply_changes(mount.mount_name, only, **options)
        total = Applied(*(a + b for a, b in zip(*map(msgspec.structs.astuple, (total, applied)), strict=True)))
    if arguments.json:
        print_json(total)
        return
    print(f"{total.added} added, {total.modified} modified, {total.deleted} deleted")
    for ref in total.refs:
        print(*map(harmless, overlays.ref_lines(ref, found.where(ref.repository))), sep="\n", flush=True)
    for checkout in total.checkouts:
        print(harmless(overlays.checkout_line(checkout, "the host")), flush=True)
    if total.conflicts:
        complain(f"skipped what the host has changed too: {overlays.first_few(map(found.name, total.conflicts))}")
    overlays.tell_what_is_left_out(total, found.name)


VERB = Verb(_declare, _apply, ["apply", "apply --only src docs", "apply box /src --skip-conflicts"])
