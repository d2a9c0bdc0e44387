"""What the daemon asks of the two processes behind capsules' networks: the wirer and the gateway."""

from typing import TypedDict

from .ops import NoFields, Op

# The wirer. The first descriptor of each request but `MAKE_HUB` is any socket of the network namespace that is meant.


class Wire(TypedDict):
    """Says which traffic is led to the daemon."""

    # Otherwise only that for the resolver and for the addresses which stand for names.
    everything: bool


class ListenInside(TypedDict):
    """An address of a capsule's loopback."""

    address: str
    port: int


class Unplug(TypedDict):
    """Names a capsule's interface on a private network."""

    interface: str


class Plug(Unplug):
    """A capsule's new interface on a private network."""

    address: str
    prefix_length: int


# Replies with the listener to which connections are led, and the socket to which name queries are.
WIRE = Op[Wire, None]("wiring.wire")
UNWIRE = Op[NoFields, None]("wiring.unwire")
LISTEN_INSIDE = Op[ListenInside, None]("wiring.listen")
# Replies with a new network namespace that has only a bridge.
MAKE_HUB = Op[NoFields, None]("wiring.make_hub")
# Takes the hub as its second descriptor.
PLUG = Op[Plug, None]("wiring.plug")
UNPLUG = Op[Unplug, None]("wiring.unplug")


# The gateway.


class BecomeGateway(TypedDict):
    """The command line with which a helper replaces itself. It adds the number of its link's descriptor."""

    argv: list[str]


class Confine(TypedDict):
    """The gateway's settings."""

    # The id to run as, where the daemon has more than one.
    uid: int | None
    # The certificates that real servers are verified against, in PEM.
    trusted: str


class WriteAnswer(TypedDict):
    """The answer to the name query that is the packet's bytes."""

    # None says that there is no such name.
    addresses: list[str] | None
    over_tcp: bool


class Carry(TypedDict):
    """One connection whose HTTP is to be rewritten."""

    host: str
    port: int
    # The key and certificate with which to end the capsule's TLS, in PEM. Without them, the HTTP is plain.
    identity: str | None
    # By placeholder, each value in hex.
    secrets: dict[str, str | None]
    # If the other end is a proxy, the headers that it needs.
    proxy_headers: dict[str, str] | None


class ReplaceSecret(TypedDict):
    """A secret's new value in hex, or None if it was deleted."""

    placeholder: str
    value: str | None


BECOME_GATEWAY = Op[BecomeGateway, None]("gateway.become")
CONFINE = Op[Confine, None]("confine")
# Replies with the name that the query in the packet's bytes asks about, or with None if it is no query.
READ_QUESTION = Op[NoFields, str | None]("question")
WRITE_ANSWER = Op[WriteAnswer, None]("answer")
# Takes the capsule's socket and the server's. Replies when the connection is over, with what went wrong.
CARRY = Op[Carry, str | None]("carry")
REPLACE_SECRET = Op[ReplaceSecret, None]("secret")
