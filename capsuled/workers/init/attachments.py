"""Adding mounts and secrets to a running capsule. Runs in the init, as the capsule's root."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from ...link import init_messages as ops
from ...link.conventions import SECRETS
from ...link.failures import Failure
from ...link.ops import NoFields
from ...linux import mounts
from ...linux.descriptors import closing
from ...linux.mountinfo import mount_id, mount_table
from ...linux.paths import make_folders, openat2
from ..serving import Handlers, Request
from .masking import Masks
from .spawner import Spawner

RESERVED = ("/proc/", "/dev/", "/sys/", f"{SECRETS}/")
# One variable may hold 128 KiB, with its name.
LONGEST_VARIABLE = 128_000


class Attached(NamedTuple):
    """A mount that the init has attached."""

    key: str
    mount_id: int
    # The kernel reuses the id of a mount that is gone, unless it is held open.
    tree: int
    made_point: bool
    # The daemon's own record of it.
    note: object


class Attachments:
    """Keeps the capsule's mounts and secrets, and serves the requests about them."""

    def __init__(self, spawner: Spawner, masks: Masks, handlers: Handlers) -> None:
        self._spawner = spawner
        self._masks = masks
        self._attached: dict[str, Attached] = {}
        self._secrets: int | None = None
        self._values: dict[str, bytes] = {}
        handlers.add(ops.MAKE_DIRECTORY, self._make_directory)
        handlers.add(ops.ATTACH, self._attach)
        handlers.add(ops.DETACH, self._detach)
        handlers.add(ops.FIND_MOUNT, self._find_attached)
        handlers.add(ops.OPEN_MOUNT, lambda request: request.reply(fds=[self._attached[request.fields["name"]].tree]))
        handlers.add(ops.MAKE_HOME, self._make_home)
        handlers.add(ops.ADD_SECRET, self._add_secret)
        handlers.add(ops.REMOVE_SECRET, self._remove_secret)
        handlers.add(ops.GET_SECRETS, self._list_secrets)
        handlers.add(ops.MASK, lambda request: self._masks.add(request.data))

    def _as_default_user(self, make: Callable[[], None]) -> None:
        """Call a function as the default user, who alone can make anything in a host folder."""
        identities = self._spawner.identities
        identities.enter(identities.find(self._spawner.user))
        try:
            make()
        finally:
            identities.leave()

    def make_for_default_user(self, path: str) -> None:
        """Make a folder and its missing parents, owned by the default user."""
        account = self._spawner.identities.find(self._spawner.user)
        try:
            make_folders(path, account.uid, account.gid)
        except OSError:
            self._as_default_user(lambda: os.makedirs(path, exist_ok=True))

    def _make_directory(self, request: Request[NoFields, None]) -> None:
        self.make_for_default_user(self._spawner.directory)
        request.reply()

    def _make_home(self, request: Request[ops.MakeHome, None]) -> None:
        """Give a folder to the default user, and make it first if need be."""
        path = os.path.realpath(request.fields["path"])
        account = self._spawner.identities.find(self._spawner.user)
        self.make_for_default_user(path)
        self._open_the_way_to(path)
        if os.stat(path).st_uid != account.uid:
            os.chown(path, account.uid, account.gid)
        request.reply()

    def _open_the_way_to(self, path: str) -> None:
        """Let the default user pass through the folders above a path, but for those within a mount of ours."""
        uid = self._spawner.identities.find(self._spawner.user).uid
        ours = {attached.mount_id for attached in self._attached.values()}
        while (path := os.path.dirname(path)) != "/":
            with contextlib.suppress(OSError), closing(openat2(path, os.O_RDONLY, links=False)) as fd:
                found = os.fstat(fd)
                if uid not in (0, found.st_uid) and not found.st_mode & stat.S_IXOTH and mount_id(fd) not in ours:
                    os.fchmod(fd, found.st_mode | stat.S_IXOTH | stat.S_IXGRP)

    def _make_file(self, path: str) -> None:
        """Make an empty file to mount on, unless there is one."""
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not os.path.lexists(path):
            self.make_for_default_user(os.path.dirname(path))
            try:
                os.mknod(path, 0o644)
            except OSError:
                self._as_default_user(lambda: os.mknod(path, 0o644))

    def _attach(self, request: Request[ops.AttachMount, None]) -> None:
        """Attach a mount that a helper has built. A repeat of the request changes nothing."""
        name = request.fields["name"]
        target = request.fields["target"]
        with closing(request.fds[0]) as tree:
            if name not in self._attached or self._attached[name].key != request.fields["key"]:
                made = not os.path.lexists(target)
                real = self._check_target(os.path.realpath(target))
                (self.make_for_default_user if os.path.isdir(tree) else self._make_file)(real)
                self._open_the_way_to(real)
                with closing(openat2(real, os.O_PATH, links=False)) as point:
                    mounts.move_mount(tree, point)
                self._attached[name] = Attached(
                    request.fields["key"], mount_id(tree), os.dup(tree), made, request.fields["note"]
                )
        request.reply()

    def _find_attached(self, request: Request[ops.ByKey, object]) -> None:
        """Reply with the daemon's note on the mount that has this key, or with None."""
        request.reply(next((each.note for each in self._attached.values() if each.key == request.fields["key"]), None))

    def _check_target(self, real: str) -> str:
        """Return a mount point's path, or raise if a mount there would cover something that is needed."""
        covers_secrets = self._secrets is not None and SECRETS.startswith(f"{real}/")
        if real == "/" or f"{real}/".startswith(RESERVED) or covers_secrets:
            raise Failure(f"cannot mount on {real}, which the capsule needs; choose another target", "invalid")
        ours = {attached.mount_id for attached in self._attached.values()}
        for mount in mount_table():
            if mount.id in ours and f"{mount.point}/".startswith(f"{real}/"):
                raise Failure(f"a mount on {real} would cover the one on {mount.point}; unmount that first", "conflict")
        return real

    def _detach(self, request: Request[ops.ByName, None]) -> None:
        """Unmount by name, and remove the mount point if the init made it."""
        if attached := self._attached.get(request.fields["name"]):
            table = mount_table()
            ours = {other.mount_id for other in self._attached.values()}
            if inner := [mount.point for mount in table if mount.parent == attached.mount_id and mount.id in ours]:
                raise Failure(f"{inner[0]} is mounted within it; unmount that first", "conflict")
            # A folder above it may have been renamed, so it is found by its id.
            for point in (mount.point for mount in table if mount.id == attached.mount_id):
                mounts.umount(point)
                if attached.made_point:
                    with contextlib.suppress(OSError):
                        (os.rmdir if os.path.isdir(point) else os.unlink)(point)
            os.close(self._attached.pop(request.fields["name"]).tree)
        request.reply()

    def _secrets_folder(self) -> int:
        """Return a descriptor of the secrets' tmpfs, which is mounted on first use."""
        if self._secrets is None:
            if os.path.ismount(above := os.path.dirname(SECRETS)):
                raise Failure(f"secrets go in {SECRETS}, and something is mounted on {above}", "conflict")
            os.makedirs(SECRETS, exist_ok=True)
            flags = mounts.MS_NOSUID | mounts.MS_NODEV | mounts.MS_NOEXEC
            mounts.mount("secrets", SECRETS, "tmpfs", flags, "mode=755,size=64m")
            self._secrets = os.open(SECRETS, os.O_PATH)
        return self._secrets

    def _add_secret(self, request: Request[ops.AddSecret, None]) -> None:
        """Write a secret to a file of its user's and, where asked, set its variable and mask it in output."""
        name = request.fields["name"]
        variable = request.fields["variable"]
        value = request.data
        account = self._spawner.identities.find(request.fields["user"] or self._spawner.user)
        if variable and (b"\0" in value or len(value) > LONGEST_VARIABLE):
            raise Failure("a variable cannot hold a NUL byte or more than 128,000 bytes; mount it as a file alone")
        if request.fields["redact"]:
            self._masks.add(value)
        folder = self._secrets_folder()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400, dir_fd=folder), "wb") as file:
            os.fchown(file.fileno(), account.uid, account.gid)
            file.write(value)
        self._values[name] = value
        if variable:
            self._spawner.secrets[name] = account.uid, variable, os.fsdecode(value)
        request.reply()

    def _list_secrets(self, request: Request[NoFields, dict[str, str]]) -> None:
        """Reply with the mounted values and all masked lines, so that a fork of the capsule can get them too."""
        request.reply({name: value.hex() for name, value in self._values.items()}, data=b"\n".join(self._masks.lines))

    def _remove_secret(self, request: Request[ops.ByName, None]) -> None:
        """Remove a secret's file and variable. Its value stays masked."""
        self._values.pop(request.fields["name"], None)
        self._spawner.secrets.pop(request.fields["name"], None)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(request.fields["name"], dir_fd=self._secrets_folder())
        request.reply()
