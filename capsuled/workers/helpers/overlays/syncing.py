"""Bringing the host's files into the capsule's copy: all of them at first, and later what has changed."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable

from capsule_client.trees.writing import is_being_written

from ....link.failures import Failure, printable
from ....link.overlay_messages import (
    BringIn,
    Fill,
    HostChanges,
    HostFacts,
    HostOverlay,
    OnHostPath,
    OnOverlay,
    SyncReport,
)
from ....link.state_paths import overlay_folders
from ....linux.descriptors import closing
from ...overlay import make_upper
from ...serving import Request
from ..common.durability import flush_later, flushed_afterwards, mark_new
from ..common.rights import beneath, open_as, open_folder_or_file, rights_of
from .content import reliable_stamp, stamp_of
from .manifest import COPY, HOST, Agreed
from .pair import Pair
from .paths import is_within, join
from .planning import Transfer
from .steps import Step
from .writing import SoleWriter, StepWriter, count_kinds, recover

# A copy takes time, so it is gone over again until the host has been still for one pass.
MOST_PASSES = 4
PROGRESS_SECONDS = 0.1


def inspect(request: Request[OnHostPath, HostFacts]) -> None:
    """Reply with what a host path is, or refuse it for an overlay."""
    rights = rights_of(request.fields["caller"])
    path = request.fields["path"]
    with closing(open_folder_or_file(rights, path)) as fd:
        if os.path.isfile(fd):
            if os.path.islink(path):
                raise Failure(f"{path} is a link; for an overlay, name the file that it leads to", "invalid")
            with closing(open_as(rights, os.path.dirname(path))) as folder:
                request.reply({"inode": os.fstat(folder).st_ino, "is_file": True, "is_git_folder": False})
            return
        if beneath(fd, [os.getcwd()]):
            raise Failure(f"{path} holds the daemon's own folder; choose one beneath it", "denied")
        is_git_folder = all(os.access(name, os.F_OK, dir_fd=fd) for name in ("HEAD", "objects", "refs"))
        request.reply({"inode": os.fstat(fd).st_ino, "is_file": False, "is_git_folder": is_git_folder})


def _size(steps: list[os.stat_result]) -> int:
    return sum(found.st_blocks for found in steps) * 512


def _require_room(steps: list[Step], room: tuple[int, int], path: str) -> None:
    new = [step.new for step in steps if step.new]
    if new and (_size(new) > room[0] or len(new) > room[1]):
        message = f"a copy of {path} takes {_size(new):,} bytes in {len(new):,} files, and there is room for"
        remedy = "free some space, hide part of it, or mount it readOnly"
        raise Failure(f"{message} {room[0]:,} in {room[1]:,}; {remedy}", "limitExceeded", errno.ENOSPC)


def _progress(request: Request[Fill, None], total: int) -> Callable[[int], None]:
    """Return a function that counts entries, and tells the daemon now and then."""
    done = 0
    due = 0.0

    def count(more: int) -> None:
        nonlocal done, due
        done = min(total, done + more)
        if time.monotonic() > due:
            due = time.monotonic() + PROGRESS_SECONDS
            request.link.send({"op": "progress", "done": done, "total": total})

    return count


def _linker(previous: Pair) -> Callable[[Step, int, str], Agreed | None]:
    """Return a function that makes a file by a link to an earlier stored copy, if the host has not changed it since."""

    def link(step: Step, parent: int, name: str) -> Agreed | None:
        entry = previous.manifest.get(step.path)
        if entry and step.new and entry.stamps[HOST] == stamp_of(step.new) and (at := previous.copy.locate(step.path)):
            with contextlib.suppress(OSError):
                os.link(at[1], name, src_dir_fd=at[0], dst_dir_fd=parent, follow_symlinks=False)
                return entry._replace(stamps=[entry.stamps[HOST], 0])
        return None

    return link


def _times_from_now(steps: list[Step]) -> dict[str, int]:
    """Give each file a time that is later than the capsule's last build, and keep their order."""
    files = sorted((step.new.st_mtime_ns, step.path) for step in steps if step.new)
    first = time.time_ns() - len(files)
    return {path: first + place for place, (_, path) in enumerate(files)}


def _prefer_host(plan: Transfer, paths: list[str]) -> None:
    """Decide the conflicts at and beneath some paths for the host."""
    for step in plan.steps:
        is_named = any(
            is_within(step.path, each) or (step.makes_folder and is_within(each, step.path)) for each in paths
        )
        if step.verdict == "conflict" and is_named:
            step.verdict = None
    for merge in plan.merges:
        for place, move in enumerate(merge.moves):
            if any(is_within(join(merge.folder, move.name), each) for each in paths):
                merge.moves[place] = move._replace(is_conflict=False)


class FirstWriter(SoleWriter):
    """Writes to a copy that is still empty, and so needs no temporary names."""

    def write(self, steps: list[Step]) -> None:
        made = dict(self.creator.create_within(self._pair.copy.top, steps, ""))
        for path, entry in made.items():
            self._pair.manifest.agree(path, entry)
        self.done += [step for step in steps if step.path in made]


