"""Deleting folders of the state folder, whatever a capsule made in them. Runs with the launcher's privileges."""

import contextlib

from capsule_client.trees.removal import remove_tree

from ....link.helper_messages import DeleteFolders
from ...serving import Request


def remove(request: Request[DeleteFolders, None]) -> None:
    for path in request.fields["paths"]:
        with contextlib.suppress(FileNotFoundError):
            remove_tree(path)
    request.reply()
