"""Secrets. Each value lies in one file, which only the daemon can read."""

import os
from pathlib import Path

from capsule_client.wire.errors import LimitExceeded

from ..base.caller import Caller
from .layout import Layout

MOST_SECRETS = 1000


class Secrets:
    def __init__(self, layout: Layout) -> None:
        self._folder = Path(layout.path("secrets"))
        for unfinished in self._folder.glob(".*"):
            unfinished.unlink()

    def _visible(self, caller: Caller) -> list[tuple[str, int]]:
        pairs = (file.partition("-") for file in os.listdir(self._folder))
        return sorted((name, int(owner)) for owner, _, name in pairs if caller.scope in (None, int(owner)))

    def names(self, caller: Caller) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._visible(caller)))

    def path(self, caller: Caller, name: str, owner: int | None = None) -> Path:
        visible = {uid: self._folder / f"{uid}-{name}" for found, uid in self._visible(caller) if found == name}
        return caller.choose(visible, owner, f"secret {name!r}", f"store it with `capsule secret set {name}`")

    def own_value(self, owner: int, name: str) -> bytes | None:
        """Return the value of one user's secret, or None if there is none."""
        try:
            return (self._folder / f"{owner}-{name}").read_bytes()
        except FileNotFoundError:
            return None

    def delete(self, caller: Caller, name: str, owner: int | None) -> int:
        """Delete a secret, and return the uid of the user whose it was."""
        path = self.path(caller, name, owner)
        path.unlink()
        return int(path.name.partition("-")[0])

    def set(self, caller: Caller, name: str, value: bytes) -> None:
        path = self._folder / f"{caller.uid}-{name}"
        beside = self._folder / ".new"
        if not path.exists() and len(list(self._folder.glob(f"{caller.uid}-*"))) >= MOST_SECRETS:
            raise LimitExceeded(f"a user has at most {MOST_SECRETS} secrets; delete some")
        try:
            beside.touch(0o600)
            beside.write_bytes(value)
            beside.rename(path)
        finally:
            beside.unlink(missing_ok=True)
