"""Checking what is asked of a network, and giving each sandbox its own."""

from collections.abc import Sequence
from typing import NamedTuple

from capsule_client.wire.errors import Denied, InvalidParams, Unsupported
from capsule_client.wire.settings import Network, NetworkMode, SecretMount

from ..base.concurrency import Tasks
from ..base.config import Config
from ..sandbox.ids import Ids
from ..sandbox.launcher import Launcher
from ..sandbox.sandbox import Sandbox
from ..store.database import Database
from ..store.layout import Layout
from ..store.secrets import Secrets
from ..store.tables import EntryTable
from .allowlist import check_entries, parse_secret_host
from .full import FULL_REMEDY, find_full_programs
from .gateways import Gateways
from .private import PrivateNetworks
from .resident import Resident
from .services import Services
from .trust import Trust
from .upstream import Upstream, export_proxy_settings
from .wiring import wire


class Networks(NamedTuple):
    """The daemon's networking as a whole."""

    tasks: Tasks
    ids: Ids
    services: Services
    # Those that the config allows, beside `none`.
    modes: tuple[NetworkMode, ...]

    def check(self, network: Network) -> None:
        if network.mode not in ("none", *self.modes):
            raise Denied(f"this daemon's networkModes do not include {network.mode}", field="network.mode")
        if network.allow and network.mode != "allowlist":
            raise InvalidParams("`allow` needs the mode allowlist", field="network.allow")
        check_entries(network.allow)
        if len({membership.name for membership in network.join}) < len(network.join):
            raise InvalidParams("`join` names a network twice; give all of its aliases at once", field="network.join")
        if network.mode == "full" and find_full_programs() is None:
            raise Unsupported(f"the network mode full is not available; {FULL_REMEDY}", field="network.mode")

    def check_change(self, old: Network, new: Network) -> None:
        if (old.mode == "full") != (new.mode == "full"):
            raise Unsupported("only a start can choose the mode full, or leave it; start or fork another capsule")
        self.check(new)

    def check_secrets(self, secrets: Sequence[SecretMount]) -> None:
        for host in (host for mount in secrets for host in mount.hosts):
            if "allowlist" not in self.modes:
                raise Denied("a secret's `hosts` need the mode allowlist among this daemon's networkModes")
            check_entries([str(parse_secret_host(host))])

    async def wire_spare(self, sandbox: Sandbox) -> None:
        """Do the slow part of connecting a sandbox before it is asked for."""
        await wire(self.services.wirer, sandbox)


def open_networks(
    config: Config, layout: Layout, tasks: Tasks, launcher: Launcher, ids: Ids, database: Database, secrets: Secrets
) -> Networks:
    """Build the parts that capsules' networks share. No process is started until one is needed."""
    export_proxy_settings(config.proxy)
    wirer = Resident(tasks, launcher)
    trust = Trust(layout.path("authorities"), config.proxy.ca_file)
    if trust.has_company:
        trust.export(layout.path("trusted.pem"))
    gateways = Gateways(tasks, launcher, ids, secrets, trust)
    private = PrivateNetworks(database, wirer)
    services = Services(launcher, wirer, gateways, trust, Upstream(), private, EntryTable(database))
    return Networks(tasks, ids, services, config.network_modes)
