"""The layer store. A layer is a folder that never changes, and it is removed once nothing uses it."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator

from ..link.state_paths import CONTINUES, LAYERS, layer_folder
from ..store.layout import Layout, new_key
from ..store.trash import Trash


class Layers:
    def __init__(self, layout: Layout, trash: Trash) -> None:
        self._layout = layout
        self._trash = trash
        self._users: collections.Counter[str] = collections.Counter()
        # Until recovery has counted the users, every layer may have some.
        self._holds = 1

    def exists(self, name: str) -> bool:
        return os.path.isdir(self._layout.path(layer_folder(name)))

    def hides_those_beneath(self, name: str) -> bool:
        return os.path.exists(self._layout.path(layer_folder(name), "opaque"))

    def continues_the_next(self, name: str) -> bool:
        return os.path.exists(self._layout.path(layer_folder(name), CONTINUES))

    def acquire(self, names: Iterable[str]) -> None:
        """Count one more user of each layer."""
        self._users.update(names)

    def release(self, names: Iterable[str]) -> None:
        """Count one user less of each layer, and delete those that have none left."""
        for name in names:
            self._users[name] -= 1
            if self._users[name] <= 0:
                del self._users[name]
                if not self._holds:
                    self._trash.discard(layer_folder(name))

    def keep(self, name: str, stack: contextlib.ExitStack) -> str:
        """Use a layer, which need not exist yet, until the stack closes."""
        self.acquire([name])
        stack.callback(self.release, [name])
        return name

    def scratch(self, stack: contextlib.ExitStack) -> str:
        """Make up a name for a layer in the making. Its folder is deleted when the stack closes."""
        return self.keep(f"new-{new_key()}", stack)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Delete no layer during the block, for work that learns only at its end which layer it uses."""
        self._holds += 1
        try:
            yield
        finally:
            self.sweep()

    def sweep(self) -> None:
        """End one `held` block, or the wait for recovery. After the last, delete the layers that nothing uses."""
        self._holds -= 1
        if not self._holds:
            for name in set(os.listdir(self._layout.path(LAYERS))) - self._users.keys():
                self._trash.discard(layer_folder(name))
