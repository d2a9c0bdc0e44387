"""Private networks, on which one user's capsules reach each other.

Each is a bridge in a network namespace of its own, its *hub*. The members' inits keep the hub open, so it outlives a
daemon and goes with its last member.
"""

import ipaddress
import itertools
import os
import time
from collections.abc import Iterable

import msgspec
import trio

from capsule_client.wire.errors import Conflict, LimitExceeded
from capsule_client.wire.network import NetworkInfo, NetworkMember
from capsule_client.wire.settings import Membership
from capsule_client.wire.times import format_date

from ..base.caller import Caller
from ..link import network_messages as messages
from ..store.database import Database
from ..store.tables import NamedTable
from .resident import Resident
from .site import Site

ADDRESSES = ipaddress.IPv4Network("100.96.0.0/11")
# A bridge has at most 1,023 ports.
PREFIX_LENGTH = 22
MOST_KEPT = 1000
HELD = "member"


class KeptNetwork(msgspec.Struct):
    """What is stored of a network that was made by name."""

    name: str
    owner: int
    labels: dict[str, str]
    created: int


_decode = msgspec.json.Decoder(KeptNetwork).decode


class Neighbour(msgspec.Struct):
    """A capsule on a private network."""

    capsule_id: str
    names: list[str]


class Hub:
    """A private network that has members."""

    def __init__(self, owner: int, name: str, subnet: ipaddress.IPv4Network, fd: int) -> None:
        self.owner = owner
        self.name = name
        self.subnet = subnet
        self.fd = fd
        self.created = time.time_ns()
        self.members: dict[str, Neighbour] = {}
        # An address is used again as late as can be, since programs remember them.
        self._turn = itertools.cycle(range(1, subnet.num_addresses - 1))

    @property
    def interface(self) -> str:
        """What its members call their interface on it."""
        return f"net{(int(self.subnet[0]) - int(ADDRESSES[0])) // self.subnet.num_addresses}"

    def free_address(self) -> str:
        for index in itertools.islice(self._turn, self.subnet.num_addresses):
            if str(self.subnet[index]) not in self.members:
                return str(self.subnet[index])
        raise LimitExceeded(f"the network {self.name!r} has as many members as it can: {len(self.members):,}")


class PrivateNetworks:
    """All users' private networks."""

    def __init__(self, database: Database, wirer: Resident) -> None:
        self.wirer = wirer
        self._table = NamedTable(database, "network")
        self._hubs: dict[tuple[int, str], Hub] = {}
        self._making = trio.Lock()

    async def enter(self, owner: int, name: str, member: Neighbour) -> tuple[Hub, str]:
        """Give a member an address on a network, which is made if it has no other."""
        async with self._making:
            if (owner, name) not in self._hubs:
                subnet = self._free_subnet(owner)
                (fd,) = (await self.wirer.call(messages.MAKE_HUB, {})).fds
                self._hubs[owner, name] = Hub(owner, name, subnet, fd)
            hub = self._hubs[owner, name]
            hub.members[address := hub.free_address()] = member
            return hub, address

    def _free_subnet(self, owner: int) -> ipaddress.IPv4Network:
        taken = {hub.subnet for hub in self._hubs.values() if hub.owner == owner}
        for subnet in ADDRESSES.subnets(new_prefix=PREFIX_LENGTH):
            if subnet not in taken:
                return subnet
        raise LimitExceeded(f"a user has at most {len(taken):,} networks with members")

    def recover(self, owner: int, name: str, address: str, member: Neighbour, fd: int) -> Hub:
        """Enter a member that an earlier daemon had connected, and take its descriptor of the hub."""
        if (owner, name) in self._hubs:
            os.close(fd)
        else:
            self._hubs[owner, name] = Hub(owner, name, ipaddress.IPv4Network((address, PREFIX_LENGTH), False), fd)
        self._hubs[owner, name].members[address] = member
        return self._hubs[owner, name]

    def leave(self, hub: Hub, address: str) -> None:
        del hub.members[address]
        if not hub.members:
            os.close(self._hubs.pop((hub.owner, hub.name)).fd)

    def keep(self, owner: int, name: str, labels: dict[str, str]) -> NetworkInfo:
        """Store a network by name, so that it stays with no members. A repeat changes nothing."""
        kept = [_decode(record) for record in self._table.find(owner, name)]
        if kept and kept[0].labels != labels:
            raise Conflict(f"the network {name!r} exists, with other labels", field="name")
        if not kept:
            if len(self._table.all(owner)) >= MOST_KEPT:
                raise LimitExceeded(f"a user keeps at most {MOST_KEPT:,} networks; delete some")
            self._table.put(owner, name, msgspec.json.encode(KeptNetwork(name, owner, labels, time.time_ns())))
        return next(each for each in self.all(owner) if each.name == name)

    def all(self, owner: int | None) -> list[NetworkInfo]:
        """List the networks of one user or of all, those that are kept and those that only have members."""
        kept = {(each.owner, each.name): each for each in map(_decode, self._table.all(owner))}
        hubs = {key: hub for key, hub in self._hubs.items() if owner in (None, hub.owner)}
        found = []
        for key, each in (hubs | kept).items():
            members = hubs[key].members.items() if key in hubs else ()
            shown = [NetworkMember(member.capsule_id, address, member.names) for address, member in members]
            labels = kept[key].labels if key in kept else {}
            found.append(NetworkInfo(each.name, labels, key in kept, shown, format_date(each.created), each.owner))
        return found

    def delete(self, caller: Caller, name: str, owner: int | None) -> None:
        visible = {each.owner: each for each in self.all(caller.scope) if each.name == name}
        found = caller.choose(visible, owner, f"network {name!r}", "`capsule net ls` lists yours")
        if found.members:
            raise Conflict(f"capsule {found.members[0].capsule_id} is on the network {name!r}; end it first")
        self._table.remove(found.owner, name)


