"""What a handler is given: the parts of the daemon, the caller and its connection."""

import dataclasses
import weakref
from typing import NamedTuple

import msgspec
import trio

from capsule_client.wire.capsules import CapsuleProcess

from ..base.caller import Caller
from ..base.concurrency import Tasks
from ..base.quotas import Quotas
from ..base.totals import Totals
from ..builds.building import Builder
from ..capsules import views
from ..capsules.admission import Admission
from ..capsules.capsule import Capsule
from ..capsules.checkpoints import Checkpoints
from ..capsules.copies.review import Review
from ..capsules.copies.snapshots import Snapshots
from ..capsules.ending import Closer
from ..capsules.forks import Forker
from ..capsules.guards.disk_usage import DiskUsage
from ..capsules.registry import Registry
from ..capsules.start import Starter
from ..images.catalog import Images
from ..images.importing import Importer
from ..network.networks import Networks
from ..sandbox.factory import Factory
from ..sandbox.spares import Spares
from ..store.disk_space import Disk
from ..store.events import EventTable
from ..store.secrets import Secrets
from ..store.tables import CapsuleTable, EntryTable
from ..store.volumes import Volumes
from .stream import Stream


class Parts(NamedTuple):
    """The parts that handlers call. Nothing beneath the handlers sees this: each part is given only what it needs."""

    tasks: Tasks
    quotas: Quotas
    totals: Totals
    disk: Disk
    capsule_table: CapsuleTable
    entry_table: EntryTable
    secrets: Secrets
    volumes: Volumes
    factory: Factory
    spares: Spares
    networks: Networks
    images: Images
    importer: Importer
    registry: Registry
    admission: Admission
    starter: Starter
    closer: Closer
    review: Review
    snapshots: Snapshots
    forker: Forker
    disk_usage: DiskUsage
    builder: Builder
    checkpoints: Checkpoints
    events: EventTable


@dataclasses.dataclass
class Context:
    """What the requests of one connection share."""

    parts: Parts
    caller: Caller
    stream: Stream
    # By capsule: this connection's file calls take turns, so that they keep their order.
    file_turns: weakref.WeakValueDictionary[int, trio.StrictFIFOLock] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )

    def capsule(self, key: str) -> Capsule:
        """Find one of the caller's capsules, by its id, its name or the start of its id."""
        return self.parts.registry.find(self.caller, key)

    def notify(self, method: str, params: msgspec.Struct) -> None:
        self.stream.send(msgspec.json.encode({"jsonrpc": "2.0", "method": method, "params": params}) + b"\n")

    def show(self, capsule: Capsule) -> CapsuleProcess:
        return views.with_commands(capsule, self.parts.entry_table)
