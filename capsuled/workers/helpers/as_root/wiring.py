"""Setting up routes, packet rules and interfaces in capsules' network namespaces.

Runs in the wirer, a helper that stays, with the launcher's privileges. It reads nothing that a capsule has sent.
"""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.nftables.expressions import genex, verdict
from pyroute2.nftables.main import NFTables

from ....link import network_messages as ops
from ....link.conventions import NAMED_ADDRESSES, RESOLVER
from ....link.failures import Failure
from ....link.ops import NoFields
from ....linux.descriptors import close_all, closing
from ....linux.paths import write_setting
from ....linux.process import CLONE_NEWNET, setns, unshare
from ...serving import Handlers, Request

SIOCGSKNS = 0x894C
LOOPBACK = "127.0.0.1"
LOOPBACK_INDEX = 1
EVERYWHERE = "0.0.0.0/0"
TABLE = "outlet"
BRIDGE = "hub"
# As large as a bridge allows, which brings it close to the loopback's speed.
MTU = 65535
# These are from linux/netfilter/nf_tables.h.
REGISTER = 1
EQUAL, UNEQUAL = 0, 1
META_L4PROTO = 16
NETWORK_HEADER, TRANSPORT_HEADER = 1, 2
DROP = 0

type Expressions = list[dict[str, Any]]


def _data(value: bytes) -> dict[str, Any]:
    return {"attrs": [("NFTA_DATA_VALUE", value)]}


def _test(kind: str, comparison: int, value: bytes, **fields: object) -> Expressions:
    """Load something about a packet, and go on with the rule only if it compares so."""
    load = genex(kind, {"dreg": REGISTER, **fields})
    return [load, genex("cmp", {"sreg": REGISTER, "op": comparison, "data": _data(value)})]


def _redirect(target: socket.socket) -> Expressions:
    port = genex("immediate", {"dreg": REGISTER, "data": _data(struct.pack(">H", target.getsockname()[1]))})
    return [port, genex("redir", {"reg_proto_min": REGISTER})]


def _rules(listener: socket.socket, resolver: socket.socket) -> list[list[Expressions]]:
    """List the rules for packets that have taken our routes: those from the loopback's address to any other."""
    outbound = [
        _test("payload", EQUAL, bytes([127]), base=NETWORK_HEADER, offset=12, len=1),
        _test("payload", UNEQUAL, bytes([127]), base=NETWORK_HEADER, offset=16, len=1),
    ]
    tcp = _test("meta", EQUAL, bytes([socket.IPPROTO_TCP]), key=META_L4PROTO)
    udp = _test("meta", EQUAL, bytes([socket.IPPROTO_UDP]), key=META_L4PROTO)
    to_port_53 = _test("payload", EQUAL, struct.pack(">H", 53), base=TRANSPORT_HEADER, offset=2, len=2)
    return [
        [*outbound, tcp, _redirect(listener)],
        [*outbound, udp, to_port_53, _redirect(resolver)],
        # Or the capsule would answer its own ping to any address.
        [*outbound, verdict(DROP)],
    ]


def _own_namespace() -> int:
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def _remove_rules(tables: NFTables) -> None:
    if any(table.get_attr("NFTA_TABLE_NAME") == TABLE for table in tables.get_tables()):
        tables.table("del", name=TABLE)


def _remove_interface(routes: IPRoute, name: str) -> None:
    for index in routes.link_lookup(ifname=name):
        routes.link("del", index=index)


