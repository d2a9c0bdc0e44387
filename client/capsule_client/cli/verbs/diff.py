"""`capsule diff`: list what a capsule has changed."""

import os
import sys
from collections.abc import Iterator

from ...blocking import Client
from ...wire.changes import Change, Review
from ...wire.settings import Mount
from .. import overlays, subject
from ..output import complain, harmless, print_json
from ..parser import Arguments, Parser, Verb
from ..project.locating import is_within
from ..subject import Subject


def _declare(parser: Parser) -> None:
    parser.add_capsule("?", or_project=True)
    parser.add_argument("path", metavar="PATH", nargs="?", default="/", help="only at or beneath this path")
    parser.add_argument("-p", "--patch", action="store_true", help="print overlays' changes as a patch for `git apply`")
    parser.add_argument("--since", metavar="CHECKPOINT", help="compare with this checkpoint, instead of the start")
    parser.add_argument("--until", metavar="CHECKPOINT", help="compare --since with this one, instead of the present")
    subject.declare(parser)
    parser.add_json()


def _outside_overlays(found: Subject, path: str) -> list[Change]:
    """List the changes beneath a path that no apply takes: those to the image, and to overlays of volumes."""
    mounts = found.summary.virtual_file_system_mounts

    def is_reviewed(path: str) -> bool:
        holders = [mount for mount in mounts if is_within(path, mount.target or "/")]
        return bool(holders and holders[-1].host_path)

    if is_reviewed(path) and not any(mount.volume and mount.mode == "overlay" for mount in mounts):
        return []
    return [change for change in found.capsule.diff(path) if not is_reviewed(change.path)]


def _line(found: Subject, change: Change, remark: str = "") -> str:
    remark += " (in conflict with the host's)" * change.conflict
    return f"{change.change[0].upper()} {found.name(change.path)}{remark}"


def _git_lines(found: Subject, mount: Mount, review: Review, path: str) -> Iterator[str]:
    """Sum up the changes to git's own files."""
    refs = [ref for ref in review.refs if is_within(ref.repository, path) or is_within(path, ref.repository)]
    for ref in refs:
        yield from overlays.ref_lines(ref, found.where(ref.repository))
    yield from (overlays.checkout_line(checkout, "the host") for checkout in review.checkouts)
    if review.git_files and not (review.refs or review.checkouts) and is_within(f"{mount.target}/.git", path):
        yield f"git: {overlays.counted(review.git_files, 'file')} of its own changed, as by `git add`"
    known = {change.path for change in review.changes} | {f"{ref.repository}/{ref.name}" for ref in review.refs}
    if others := [found.name(each) for each in review.conflicts if each not in known and is_within(each, path)]:
        yield f"git: in conflict with the host's: {overlays.first_few(others)}"


def _print_patch(patch: bytes) -> None:
    """Print a patch: exactly or, on a terminal, so that a capsule's text cannot steer that."""
    if sys.stdout.isatty():
        patch = harmless(patch.decode(errors="backslashreplace"), keep="\t\n").encode()
    sys.stdout.buffer.write(patch)
    sys.stdout.flush()


def _between_checkpoints(found: Subject, path: str, arguments: Arguments) -> None:
    if arguments.patch or arguments.only:
        arguments.parser.error("a comparison of checkpoints takes neither --patch nor --only")
    changes = found.capsule.diff(path, since=arguments.since, until=arguments.until)
    if arguments.json:
        print_json(changes)
    else:
        sys.stdout.writelines(f"{harmless(_line(found, change))}\n" for change in changes)


def _diff(client: Client, arguments: Arguments) -> None:
    found = subject.find(client, arguments.capsule)
    path = os.path.normpath(os.path.join(found.summary.directory, arguments.path))
    if arguments.since or arguments.until:
        _between_checkpoints(found, path, arguments)
        return
    skip_ignored = found.skips_ignored(arguments)
    is_whole = not (found.is_project or arguments.patch or arguments.only)
    listed = [(change, "") for change in _outside_overlays(found, path)] if is_whole else []
    mounts = [mount for mount in overlays.of_host_folders(found.summary) if found.paths_in(mount, [path])]
    summary: list[str] = []
    for mount, only in found.select(mounts, arguments.only):
        review = found.capsule.review_changes(mount.mount_name, only, skip_ignored=skip_ignored)
        changes = [change for change in review.changes if is_within(change.path, path)]
        remark = f" (in the unmounted overlay {mount.mount_name})" * (mount in found.summary.unmounted_overlays)
        listed += [(change, remark) for change in changes]
        summary += _git_lines(found, mount, review, path)
        if arguments.patch and changes and not arguments.json:
            paths = only or found.paths_in(mount, [path])
            _print_patch(found.capsule.patch(mount.mount_name, paths, skip_ignored=skip_ignored))
        overlays.tell_what_is_left_out(review, found.name)
    listed.sort(key=lambda pair: (pair[1], pair[0].path.split("/")))
    if arguments.json:
        print_json([change for change, _ in listed])
    elif arguments.patch:
        if conflicts := [found.name(change.path) for change, _ in listed if change.conflict]:
            complain(f"left out of the patch, since the host has changed them too: {overlays.first_few(conflicts)}")
        for mount in found.summary.virtual_file_system_mounts:
            if mount.volume and mount.mode == "overlay" and (others := _outside_overlays(found, mount.target or "/")):
                names = overlays.first_few(change.path for change in others)
                complain(f"left out of the patch, since they are in an overlay of the volume {mount.volume}: {names}")
        sys.stderr.writelines(f"{harmless(line)}\n" for line in summary)
    else:
        lines = [*(_line(found, change, remark) for change, remark in listed), *summary]
        sys.stdout.writelines(f"{harmless(line)}\n" for line in lines)


VERB = Verb(_declare, _diff, ["diff", "diff --patch", "diff box /src"])
