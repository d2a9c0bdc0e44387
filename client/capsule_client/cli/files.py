"""`cp`, `diff` and `apply`."""

import difflib
import os
import re
import stat
import sys

from .._progress import progress_bar
from ..blocking import Capsule, Client
from ..wire.base import LARGEST_READ
from ..wire.capsules import CapsuleSummary
from ..wire.errors import FileError
from ..wire.files import Change
from ..wire.settings import Mount
from . import specs
from .verb import Arguments, Parser, Verb, harmless, print_json

REMOTE = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.-]*):(.*)", re.DOTALL)


def _declare_cp(parser: Parser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a path here, or CAPSULE:PATH; FOLDER/. copies its contents")
    parser.add_argument("destination", metavar="DESTINATION", help="the other of the two")
    parser.add_argument("-u", "--user", help="whose rights to use in the capsule")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def _size_of(path: str) -> int:
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(os.lstat(file).st_size for file in files) if os.path.isdir(path) else os.stat(path).st_size


def _cp(client: Client, arguments: Arguments) -> None:
    source = REMOTE.fullmatch(arguments.source)
    destination = REMOTE.fullmatch(arguments.destination)
    if bool(source) == bool(destination):
        arguments.parser.error("exactly one of the two must be CAPSULE:PATH")
    with progress_bar("copying", hidden=arguments.quiet) as bar:
        if source:
            client.capsule(source[1]).download(
                source[2] or ".", arguments.destination, user=arguments.user, progress=bar.advance
            )
        elif destination:
            bar.expect(lambda: _size_of(arguments.source))
            client.capsule(destination[1]).upload(
                arguments.source, destination[2] or ".", user=arguments.user, progress=bar.advance
            )


def _left_behind(capsule: Capsule, found: CapsuleSummary, path: str = "/") -> list[tuple[Mount, list[Change]]]:
    """The changes of overlays that were unmounted."""
    pairs = [(mount, capsule.diff(path, mount.mount_name)) for mount in found.unmounted_overlays]
    return [(mount, changes) for mount, changes in pairs if changes]


def _declare_diff(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("path", metavar="PATH", nargs="?", default="/", help="only at or beneath this path")
    parser.add_argument("-p", "--patch", action="store_true", help="show the changes to overlay mounts line by line")
    parser.add_json()


def _on_the_host(path: str) -> bytes:
    found = os.lstat(path)
    if stat.S_ISREG(found.st_mode):
        with open(path, "rb") as file:
            return file.read(LARGEST_READ)
    return b"link to %b\n" % os.fsencode(os.readlink(path)) if stat.S_ISLNK(found.st_mode) else b""


def _in_the_capsule(capsule: Capsule, path: str) -> bytes:
    found = capsule.stat(path)
    if found.kind == "file":
        return capsule.read_file(path, length=LARGEST_READ)
    return f"link to {found.target}\n".encode() if found.kind == "symlink" else b""


def _lines(data: bytes) -> list[str]:
    *whole, last = data.decode(errors="backslashreplace").split("\n")
    return [*whole, f"{last}\n\\ No newline at end of file"] if last else whole


def _patch(capsule: Capsule, mount: Mount, change: Change) -> list[str]:
    inner = change.path.removeprefix(f"{mount.target}/")
    if mount.host_path is None:
        return [f"{change.change}: {inner} (in an overlay of the volume {mount.volume}, which cannot be applied)"]
    try:
        old = b"" if change.change == "added" else _on_the_host(f"{mount.host_path}/{inner}")
        new = b"" if change.change == "deleted" else _in_the_capsule(capsule, change.path)
    except OSError, FileError:
        return [f"{change.change}: {inner} (cannot be read under this name)"]
    if b"\0" in old + new or LARGEST_READ in (len(old), len(new)):
        return [f"{change.change}: {inner} (binary or large)"]
    names = (f"{side}/{harmless(inner)}" for side in "ab")
    hunks = "\n".join(difflib.unified_diff(_lines(old), _lines(new), next(names), next(names), lineterm=""))
    return hunks.split("\n") if hunks else [f"{change.change}: {inner}"]


def _line(change: Change) -> str:
    return f"{change.change[0].upper()} {harmless(change.path)}"


def _diff(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    if arguments.patch and client.address.startswith("ssh://"):
        arguments.parser.error("--patch reads the host's files, so run it on the daemon's host")
    changes = capsule.diff(arguments.path)
    found = capsule.get()
    left_behind = _left_behind(capsule, found, arguments.path)
    if arguments.json:
        print_json(changes + [change for _, more in left_behind for change in more])
        return
    if not arguments.patch:
        sys.stdout.writelines(f"{_line(change)}\n" for change in changes)
    else:
        mounts = specs.overlays(found)[::-1]
        for change in changes:
            if mount := next((mount for mount in mounts if change.path.startswith(f"{mount.target}/")), None):
                sys.stdout.writelines(f"{harmless(line, keep=chr(9))}\n" for line in _patch(capsule, mount, change))
    for mount, more in left_behind:
        sys.stdout.writelines(f"{_line(change)} (in the unmounted overlay {mount.mount_name})\n" for change in more)


def _declare_apply(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("mount", metavar="MOUNT", nargs="?", help="its name or target, if there are several")
    parser.add_json()


def _overlay_to_apply(capsule: Capsule, given: str | None) -> str:
    if given and specs.is_mount_name(given):
        return given
    found = capsule.get()
    mounts = specs.overlays(found) + [mount for mount, _ in _left_behind(capsule, found)]
    return specs.mount_name(given, [mount for mount in mounts if mount.host_path], found.directory)


def _apply(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    applied = capsule.apply_changes(_overlay_to_apply(capsule, arguments.mount))
    summary = f"{applied.added} added, {applied.modified} modified, {applied.deleted} deleted"
    if arguments.json:
        print_json(applied)
    else:
        print(summary)


CP = Verb(_declare_cp, _cp, ["cp ./src box:", "cp box:build/report.html .", "cp ./data/. box:/srv/data"])
DIFF = Verb(_declare_diff, _diff, ["diff box /src", "diff --patch box"])
APPLY = Verb(_declare_apply, _apply, ["apply box", "apply box /src"])