class Wirer:
    """Serves each request inside the namespace that it is about."""

    def __init__(self, handlers: Handlers) -> None:
        # Without root there is no way back to the host's namespace, so it waits in one of its own.
        unshare(CLONE_NEWNET)
        self._home = _own_namespace()
        handlers.add(ops.WIRE, self._wire)
        handlers.add(ops.UNWIRE, self._unwire)
        handlers.add(ops.LISTEN_INSIDE, self._listen)
        handlers.add(ops.MAKE_HUB, self._make_hub)
        handlers.add(ops.PLUG, self._plug)
        handlers.add(ops.UNPLUG, self._unplug)

    @contextlib.contextmanager
    def _visiting(self, fds: list[int]) -> Iterator[None]:
        """Be in the namespace of the first socket during the block, or in a new one. Closes the descriptors."""
        try:
            if fds:
                with closing(fcntl.ioctl(fds[0], SIOCGSKNS)) as namespace:
                    setns(namespace, CLONE_NEWNET)
            else:
                unshare(CLONE_NEWNET)
            yield
        except NetlinkError as error:
            needs = "the kernel's modules nft_redir, nft_chain_nat, veth and bridge"
            raise Failure(
                f"cannot set up the network: {os.strerror(error.code)}; it needs {needs}", "unsupported"
            ) from None
        finally:
            close_all(fds)
            setns(self._home, CLONE_NEWNET)

    def _wire(self, request: Request[ops.Wire, None]) -> None:
        """Lead what would leave the namespace to two new sockets, on ports that the kernel picks."""
        with (
            self._visiting(request.fds),
            socket.create_server((LOOPBACK, 0), backlog=4096) as listener,
            socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as resolver,
            NFTables(nfgen_family=socket.AF_INET) as tables,
            IPRoute(groups=0) as routes,
        ):
            resolver.bind((LOOPBACK, 0))
            _remove_rules(tables)
            tables.table("add", name=TABLE)
            tables.chain("add", table=TABLE, name="output", type="nat", hook="output", priority=-100, policy=1)
            for rule in _rules(listener, resolver):
                tables.rule("add", table=TABLE, chain="output", expressions=rule)
            for range in [EVERYWHERE] if request.fields["everything"] else [f"{RESOLVER}/32", NAMED_ADDRESSES]:
                routes.route("replace", dst=range, oif=LOOPBACK_INDEX, prefsrc=LOOPBACK, scope="link")
            request.reply(fds=[listener.fileno(), resolver.fileno()])

    def _unwire(self, request: Request[NoFields, None]) -> None:
        with self._visiting(request.fds), NFTables(nfgen_family=socket.AF_INET) as tables, IPRoute(groups=0) as routes:
            routes.route("del", dst=EVERYWHERE, oif=LOOPBACK_INDEX, scope="link")
            _remove_rules(tables)
            request.reply()

    def _listen(self, request: Request[ops.ListenInside, None]) -> None:
        address = request.fields["address"]
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with (
            self._visiting(request.fds),
            socket.create_server((address, request.fields["port"]), family=family, backlog=4096) as listener,
        ):
            request.reply(fds=[listener.fileno()])

    def _make_hub(self, request: Request[NoFields, None]) -> None:
        with self._visiting([]), IPRoute(groups=0) as routes, closing(_own_namespace()) as hub:
            _go_without_ipv6()
            routes.link("add", ifname=BRIDGE, kind="bridge", state="up")
            request.reply(fds=[hub])

    def _plug(self, request: Request[ops.Plug, None]) -> None:
        """Connect a capsule to a hub's bridge by a pair of interfaces."""
        name, address = request.fields["interface"], request.fields["address"]
        # It follows from the address, so that no neighbour remembers a wrong one.
        hardware = (b"\2\0" + socket.inet_aton(address)).hex(":")
        with self._visiting(request.fds), IPRoute(groups=0) as inside:
            # A new namespace takes this from the host. A member must not pass its neighbours' packets on.
            write_setting("/proc/sys/net/ipv4/ip_forward", "0")
            _go_without_ipv6()
            _remove_interface(inside, name)
            peer = {"ifname": f"to-{os.urandom(6).hex()}", "net_ns_fd": request.fds[1], "mtu": MTU}
            inside.link("add", ifname=name, kind="veth", peer=peer, address=hardware, mtu=MTU)
            (index,) = inside.link_lookup(ifname=name)
            inside.addr("add", index=index, address=address, prefixlen=request.fields["prefix_length"])
            inside.link("set", index=index, state="up")
            setns(request.fds[1], CLONE_NEWNET)
            with IPRoute(groups=0) as hub:
                hub.link("set", ifname=peer["ifname"], master=hub.link_lookup(ifname=BRIDGE)[0], state="up")
            request.reply()

    def _unplug(self, request: Request[ops.Unplug, None]) -> None:
        with self._visiting(request.fds), IPRoute(groups=0) as routes:
            _remove_interface(routes, request.fields["interface"])
            request.reply()


def _go_without_ipv6() -> None:
    """Keep IPv6 off the interfaces that are made from now on in this namespace."""
    with contextlib.suppress(FileNotFoundError):
        write_setting("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")
