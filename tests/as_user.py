"""Run by root: `as_user.py UID range|single PROGRAM...` runs a program as a user who exists only for it."""

import os
import sys
import tempfile
from pathlib import Path

from capsuled.linux import mounts

NAME = "capsuled-test"


def cover(path, text):
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        os.chmod(file.name, 0o644)
        mounts.mount(file.name, path, flags=mounts.MS_BIND)


def interpreter_folders():
    """The installations on the way from `sys.executable` to the program, which may lead through several links."""
    hops = [Path(sys.executable)]
    while hops[-1].is_symlink():
        hops.append(hops[-1].parent / hops[-1].readlink())
    return {Path(sys.base_prefix), *(Path(os.path.normpath(hop)).parent.parent for hop in hops)}


def make_reachable(paths):
    """The interpreter or the checkout may lie beneath a folder that only root can enter."""
    trees = {path: mounts.open_tree(str(path)) for path in {*paths, *map(Path.resolve, paths)}}
    for path, tree in sorted(trees.items()):
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                mounts.mount("tmpfs", str(parent), "tmpfs", options="mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            mounts.move_mount(tree, str(path))


def main(uid, ids, *argv):
    mounts.unshare_mounts()
    cover("/etc/passwd", Path("/etc/passwd").read_text() + f"{NAME}:x:{uid}:{uid}::/nonexistent:/bin/sh\n")
    for path in ("/etc/subuid", "/etc/subgid"):
        cover(path, f"{NAME}:1500000000:65536\n" if ids == "range" else "")
    make_reachable({*interpreter_folders(), Path(__file__).absolute().parent.parent})
    os.setgroups([])
    os.setgid(int(uid))
    os.setuid(int(uid))
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
