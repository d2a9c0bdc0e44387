"""A capsule's store: a copy of each version of a file that a checkpoint has, and those checkpoints' listings.

Each lies in a file that is named by its id, and never changes. A listing is written after all that it refers to.
"""

import contextlib
import functools
import marshal
import os
import zlib
from typing import Any

from ....link.state_paths import capsule_folder
from ....linux.descriptors import closing
from ....linux.paths import FOLDER
from ..as_root.copying import Copier
from ..common.durability import this_boot
from ..common.stacks import Layer, Node
from .listings import Listings, is_listing

LIVE = Layer(changed=True)
PARTIAL = "partial"
# While this is there, a listing may lack some of what it refers to.
SWEEPING = "sweeping"


class Store:
    def __init__(self, capsule: str, prefix: str, stack: contextlib.ExitStack) -> None:
        self._folder = f"{capsule_folder(capsule)}/checkpoints"
        self._prefix = prefix
        self._stack = stack
        # What an earlier boot wrote may be torn.
        self._index = f"index-{this_boot().decode().strip()}"
        self._trusts_listings = not os.path.lexists(f"{self._folder}/{SWEEPING}")
        self.listings = Listings(self._folder)
        self.copied_bytes = 0

    @functools.cached_property
    def fd(self) -> int:
        """Its folder, which is made on first use, since a snapshot must also work on a full disk."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        self._stack.callback(os.close, fd := os.open(self._folder, FOLDER))
        return fd

    @functools.cached_property
    def _copier(self) -> Copier:
        return Copier(self.fd, self._prefix, set())

    def _has(self, id: str) -> bool:
        return os.access(id, os.F_OK, dir_fd=self.fd, follow_symlinks=False)

    def _write(self, name: str, data: bytes) -> None:
        with open(os.open(PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._cleared), "wb") as file:
            file.write(data)
        os.rename(PARTIAL, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    @functools.cached_property
    def _cleared(self) -> int:
        """Its folder, without the file that a helper was writing when it was killed."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(PARTIAL, dir_fd=self.fd)
        return self.fd

    def read_index(self) -> Any:
        with contextlib.suppress(FileNotFoundError), open(f"{self._folder}/{self._index}", "rb") as file:
            return marshal.loads(file.read())
        return None

    def write_index(self, index: Any) -> None:
        # ext4 would wait for the disk in a rename onto the old one.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._index, dir_fd=self.fd)
        self._write(self._index, marshal.dumps(index))

    def keep(self, live: int, listing: str) -> None:
        """Copy what the store lacks of the open folder `live`, which `listing` describes."""
        if self._trusts_listings and self._has(listing):
            return
        for name, id in self.listings.entries(listing).items():
            if is_listing(id):
                with closing(os.open(name, FOLDER, dir_fd=live)) as inner:
                    self.keep(inner, id)
            elif not self._has(id):
                found = os.lstat(name, dir_fd=live)
                self._copier.copy_as(Node(LIVE, live, name, found), self._cleared, PARTIAL)
                os.rename(PARTIAL, id, src_dir_fd=self.fd, dst_dir_fd=self.fd)
                self.copied_bytes += min(found.st_size, found.st_blocks * 512)
        if not self._has(listing):
            self._write(listing, zlib.compress(self.listings.texts[listing], 1))

    def copy_out(self, id: str, parent: int, name: str) -> None:
        self._copier.copy_as(Node(LIVE, self.fd, id, os.lstat(id, dir_fd=self.fd)), parent, name)

    def sweep(self, roots: list[str]) -> None:
        """Remove all that these trees do not need."""
        wanted = {self._index, SWEEPING, *roots}
        waiting = list(roots)
        while waiting:
            # A power cut may have torn one, in a checkpoint that is refused.
            with contextlib.suppress(FileNotFoundError, zlib.error):
                fresh = set(self.listings.entries(waiting.pop()).values()) - wanted
                wanted |= fresh
                waiting += filter(is_listing, fresh)
        unwanted = set(os.listdir(self.fd)) - wanted
        # A full disk may have no room for the mark. Any old file can become it.
        if unwanted:
            os.rename(unwanted.pop(), SWEEPING, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        for name in unwanted:
            os.unlink(name, dir_fd=self.fd)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(SWEEPING, dir_fd=self.fd)
