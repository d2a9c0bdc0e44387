"""One capsule's connections to the outside: its mode, its forwarded ports and the proxy of its package operations."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import trio

from capsule_client.wire.errors import Denied, InvalidParams, Unsupported
from capsule_client.wire.settings import Network, NetworkMode

from ..base.concurrency import Tasks
from ..sandbox.ids import Ids
from ..sandbox.launcher import Launcher
from ..sandbox.sandbox import Sandbox
from .allowlist import Allowlist
from .modes import MODES, Mode, Site, start_proxy
from .ports import Ports


class CapsuleNetwork:
    """The network of one sandbox."""

    def __init__(self, site: Site, in_use: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        """`in_use` keeps the capsule from counting as idle during a forwarded connection."""
        self._site = site
        self._mode = Mode(site)
        self._changing = trio.Lock()
        self.ports = Ports(site, in_use)

    async def apply(self, network: Network) -> None:
        """Connect the sandbox as these settings say."""
        async with self._changing:
            if type(self._mode) is not MODES[network.mode]:
                await self._mode.leave()
                self._mode = MODES[network.mode](self._site)
            await self._mode.apply(network)

    def recover(self, network: Network) -> None:
        """Go on serving what an earlier daemon had set up."""
        self.ports.recover()
        self._mode = MODES[network.mode](self._site)
        self._site.tasks.start(self._recover_mode, network)

    async def _recover_mode(self, network: Network) -> None:
        async with self._changing:
            await self._mode.recover(network)

    @contextlib.asynccontextmanager
    async def package_proxy(self, sources: list[str]) -> AsyncIterator[None]:
        """Let package operations, which have a network namespace of their own, reach these hosts during the block."""
        _, serving = await start_proxy(self._site, sources, for_packages=True)
        try:
            yield
        finally:
            serving.cancel()

    def close(self) -> None:
        self._mode.close()
        self.ports.close()


class Networks(NamedTuple):
    """Checks network settings, and gives each sandbox its network."""

    tasks: Tasks
    launcher: Launcher
    ids: Ids
    # Those that the config allows, beside `none`.
    modes: tuple[NetworkMode, ...]

    def check(self, network: Network) -> None:
        if network.mode not in ("none", *self.modes):
            raise Denied(f"this daemon's networkModes do not include {network.mode}", field="network.mode")
        if network.allow and network.mode != "allowlist":
            raise InvalidParams("`allow` needs the mode allowlist", field="network.allow")
        Allowlist(network.allow)
        MODES[network.mode].check()

    def check_change(self, old: Network, new: Network) -> None:
        if old.mode != new.mode and not (MODES[old.mode].can_change and MODES[new.mode].can_change):
            raise Unsupported("only a start can choose the mode full, or leave it; start or fork another capsule")
        self.check(new)

    def site(self, sandbox: Sandbox, capsule_id: str, owner: int, daemon_uid: int) -> Site:
        return Site(
            self.tasks, self.launcher, sandbox, capsule_id, self.ids.socket_owner(owner), self.ids.rows(daemon_uid)
        )
