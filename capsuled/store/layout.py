"""The folders beneath the state folder, and the lock on it."""

import fcntl
import glob
import os
import secrets
import struct

from ..base.config import StartupError
from ..link.state_paths import CAPSULES, LAYERS, PULLS, STAGE, VOLUMES

PRIVATE = (CAPSULES, "trash", VOLUMES, "secrets", LAYERS, STAGE)
ACL_VERSION = 2
ACL_NO_ID = 0xFFFFFFFF
ACL_OWNER = 0x01
ACL_USER = 0x02
ACL_GROUP = 0x04
ACL_MASK = 0x10
ACL_OTHER = 0x20


def new_key() -> str:
    """Make up a name for a folder in the state folder."""
    return secrets.token_hex(6)


def _readable_by(uid: int) -> bytes:
    """Encode an ACL that lets one more user read."""
    entries = [(ACL_OWNER, 7, ACL_NO_ID), (ACL_USER, 5, uid), (ACL_GROUP, 0, ACL_NO_ID)]
    entries += [(ACL_MASK, 5, ACL_NO_ID), (ACL_OTHER, 0, ACL_NO_ID)]
    return struct.pack("<I", ACL_VERSION) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


class Layout:
    def __init__(self, path: str) -> None:
        self.root = os.path.realpath(path)
        self._owners: set[int] = set()
        os.makedirs(self.root, exist_ok=True)
        if os.stat(self.root).st_uid != os.geteuid():
            raise StartupError(f"the state folder {self.root} belongs to another user; choose one of your own")
        if not os.path.exists(self.path("daemon.lock")) and {*PRIVATE, "output"} & set(os.listdir(self.root)):
            raise StartupError(f"{self.root} holds folders that are not capsuled's; choose an empty state folder")
        self._lock()
        # Other callers pass through these on the way to their own files.
        for folder, mode in [(".", 0o711), ("output", 0o711), (PULLS, 0o711), *((name, 0o700) for name in PRIVATE)]:
            os.makedirs(self.path(folder), mode, exist_ok=True)
            os.chmod(self.path(folder), mode)

    def _lock(self) -> None:
        fd = os.open(self.path("daemon.lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(fd, 32).decode(errors="replace").strip()
            raise StartupError(
                f"another capsuled (pid {holder}) is using {self.root}; stop it or choose another --state-dir"
            ) from None
        os.ftruncate(fd, 0)
        os.write(fd, b"%d\n" % os.getpid())

    def path(self, *parts: str) -> str:
        """Return the absolute path of something in the state folder."""
        return os.path.join(self.root, *parts)

    def output_folders(self) -> list[str]:
        """List each capsule's folder of output."""
        return [folder.rstrip("/") for folder in glob.glob(f"{glob.escape(self.root)}/output/*/*/")]

    def output_root(self, owner: int) -> str:
        """Return the folder for an owner's output, and make it if need be. Only that owner can read what is in it."""
        folder = f"{self.root}/output/{owner}"
        if owner not in self._owners:
            os.makedirs(folder, 0o700, exist_ok=True)
            if owner != os.geteuid():
                for attribute in ("system.posix_acl_access", "system.posix_acl_default"):
                    os.setxattr(folder, attribute, _readable_by(owner))
            os.close(os.open(f"{folder}/empty", os.O_RDONLY | os.O_CREAT, output_mode(owner)))
            self._owners.add(owner)
        return folder


def output_mode(owner: int) -> int:
    """Return the mode for an output file. Under an ACL, the group's bits limit what the owner may do."""
    return 0o400 if owner == os.geteuid() else 0o440
