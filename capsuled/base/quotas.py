"""What each caller is using, against the caps of a shared host. Root has no caps."""

import collections
from typing import Literal

from capsule_client.wire.errors import LimitExceeded

from .config import Config

Resource = Literal["capsules", "queued_commands", "queued_bytes", "connections", "requests_in_flight"]
REMEDIES: dict[Resource, str] = {
    "capsules": "live capsules (perUser.capsules); end some",
    "queued_commands": "unfinished commands (perUser.queuedCommands); wait for some",
    "queued_bytes": "bytes of unfinished commands and their input (perUser.queuedBytes); wait for some",
    "connections": "connections (perUser.connections); close some",
    "requests_in_flight": "requests in flight (perUser.requestsInFlight); wait for some answers",
}


class Quotas:
    def __init__(self, config: Config) -> None:
        self._caps = config.per_user
        self._used: collections.Counter[tuple[int, Resource]] = collections.Counter()

    def check(self, uid: int, resource: Resource, more: int = 1) -> None:
        """Refuse a caller who would pass a cap by taking this much more."""
        cap = getattr(self._caps, resource)
        if uid and self._used[uid, resource] + more > cap:
            raise LimitExceeded(f"a user may have {cap} {REMEDIES[resource]}")

    def add(self, uid: int, resource: Resource, amount: int = 1) -> None:
        self._used[uid, resource] += amount

    def total(self, resource: Resource) -> int:
        return sum(amount for (_, which), amount in self._used.items() if which == resource)
