"""Each capsule's latest captures, which are kept so that the next one need only hold what has changed."""

from typing import Literal, NamedTuple

from ...images.layers import Layers
from ..capsule import Capsule
from ..lifecycle import WITHOUT_FILES, Transition

MOST_LINKS = 8
type Purpose = Literal["snapshot", "fork"]


class ChainLink(NamedTuple):
    """One layer of a capture. With those beneath it, it stands for one tree of the capsule's."""

    layer: str
    # A scratch layer with that tree's listings.
    notes: str
    tree: str
    weight: int
    # A fork's layer is neither hashed nor synced, and so lacks these.
    digest: str = ""
    size: int = 0


class Chain(NamedTuple):
    """A capture's layers, bottom first."""

    owner: int
    # What else they depend on: the layers beneath the capsule, and its mount points.
    conditions: tuple[str, ...]
    links: list[ChainLink]

    @property
    def layers(self) -> list[str]:
        return [name for link in self.links for name in (link.layer, link.notes)]


def to_build_on(links: list[ChainLink]) -> list[ChainLink]:
    """Choose the links beneath the next one, which then also holds what the others did.

    Once a chain is full, its top goes, and each link that is no heavier than those above it. So a change is written
    again only a few times.
    """
    if len(links) < MOST_LINKS:
        return links
    *kept, top = links
    above = top.weight
    while kept and kept[-1].weight <= above:
        above += kept.pop().weight
    return kept


class Chains:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        # A snapshot cannot lie on a fork's layers, which may not be on the disk. A fork can lie on either's.
        self._chains: dict[tuple[str, Purpose], Chain] = {}

    def find(self, capsule: Capsule, conditions: tuple[str, ...], purpose: Purpose) -> Chain:
        chain = self._chains.get((capsule.record.key, purpose))
        return chain if chain and chain.conditions == conditions else Chain(capsule.record.owner, conditions, [])

    def put(self, capsule: Capsule, chain: Chain, *purposes: Purpose) -> None:
        """Have a capsule's next capture for each of these purposes build on a chain."""
        for purpose in purposes if capsule.record.has_files else ():
            self._layers.acquire(chain.layers)
            self._drop([(capsule.record.key, purpose)])
            self._chains[capsule.record.key, purpose] = chain

    def _drop(self, keys: list[tuple[str, Purpose]]) -> None:
        for key in keys:
            if chain := self._chains.pop(key, None):
                self._layers.release(chain.layers)

    def on_transition(self, capsule: Capsule, transition: Transition) -> None:
        if transition.enters(WITHOUT_FILES):
            self._drop([(capsule.record.key, "fork"), (capsule.record.key, "snapshot")])

    def forget_users_of(self, layers: list[str]) -> None:
        """Drop the chains that end in one of these layers, so that deleting an image frees its room."""
        self._drop([key for key, chain in self._chains.items() if chain.links[-1].layer in layers])

    def forget(self, owner: int | None = None) -> None:
        self._drop([key for key, chain in self._chains.items() if owner in (None, chain.owner)])

    def kept_for(self, owner: int) -> list[str]:
        return [name for chain in self._chains.values() if chain.owner == owner for name in chain.layers]
