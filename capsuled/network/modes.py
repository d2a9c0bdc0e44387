"""The network modes. Each is a class that connects one sandbox to the outside."""

import os
import shutil
from typing import ClassVar, NamedTuple

import trio

from capsule_client.wire.errors import Unsupported
from capsule_client.wire.settings import Network, NetworkMode

from ..base.concurrency import Tasks
from ..link import helper_messages, init_messages
from ..link.conventions import HOSTNAME, PROXY
from ..link.ops import IdRows
from ..sandbox.launcher import Launcher
from ..sandbox.sandbox import Sandbox
from .allowlist import Allowlist
from .proxy import Proxy

PROXY_URL = f"http://{PROXY[0]}:{PROXY[1]}"
OWN_HOSTS = f"localhost,127.0.0.1,::1,{HOSTNAME}"
FULL_REMEDY = "install the system packages passt and nftables, and let the daemon's user open /dev/net/tun"


class Site(NamedTuple):
    """What a network mode needs to connect one sandbox: the sandbox, its ids, and the daemon's tasks and launcher."""

    tasks: Tasks
    launcher: Launcher
    sandbox: Sandbox
    capsule_id: str
    # To whom its connections are given, if not the daemon's user.
    owner: int | None
    ids: IdRows


def proxy_variables(direct: str = OWN_HOSTS) -> dict[str, str]:
    """Return the variables that send programs to the proxy, for all hosts but those in `direct`."""
    lower = {"http_proxy": PROXY_URL, "https_proxy": PROXY_URL, "no_proxy": direct}
    return lower | {name.upper(): value for name, value in lower.items()}


async def start_proxy(site: Site, allow: list[str], *, for_packages: bool) -> tuple[Proxy, trio.CancelScope]:
    """Serve a proxy inside the sandbox until the scope is cancelled. Package operations have one of their own."""
    (fd,) = (await site.sandbox.channel.call(init_messages.LISTEN, {"apart": for_packages})).fds
    proxy = Proxy(site.capsule_id, site.owner, Allowlist(allow))
    return proxy, site.tasks.start_cancellable(proxy.serve, trio.socket.socket(fileno=fd))


def find_full_programs() -> dict[str, str] | None:
    """Find the programs that the mode `full` needs, if this host can provide that mode."""
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    found = {name: program for name in ("pasta", "nft") if (program := shutil.which(name, path=path))}
    return found if len(found) == 2 and os.access("/dev/net/tun", os.R_OK | os.W_OK) else None


class Mode:
    """What every mode can do. By itself it is the mode `none`, which leaves a sandbox with only its loopback."""

    # Whether a live capsule can enter and leave it.
    can_change: ClassVar[bool] = True

    def __init__(self, site: Site) -> None:
        self._site = site

    @classmethod
    def check(cls) -> None:
        """Refuse the mode if this host cannot provide it."""

    async def apply(self, network: Network) -> None:
        """Connect the sandbox, or change its settings within this mode."""

    async def recover(self, network: Network) -> None:
        """Go on serving a sandbox that an earlier daemon connected."""
        await self.apply(network)

    async def leave(self) -> None:
        """Disconnect a sandbox that lives on."""

    def close(self) -> None:
        """Stop what the daemon does for a sandbox that has ended."""


class AllowlistMode(Mode):
    """An HTTP proxy in the daemon, which passes on what the list allows."""

    _proxy: Proxy | None = None

    async def apply(self, network: Network) -> None:
        if self._proxy:
            self._proxy.allow(Allowlist(network.allow))
            return
        self._proxy, self._serving = await start_proxy(self._site, network.allow, for_packages=False)
        await self._site.sandbox.channel.call(init_messages.SET_PROXY, {"variables": proxy_variables()})

    async def leave(self) -> None:
        self.close()
        self._site.sandbox.channel.send(init_messages.UNLISTEN, {"apart": False})
        await self._site.sandbox.channel.call(init_messages.SET_PROXY, {"variables": {}})

    def close(self) -> None:
        if self._proxy:
            self._serving.cancel()


class FullMode(Mode):
    """pasta behind a packet filter. It lives as long as the sandbox, and needs nothing more of the daemon."""

    can_change = False
    _is_started = False

    @classmethod
    def check(cls) -> None:
        if find_full_programs() is None:
            raise Unsupported(f"the network mode full is not available; {FULL_REMEDY}", field="network.mode")

    async def apply(self, network: Network) -> None:
        if self._is_started:
            return
        self._is_started = True
        sandbox = self._site.sandbox
        async with self._site.launcher.helper() as helper:
            fields: helper_messages.StartPasta = {
                "pid": sandbox.pid,
                "ids": self._site.ids,
                "cgroups": sandbox.cgroup.joining_files(to_outlive_us=True),
                "programs": find_full_programs() or {},
            }
            await helper.call(helper_messages.START_PASTA, fields, fds=[sandbox.live_pidfd()])

    async def recover(self, network: Network) -> None:
        self._is_started = True


MODES: dict[NetworkMode, type[Mode]] = {"none": Mode, "allowlist": AllowlistMode, "full": FullMode}