class Memberships:
    """One capsule's places on private networks."""

    def __init__(self, site: Site, networks: PrivateNetworks) -> None:
        """Take up those that an earlier daemon has left with the init."""
        self._site = site
        self._networks = networks
        self._places: dict[str, tuple[Hub, str]] = {}
        for key in [key for key in site.sandbox.held if key.startswith(f"{HELD} ")]:
            _, name, address = key.split()
            member = Neighbour(site.capsule_id, [])
            hub = networks.recover(site.owner, name, address, member, site.sandbox.held.pop(key)[0])
            self._places[name] = hub, address

    def name(self, wanted: Iterable[Membership]) -> None:
        """Set what the capsule is called on the networks that it is on."""
        for membership in wanted:
            if place := self._places.get(membership.name):
                hub, address = place
                names = (name.lower() for name in (*self._site.names, *membership.aliases))
                hub.members[address].names = list(dict.fromkeys(names))

    async def set(self, wanted: list[Membership], inside: int) -> None:
        """Be on exactly these networks. `inside` is a socket of the capsule's namespace."""
        sandbox, wirer = self._site.sandbox, self._networks.wirer
        for name in self._places.keys() - {membership.name for membership in wanted}:
            hub, address = self._places[name]
            await wirer.call(messages.UNPLUG, {"interface": hub.interface}, fds=[inside])
            sandbox.drop(f"{HELD} {name} {address}")
            self._networks.leave(*self._places.pop(name))
        for name in [membership.name for membership in wanted if membership.name not in self._places]:
            member = Neighbour(self._site.capsule_id, [])
            hub, address = self._places[name] = await self._networks.enter(self._site.owner, name, member)
            # This comes first, so that a later daemon knows of every interface that there may be.
            sandbox.hold(f"{HELD} {name} {address}", hub.fd)
            fields: messages.Plug = {"interface": hub.interface, "address": address, "prefix_length": PREFIX_LENGTH}
            await wirer.call(messages.PLUG, fields, fds=[inside, hub.fd])
        self.name(wanted)

    def addresses_of(self, name: str) -> list[str]:
        """List the addresses of the members that have this name, on the first network that has any."""
        for hub, _ in self._places.values():
            if found := [address for address, member in hub.members.items() if name in member.names]:
                return found
        return []

    def close(self) -> None:
        while self._places:
            self._networks.leave(*self._places.popitem()[1])
