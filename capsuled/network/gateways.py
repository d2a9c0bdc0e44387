"""The daemon's side of the gateways: starting one for each user, and giving it connections and secrets."""

import contextlib
import hashlib

import trio

from ..base.concurrency import Tasks
from ..link import network_messages as messages
from ..linux.idmap import NOBODY, IdMap
from ..sandbox.channel import LinkClosed
from ..sandbox.ids import Ids
from ..sandbox.launcher import Helper, Launcher, python_argv
from ..store.secrets import Secrets
from .allowlist import Destination
from .resident import Resident
from .trust import Trust


def placeholder_of(secret_name: str) -> str:
    """Return what a capsule gets in place of a secret. It tells nothing of the value, and is the same in a fork."""
    return f"capsule-placeholder-{hashlib.sha256(secret_name.encode()).hexdigest()[:24]}"


class Gateways:
    """Keeps each user's gateway. No user's secrets pass through another's."""

    def __init__(self, tasks: Tasks, launcher: Launcher, ids: Ids, secrets: Secrets, trust: Trust) -> None:
        self._tasks = tasks
        self._launcher = launcher
        self._uid = None if ids.mode == "single" else IdMap(ids.rows(0)).outside(NOBODY)
        self._secrets = secrets
        self._trust = trust
        self._by_owner: dict[int, Resident] = {}

    def of(self, owner: int) -> Resident:
        if owner not in self._by_owner:
            self._by_owner[owner] = Resident(self._tasks, self._launcher, self._prepare)
        return self._by_owner[owner]

    async def _prepare(self, helper: Helper) -> None:
        await helper.call(messages.BECOME_GATEWAY, {"argv": python_argv("capsuled.gateway.server")})
        await helper.call(messages.CONFINE, {"uid": self._uid, "trusted": self._trust.trusted})

    def _value(self, owner: int, name: str) -> str | None:
        value = self._secrets.own_value(owner, name)
        return None if value is None else value.hex()

    async def carry(
        self,
        owner: int,
        streams: tuple[trio.SocketStream, trio.SocketStream],
        destination: Destination,
        secret_names: frozenset[str],
        proxy_headers: dict[str, str] | None,
    ) -> str | None:
        """Have the gateway carry a connection between a capsule and a server, and return what went wrong."""
        gateway = self.of(owner)
        # The values are read after this wait, so that no change of one can come between reading and sending.
        await gateway.start()
        fields: messages.Carry = {
            "host": destination.host,
            "port": destination.port or 0,
            "identity": self._trust.identity(owner, destination.host) if secret_names else None,
            "secrets": {placeholder_of(name): self._value(owner, name) for name in secret_names},
            "proxy_headers": proxy_headers,
        }
        return (await gateway.call(messages.CARRY, fields, fds=[each.socket.fileno() for each in streams])).value

    async def refresh(self, owner: int, name: str) -> None:
        """Make a secret's new value, or its deletion, count on the connections that are open."""
        if (gateway := self._by_owner.get(owner)) and gateway.is_running:
            fields: messages.ReplaceSecret = {"placeholder": placeholder_of(name), "value": self._value(owner, name)}
            with contextlib.suppress(LinkClosed):
                await gateway.call(messages.REPLACE_SECRET, fields)
