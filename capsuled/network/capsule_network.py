"""One capsule's network: what it may reach, the private networks that it is on, and its forwarded ports."""

import collections
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence

import structlog
import trio

from capsule_client.wire.errors import InvalidParams, RpcError
from capsule_client.wire.settings import Network, SecretMount

from ..link import init_messages
from . import retired_proxy
from .allowlist import Allowlist, Destination, is_address, is_loopback, parse_secret_host
from .connection_log import ConnectionLog
from .full import start_pasta
from .outlet import Outlet, Rules
from .ports import Ports
from .private import Memberships
from .services import Services
from .site import Site
from .wiring import OWN, PACKAGES

log = structlog.get_logger()
NO_NETWORK = Network("none")


def needs_outlet(network: Network, secrets: Sequence[SecretMount]) -> bool:
    return network.mode != "none" or bool(network.join) or any(mount.hosts for mount in secrets)


class CapsuleNetwork:
    """The network of one sandbox. Its parts are made on first use, so a capsule with no network pays nothing."""

    def __init__(self, site: Site, services: Services) -> None:
        self._site = site
        self._services = services
        self._network = NO_NETWORK
        self._secrets: Sequence[SecretMount] = ()
        self._changing = trio.Lock()
        self._outlets: dict[str, Outlet] = {}
        self._memberships: Memberships | None = None
        self._notice = trio.CancelScope()
        self._has_trust = False
        self._is_closed = False
        self.ports = Ports(site)

    @functools.cached_property
    def log(self) -> ConnectionLog:
        return ConnectionLog(self._site, self._services.entry_table)

    def _outlet(self, key: str) -> Outlet:
        if key not in self._outlets:
            self._outlets[key] = Outlet(self._site, self._services, self.log, key)
        return self._outlets[key]

    def _members(self) -> Memberships:
        self._memberships = self._memberships or Memberships(self._site, self._services.private)
        return self._memberships

    @contextlib.asynccontextmanager
    async def _change(self) -> AsyncIterator[None]:
        """Make one change at a time. If the capsule ends meanwhile, close what the change has opened."""
        async with self._changing:
            try:
                yield
            finally:
                if self._is_closed:
                    self._close_parts()

    async def apply(self, network: Network | None = None, secrets: Sequence[SecretMount] | None = None) -> None:
        """Connect the sandbox by new settings, new secrets or both. If that fails, the old ones hold."""
        async with self._change():
            network = network or self._network
            secrets = self._secrets if secrets is None else list(secrets)
            if network.mode == "full" and self._network.mode != "full":
                await start_pasta(self._services.launcher, self._site)
            try:
                await self._connect(network, secrets)
            except RpcError:
                with contextlib.suppress(RpcError):
                    await self._connect(self._network, self._secrets)
                raise
            self._network, self._secrets = network, secrets

    async def _connect(self, network: Network, secrets: Sequence[SecretMount]) -> None:
        if needs_outlet(network, secrets):
            outlet = self._outlet(OWN)
            await outlet.set(self._rules(network, secrets))
            await self._members().set(network.join, outlet.inside)
            if any(mount.hosts for mount in secrets) or self._trusts_company():
                await self._provide_trust()
            # The first name query would otherwise wait for it.
            if not (gateway := self._services.gateways.of(self._site.owner)).is_running:
                self._site.tasks.start(gateway.start)
        elif (unused := self._outlets.get(OWN)) and unused.is_wired:
            await self._members().set([], unused.inside)
            await unused.remove()

    def _rules(self, network: Network, secrets: Sequence[SecretMount]) -> Rules:
        filled: dict[Destination, frozenset[str]] = collections.defaultdict(frozenset)
        for mount in secrets:
            for host in mount.hosts:
                filled[parse_secret_host(host)] |= {mount.secret_name}
        hosts = [host for mount in secrets for host in mount.hosts]
        is_full = network.mode == "full"
        if is_full and (unled := [each for each in filled if is_address(each.host) and not is_loopback(each.host)]):
            raise InvalidParams(
                f"in the mode full a secret's host must be a name, and {unled[0].host} is not", field="hosts"
            )
        neighbours = self._members().addresses_of if network.join else None
        return Rules(Allowlist([*network.allow, *hosts]), dict(filled), neighbours, is_full)

    def _trusts_company(self) -> bool:
        known = self._site.sandbox.channel.known_ops or ()
        return self._services.trust.has_company and init_messages.PROVIDE_FILE.name in known

    async def _provide_trust(self) -> None:
        if not self._has_trust:
            await self._services.trust.provide(self._site.sandbox, self._site.owner)
            self._has_trust = True

    def recover(self, network: Network, secrets: Sequence[SecretMount]) -> None:
        """Go on serving what an earlier daemon had set up."""
        self.ports.recover()
        held = self._site.sandbox.held
        has_proxy = network.mode == "allowlist" and held.keys().isdisjoint([OWN, retired_proxy.HELD])
        if has_proxy:
            retired_proxy.unset_variables(self._site)
        for key in held.keys() & {OWN, PACKAGES}:
            self._outlet(key)
        if OWN in self._outlets:
            self._members().name(network.join)
        if fds := held.pop(retired_proxy.HELD, None):
            self._notice = retired_proxy.serve_notice(self._site, fds[0])
        self._network, self._secrets = network, list(secrets)
        if self._outlets or needs_outlet(network, secrets):
            self._site.tasks.start(self._reconnect, has_proxy)

    async def _reconnect(self, has_proxy: bool) -> None:
        try:
            async with self._change():
                if has_proxy:
                    self._notice = retired_proxy.serve_notice(self._site, await retired_proxy.take_socket(self._site))
                await self._connect(self._network, self._secrets)
        except RpcError as error:
            log.warning("cannot restore all of a network", capsule=self._site.capsule_id, error=str(error))

    @contextlib.asynccontextmanager
    async def package_network(self, sources: list[str]) -> AsyncIterator[None]:
        """Let package operations, which have a network namespace of their own, reach these hosts during the block."""
        async with self._change():
            await self._outlet(PACKAGES).set(Rules(Allowlist(sources)))
            if self._trusts_company():
                await self._provide_trust()
        try:
            yield
        finally:
            with contextlib.suppress(RpcError):
                async with self._change():
                    await self._outlet(PACKAGES).remove()

    def close(self) -> None:
        """Stop what the daemon does for a sandbox that has ended."""
        self._is_closed = True
        self.ports.close()
        if not self._changing.locked():
            self._close_parts()

    def _close_parts(self) -> None:
        self._notice.cancel()
        for outlet in self._outlets.values():
            outlet.close()
        if self._memberships:
            self._memberships.close()
