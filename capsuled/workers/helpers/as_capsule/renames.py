"""Giving an overlay its own copy of each renamed folder. Runs in a helper inside the capsule, as its default user.

The kernel leaves such a folder's files in the lower layer, under the old name, where an apply would change them. The
copy is made through the mount, since the kernel remembers what it has looked up.
"""

import os
import shutil
import stat

from capsule_client.trees.removal import remove_tree

from ....link.failures import Failure, explain
from ....link.helper_messages import FileCall
from ....linux.paths import RENAME_EXCHANGE, renameat2
from ...serving import Request

# The temporary name of a copy. It is always the same, so that the next try clears what a killed one left.
BESIDE = ".capsuled-renaming"


def _link_tree(source: str, target: str) -> None:
    """Rebuild a tree from hard links.

    A link makes the overlay copy a file, which stays the same for whoever has it open.
    """
    if not stat.S_ISDIR(os.lstat(source).st_mode):
        os.link(source, target, follow_symlinks=False)
        return
    os.mkdir(target, 0o700)
    for name in os.listdir(source):
        _link_tree(f"{source}/{name}", f"{target}/{name}")
    shutil.copystat(source, target)


def _clear(path: str) -> None:
    """Remove a tree, if it exists."""
    if os.path.lexists(path):
        remove_tree(path, force=True)


def copy_up(request: Request[FileCall, None]) -> None:
    """Replace each folder that the packet's bytes list by a copy that lies wholly in the upper layer."""
    top = request.fields["path"]
    for name in os.fsdecode(request.data).split("\0"):
        path = f"{top}/{name}"
        beside = os.path.join(top, os.path.dirname(name), BESIDE)
        try:
            _clear(beside)
            if path != beside:
                _link_tree(path, beside)
                renameat2(beside, path, RENAME_EXCHANGE)
        except OSError as error:
            cause = f"{path} was renamed, and the overlay cannot take its own copy ({explain(error)})"
            raise Failure(f"{cause}; move it back, and use `cp -r` instead", "conflict") from None
        finally:
            _clear(beside)
    request.reply()
