"""Reads mounts as they are written on the command line."""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Iterable, Sequence

import msgspec

from ..wire.errors import InvalidParams
from ..wire.settings import Mount, MountMode

MODES: dict[str, MountMode] = {"ro": "readOnly", "rw": "readWrite", "overlay": "overlay", "O": "overlay"}
MOUNT = "SOURCE[:TARGET][:ro|rw|overlay]"
MOUNT_HELP = (
    "a folder or file of the host's, ro by default, if SOURCE starts with / . or ~; else a volume, rw by default"
)


def mount(text: str) -> Mount:
    """Read `SOURCE[:TARGET][:MODE]`, naming the mount after its source."""
    source, *rest = text.split(":")
    mode = MODES[rest.pop()] if rest and rest[-1] in MODES else None
    if len(rest) > 1 or not source or (rest and not rest[0].startswith(("/", "."))):
        raise ArgumentTypeError(f"{text!r} is not {MOUNT}, with a TARGET that starts with / or .")
    path = os.path.abspath(os.path.expanduser(source)) if source.startswith(("/", ".", "~")) else None
    if path is None and "/" in source:
        raise ArgumentTypeError(f"{source!r} is not a volume's name; for a folder, write ./{source}")
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", os.path.basename(path or source)).lstrip(".-")[:100] or "folder"
    return Mount(name, None if path else source, path, mode, rest[0] if rest else None)


def distinct(mounts: Iterable[Mount], taken: Iterable[str] = (), *, as_host_root: bool) -> list[Mount]:
    """Add a number to each mount's name that is already taken, since two folders may have one name."""
    names = set(taken)
    result = []
    for each in mounts:
        choices = (each.mount_name, *(f"{each.mount_name}-{number}" for number in range(2, len(names) + 3)))
        name = next(choice for choice in choices if choice not in names)
        names.add(name)
        result.append(msgspec.structs.replace(each, mount_name=name, as_host_root=as_host_root))
    return result


def is_mount_name(given: str) -> bool:
    """Say whether a word is a mount's name, as opposed to its target."""
    return not given.startswith(("/", "."))


def mount_name(given: str | None, mounts: Sequence[Mount], directory: str) -> str:
    """Return the name of the mount that has this name or target. If none is given, there must be only one mount."""
    if given and is_mount_name(given):
        return given
    target = given and os.path.normpath(os.path.join(directory, given))
    names = [each.mount_name for each in mounts if target in (None, each.target)]
    if len(names) != 1:
        known = ", ".join(f"{each.mount_name} at {each.target}" for each in mounts) or "none"
        raise InvalidParams(f"name the mount; those that this can act on are: {known}")
    return names[0]
