"""Finding a path in an image's layers, which are untrusted. Runs in a helper, with the launcher's privileges."""

import contextlib
import stat
from typing import NamedTuple

from ....link.state_paths import layer_folder
from ....linux.descriptors import closing
from ..common.stacks import Folder, Layer, Node, open_stack

LARGEST = 256 * 1024
MOST_LINKS = 40


class Place(NamedTuple):
    """Where a path leads in an image: the entry that is there, if any, and what it holds."""

    # With no link in it; the root's is empty.
    path: str
    node: Node | None
    folder: Folder


def open_image(names: list[str], prefix: str, stack: contextlib.ExitStack) -> Folder:
    """Open an image's layers, named top first, as one folder."""
    layers = [(Layer(changed=False, name=name), f"{layer_folder(name)}/root") for name in names]
    return open_stack(layers, prefix, stack)


def locate(top: Folder, path: str, stack: contextlib.ExitStack) -> Place:
    """Resolve a path. Links are followed within the image, so none can lead to the host."""
    trail = [Place("", None, top)]
    pending = path.split("/")[::-1]
    links = 0
    while pending:
        name = pending.pop()
        here = trail[-1]
        if name == "..":
            trail = trail[:-1] or trail
        elif name not in ("", "."):
            node = here.folder.get(name)
            if node and stat.S_ISLNK(node.stat.st_mode) and (links := links + 1) <= MOST_LINKS:
                trail = trail[:1] if node.target().startswith("/") else trail
                pending += node.target().split("/")[::-1]
            else:
                trail.append(Place(f"{here.path}/{name}", node, here.folder.enter(name, stack)))
    return trail[-1]


def read_file(top: Folder, path: str) -> str:
    """Return the start of a file's text, or an empty string if there is no such file."""
    with contextlib.ExitStack() as stack:
        node = locate(top, path, stack).node
        if node is None or not stat.S_ISREG(node.stat.st_mode):
            return ""
        with closing(node.open()) as fd, open(fd, "rb", closefd=False) as file:
            return file.read(LARGEST).decode(errors="replace")
