"""Reading the files in which an image names its package sources. Runs in a helper."""

import contextlib
import stat

from ..link import Request
from ..linux.paths import closing
from .stacks import Folder, Layer, open_stack

FILES = {
    "etc/apt": ("sources.list",),
    "etc/apt/sources.list.d": (".list", ".sources"),
    "etc/apk": ("repositories",),
    "etc/yum.repos.d": (".repo",),
}
LARGEST = 256 * 1024


def read_file(folder: Folder, name: str) -> str:
    node = folder.get(name)
    if node is None or not stat.S_ISREG(node.stat.st_mode):
        return ""
    with closing(node.open()) as fd, open(fd, "rb", closefd=False) as file:
        return file.read(LARGEST).decode(errors="replace")


def open_image(request: Request, stack: contextlib.ExitStack) -> Folder:
    layers: list[tuple[Layer, str | int]] = [
        (Layer(changed=False), f"layers/{name}/root") for name in request["layers"]
    ]
    return open_stack(layers, request["rootless"], stack)


def read(request: Request) -> None:
    texts = []
    with contextlib.ExitStack() as stack:
        top = open_image(request, stack)
        for path, endings in FILES.items():
            folder = top
            for name in path.split("/"):
                folder = folder.enter(name, stack)
            texts += [read_file(folder, name) for name in sorted(folder.names()) if name.endswith(endings)]
    request.reply(texts)
