"""The layer store. A layer is a folder that never changes, and it is removed once nothing uses it."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator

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
        return os.path.isdir(self._layout.path("layers", name))

    def acquire(self, names: Iterable[str]) -> None:
        self._users.update(names)

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._users[name] -= 1
            if self._users[name] <= 0:
                del self._users[name]
                if not self._holds:
                    self._trash.discard(self._layout.path("layers", name))

    def keep(self, name: str, stack: contextlib.ExitStack) -> str:
        """Use a layer, which need not exist yet, until the stack closes."""
        self.acquire([name])
        stack.callback(self.release, [name])
        return name

    def scratch(self, stack: contextlib.ExitStack) -> str:
        return self.keep(f"new-{new_key()}", stack)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Remove nothing meanwhile, for work that learns only at its end which layer it uses."""
        self._holds += 1
        try:
            yield
        finally:
            self.sweep()

    def sweep(self) -> None:
        """Let go of one hold."""
        self._holds -= 1
        if not self._holds:
            for name in set(os.listdir(self._layout.path("layers"))) - self._users.keys():
                self._trash.discard(self._layout.path("layers", name))
