"""Files in memory: shell text too long for an argument, a named shell's state, and what a network provides."""

import contextlib
import itertools
import os

from ...link.conventions import HOSTNAME, PROVIDED
from ...link.init_messages import ByName, Hosts
from ...linux.keyed import keyed_syscall
from ...linux.mounts import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, mount
from ..accounts import Account
from ..serving import Request


def _create(name: str, mode: int) -> int:
    """Make a new file in the folder, which is mounted on first use, and return its descriptor."""
    if not os.path.ismount(PROVIDED):
        mount("tmpfs", PROVIDED, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, "mode=711,size=256m")
    return os.open(f"{PROVIDED}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def _publish(name: str, content: bytes) -> str:
    """Write a file that every user can read, and return its path. A reader sees the old content or the new."""
    remove([f"{PROVIDED}/new"])
    with open(_create("new", 0o644), "wb") as file:
        file.write(content)
    os.rename(f"{PROVIDED}/new", path := f"{PROVIDED}/{name}")
    return path


class Scratch:
    """Makes those files."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def write(self, owner: Account, text: str) -> str:
        """Write text to a new file that belongs to `owner`, and return its path."""
        name = str(next(self._numbers))
        with open(_create(name, 0o600), "wb") as file:
            os.fchown(file.fileno(), owner.uid, owner.gid)
            file.write(os.fsencode(text))
        return f"{PROVIDED}/{name}"

    def provide(self, request: Request[ByName, None]) -> None:
        _publish(request.fields["name"], request.data)
        request.reply()

    def set_hosts(self, request: Request[Hosts, None]) -> None:
        """Set the host name, and mount files that name it over those of the image, so that no snapshot has it."""
        name = request.fields["name"].encode()
        keyed_syscall("sethostname", "sethostname", name, len(name))
        with open("/etc/hosts", "rb") as file:
            hosts = file.read().replace(f"127.0.1.1 {HOSTNAME}\n".encode(), b"")
        hosts += "".join(f"\n{address} {other}" for other, address in request.fields["others"].items()).encode()
        for each, content in (("hostname", name + b"\n"), ("hosts", b"%b\n127.0.1.1 %b\n" % (hosts.rstrip(), name))):
            mount(_publish(each, content), f"/etc/{each}", flags=MS_BIND)
        request.reply()


def remove(paths: list[str]) -> None:
    """Delete the files that still exist."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
