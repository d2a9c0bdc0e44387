"""Reading the files in which an image names its package sources. Runs in a helper, with the launcher's privileges."""

import contextlib
import re

from ....link.layer_messages import OnLayers
from ...serving import Request
from .lookup import locate, open_image, read_file

FILES = {
    "etc/apt": ("sources.list",),
    "etc/apt/sources.list.d": (".list", ".sources"),
    "etc/apk": ("repositories",),
    "etc/yum.repos.d": (".repo",),
}
# A source of apt can be a file that lists mirrors.
MIRROR_FILE = re.compile(r"(?m)^[^#\n]*?\bmirror\+(?:file|copy):/+(\S+)")


def read(request: Request[OnLayers, list[str]], prefix: str) -> None:
    """Reply with the text of each such file of apt, apk and dnf."""
    texts = []
    with contextlib.ExitStack() as stack:
        top = open_image(request.fields["layers"], prefix, stack)
        for path, endings in FILES.items():
            names = sorted(locate(top, path, stack).folder.names())
            texts += [read_file(top, f"{path}/{name}") for name in names if name.endswith(endings)]
        texts += [read_file(top, path) for path in set(MIRROR_FILE.findall("\n".join(texts)))]
    request.reply(texts)
