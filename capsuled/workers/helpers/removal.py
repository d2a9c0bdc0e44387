"""Deleting folders of the state directory, whatever a capsule made in them."""

import contextlib

from capsule_client.trees.removal import remove_tree

from ..serving import Request


def remove(request: Request) -> None:
    for path in request["paths"]:
        with contextlib.suppress(FileNotFoundError):
            remove_tree(path)
    request.reply()
