"""Giving an overlay its own copy of each renamed folder, whose files the kernel leaves under the old name beneath it.

Once the host's folder changes, what lies there is wrong. The copy is made through the mount, by a helper within the
capsule, since the kernel remembers what it has looked up.
"""

import os
import shutil
import stat

from capsule_client.trees.removal import remove_tree

from ....link.failures import Failure, explain
from ....link.helper_messages import FileCall
from ....linux.paths import RENAME_EXCHANGE, renameat2
from ...serving import Request

# Always the same, so that the next try clears what a killed one left.
BESIDE = ".capsuled-renaming"


def _link_tree(source: str, target: str) -> None:
    """A link makes the overlay copy the file, and keeps it the same file for whoever has it open."""
    if not stat.S_ISDIR(os.lstat(source).st_mode):
        os.link(source, target, follow_symlinks=False)
        return
    os.mkdir(target, 0o700)
    for name in os.listdir(source):
        _link_tree(f"{source}/{name}", f"{target}/{name}")
    shutil.copystat(source, target)


def _clear(path: str) -> None:
    if os.path.lexists(path):
        remove_tree(path, force=True)


def copy_up(request: Request[FileCall, None]) -> None:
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
