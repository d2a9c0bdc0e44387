"""`capsule diff`: list what a capsule has changed."""

import difflib
import os
import stat
import sys

from ...blocking import Capsule, Client
from ...wire.base import LARGEST_READ
from ...wire.errors import FileError
from ...wire.files import Change
from ...wire.settings import Mount
from .. import overlays
from ..output import harmless, print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("path", metavar="PATH", nargs="?", default="/", help="only at or beneath this path")
    parser.add_argument("-p", "--patch", action="store_true", help="show the changes to overlay mounts line by line")
    parser.add_json()


def _on_the_host(path: str) -> bytes:
    """Return the content to compare for a path on the host."""
    found = os.lstat(path)
    if stat.S_ISREG(found.st_mode):
        with open(path, "rb") as file:
            return file.read(LARGEST_READ)
    return b"link to %b\n" % os.fsencode(os.readlink(path)) if stat.S_ISLNK(found.st_mode) else b""


def _in_the_capsule(capsule: Capsule, path: str) -> bytes:
    """Return the content to compare for a path in the capsule."""
    found = capsule.stat(path)
    if found.kind == "file":
        return capsule.read_file(path, length=LARGEST_READ)
    return f"link to {found.target}\n".encode() if found.kind == "symlink" else b""


def _lines(data: bytes) -> list[str]:
    """Split a file into lines, marking a last one that has no newline as `diff` does."""
    *whole, last = data.decode(errors="backslashreplace").split("\n")
    return [*whole, f"{last}\n\\ No newline at end of file"] if last else whole


def _patch(capsule: Capsule, mount: Mount, change: Change) -> list[str]:
    """Return the lines of a unified diff for one change, or one line that says why there is none."""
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
    name = harmless(inner)
    hunks = "\n".join(difflib.unified_diff(_lines(old), _lines(new), f"a/{name}", f"b/{name}", lineterm=""))
    return hunks.split("\n") if hunks else [f"{change.change}: {inner}"]


def _print_patches(capsule: Capsule, mounts: list[Mount], changes: list[Change]) -> None:
    """Print a patch for each change that lies in an overlay. A later mount hides an earlier one."""
    for change in changes:
        holders = [mount for mount in mounts if change.path.startswith(f"{mount.target}/")]
        if holders:
            for line in _patch(capsule, holders[-1], change):
                print(harmless(line, keep="\t"))


def _line(change: Change) -> str:
    return f"{change.change[0].upper()} {harmless(change.path)}"


def _diff(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    if arguments.patch and client.address.startswith("ssh://"):
        arguments.parser.error("--patch reads the host's files, so run it on the daemon's host")
    changes = capsule.diff(arguments.path)
    found = capsule.get()
    left_behind = overlays.unmounted_changes(capsule, found, arguments.path)
    if arguments.json:
        print_json(changes + [change for _, more in left_behind for change in more])
        return
    if arguments.patch:
        _print_patches(capsule, overlays.mounted(found), changes)
    else:
        sys.stdout.writelines(f"{_line(change)}\n" for change in changes)
    for mount, more in left_behind:
        sys.stdout.writelines(f"{_line(change)} (in the unmounted overlay {mount.mount_name})\n" for change in more)


VERB = Verb(_declare, _diff, ["diff box /src", "diff --patch box"])