class FileWriter(SoleWriter):
    """Writes to the copy of a single file. That is itself mounted, so it must keep its inode."""

    def write(self, steps: list[Step]) -> None:
        for step in steps:
            top = self._pair.copy.top
            if is_being_written(step.path, top):
                self.overtaken[step.path] = None
            elif step.old and step.new and stat.S_ISREG(step.new.st_mode):
                flags = os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW
                with (
                    closing(self._pair.host.open(step.path)) as source,
                    closing(os.open(step.path, flags, dir_fd=top)) as fd,
                ):
                    found = os.fstat(source)
                    stamp = reliable_stamp(found, source)
                    entry = self.creator.fill(step, source, found, fd, top)
                self._pair.manifest.agree(step.path, entry._replace(stamps=[stamp, 0]))
                self.done.append(step)


class Syncing:
    """Serves the requests that read the host. It keeps the last scan, to write what that found."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._stack = contextlib.ExitStack()

    def _open(self, overlay: HostOverlay) -> Pair:
        """Open an overlay in the place of the last one, and first make its upper layer if it is new."""
        self._stack.close()
        upper, work = overlay_folders(overlay["folder"])
        if not os.path.isdir(upper):
            with closing(open_folder_or_file(rights_of(overlay["caller"]), overlay["path"])) as fd:
                make_upper(upper, work, *overlay["owner"], stat.S_IMODE(os.fstat(fd).st_mode) & 0o1777 | 0o700)
            if not overlay["stored"]:
                mark_new(overlay["folder"])
        return Pair(overlay, self._prefix, self._stack)

    def fill(self, request: Request[Fill, None]) -> None:
        """Copy the host folder into an empty upper layer."""
        fields = request.fields
        pair = self._open(fields["overlay"])
        target = pair.target(COPY)
        previous = fields["previous"] and Pair(fields["overlay"] | {"folder": fields["previous"]}, "", self._stack)
        for turn in range(MOST_PASSES):
            plan = Transfer(pair, HOST)
            plan.compare(keeps_objects=False)
            steps = plan.settle()
            _require_room(steps, fields["room"], fields["overlay"]["path"])
            writer = (SoleWriter if turn else FirstWriter)(pair, HOST, target)
            writer.creator.on_created = _progress(request, len(steps))
            writer.creator.link = _linker(previous) if previous else None
            plan.carry_out(writer, target, steps, is_in_use=False)
            plan.scan.record_keys({step.path for step in writer.done})
            pair.host.refresh()
            if not writer.done:
                break
        if not fields["is_shared"]:
            pair.scan(COPY)
        for folder in list(pair.manifest.keys) if fields["is_shared"] else ():
            if folder and (found := pair.copy.look(folder)):
                pair.manifest.set_keys(folder, stored=stamp_of(found))
        pair.manifest.commit()
        self._stack.close()
        flush_later(fields["overlay"]["folder"])
        request.reply()

    def scan_host(self, request: Request[OnOverlay, HostChanges]) -> None:
        """Find the host's changes, and reply with how much there is to bring in."""
        self._pair = pair = self._open(request.fields["overlay"])
        self._plan = plan = Transfer(pair, HOST)
        if plan.is_empty:
            plan.finish()
        differences = plan.scan.differences
        request.reply(
            {
                "is_empty": plan.is_empty,
                "entries": len(differences),
                "size": _size([each.found for each in differences if each.found]),
                "folders": len(pair.manifest.keys),
                "hidden": sorted(printable(pair.inside(path)) for path in pair.hiding.hidden),
            }
        )

    def bring_in(self, request: Request[BringIn, SyncReport]) -> None:
        """Write the changes that the last scan found, but for those to entries that the capsule has changed too."""
        fields = request.fields
        pair = self._pair
        plan = self._plan
        mount = request.fds[0] if request.fds else None
        if mount is not None:
            self._stack.callback(os.close, mount)
        target = pair.target(COPY, mount)
        recover(target)
        plan.compare(keeps_objects=not fields["is_new"], forced=fields["prefer_host"])
        _prefer_host(plan, fields["prefer_host"])
        # What is to be hidden and cannot be taken away must be named, whatever git thinks of it.
        exposed = [step.path for step in plan.steps if step.verdict and pair.hiding.covers(step.path)]
        if fields["skip_ignored"]:
            plan.drop_ignored(only_conflicts=True)
        steps = plan.settle()
        _require_room(steps, fields["room"], pair.overlay["path"])
        writer = (FileWriter if pair.only else SoleWriter if fields["is_alone"] else StepWriter)(pair, HOST, target)
        writer.creator.times = {} if fields["is_new"] else _times_from_now(steps)
        with flushed_afterwards(pair.overlay["folder"]) if steps else contextlib.nullcontext():
            plan.carry_out(writer, target, steps, is_in_use=not fields["is_new"])
        conflicts = sorted({*plan.conflicts(), *exposed, *writer.overtaken})
        self._stack.close()
        request.reply(
            {
                **count_kinds(writer.done, pair),
                "checkouts": plan.checkouts(),
                "conflicts": [printable(pair.inside(each)) for each in conflicts],
            }
        )
