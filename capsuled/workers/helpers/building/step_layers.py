"""Making a layer of what a step wrote. Runs in a helper, with the launcher's privileges, once the capsule has ended."""

import contextlib
import os
import stat

from ....link.build_messages import FindMissing
from ....link.layer_messages import OnScratch, WriteLayer
from ....link.state_paths import layer_folder
from ....linux.descriptors import closing
from ....linux.paths import FOLDER, openat2
from ...serving import Request
from ..as_root.copying import copy_changes
from ..as_root.lookup import locate, open_image
from ..common.stacks import Folder, Layer, read_attribute

REDIRECT = "trusted.overlay.redirect"


def find_missing(request: Request[FindMissing, list[str]], prefix: str) -> None:
    missing = []
    with contextlib.ExitStack() as stack:
        top = open_image(request.fields["layers"], prefix, stack)
        for asked in request.fields["paths"]:
            path = asked
            while (place := locate(top, path, stack)).path and place.node is None:
                missing.append(place.path)
                path = os.path.dirname(place.path)
    request.reply(missing)


def _survey(fd: int, depth: int = 0) -> tuple[int, bool]:
    """Return the bytes that a tree takes, and whether the overlay has renamed a folder of a lower layer within it."""
    # This refuses a tree that is too deep.
    Folder([(Layer(changed=True), fd)], "", depth=depth)
    size, is_renamed = 0, False
    with os.scandir(fd) as entries:
        for entry in entries:
            found = entry.stat(follow_symlinks=False)
            size += min(found.st_size, found.st_blocks * 512) // found.st_nlink if stat.S_ISREG(found.st_mode) else 0
            if stat.S_ISDIR(found.st_mode):
                with closing(os.open(entry.name, FOLDER, dir_fd=fd)) as inner:
                    more, has_renamed = _survey(inner, depth + 1)
                    size += more
                    is_renamed = is_renamed or has_renamed or read_attribute(inner, REDIRECT) is not None
    return size, is_renamed


def _remove_if_empty(top: int, path: str) -> None:
    """Remove a file or folder that was made only to mount on."""
    parent, name = os.path.split(path)
    with contextlib.suppress(OSError), closing(openat2(parent, FOLDER, root=top, links=False)) as fd:
        found = os.lstat(name, dir_fd=fd)
        if stat.S_ISDIR(found.st_mode):
            os.rmdir(name, dir_fd=fd)
        elif not found.st_size:
            os.unlink(name, dir_fd=fd)


def seal(request: Request[WriteLayer, int | None], prefix: str) -> None:
    """Turn a capsule's upper folder into a layer: by a rename or, where that would not do, by a copy."""
    fields = request.fields
    (part,) = fields["parts"]
    with closing(os.open(part["upper"], FOLDER)) as top:
        for path in sorted(fields["omitted"], reverse=True):
            _remove_if_empty(top, path)
        size, is_renamed = _survey(top)
        is_empty = not os.listdir(top)
    if is_renamed or fields["disks"]:
        copy_changes(fields | {"omitted": []}, prefix)
    elif not is_empty:
        os.mkdir(layer_folder(fields["scratch"]))
        os.rename(part["upper"], f"{layer_folder(fields['scratch'])}/root")
    request.reply(None if is_empty else size)


def measure(request: Request[OnScratch, int]) -> None:
    os.makedirs(layer_folder(request.fields["scratch"]), exist_ok=True)
    with closing(os.open(layer_folder(request.fields["scratch"]), FOLDER)) as fd:
        request.reply(_survey(fd)[0])
