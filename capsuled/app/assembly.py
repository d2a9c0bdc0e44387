"""Building the daemon's parts, from the store upwards, and giving each the others that it needs."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from ..base.concurrency import Tasks
from ..base.config import Config, StartupError
from ..base.quotas import Quotas
from ..base.totals import Totals
from ..builds.building import Builder
from ..capsules.admission import Admission
from ..capsules.bring_up import BringUp
from ..capsules.capsule import CapsuleParts
from ..capsules.checkpoints import Checkpoints
from ..capsules.copies.chains import Chains
from ..capsules.copies.checkpoint_book import CheckpointBook
from ..capsules.copies.review import Review
from ..capsules.copies.snapshots import Snapshots
from ..capsules.ending import Closer
from ..capsules.files.host_overlays import HostOverlays
from ..capsules.files.mounting import Mounter
from ..capsules.files.stored_copies import StoredCopies
from ..capsules.forks import Forker
from ..capsules.guards.disk_guard import serve_disk_guards
from ..capsules.guards.disk_usage import DiskUsage
from ..capsules.guards.memory_guard import MemoryGuard
from ..capsules.guards.retention import Expiry
from ..capsules.lifetime import Lifetimes
from ..capsules.operations.base import OperationParts
from ..capsules.queue.queue import QueueParts
from ..capsules.recovery import Recovery
from ..capsules.registry import Registry
from ..capsules.service import Supervisor
from ..capsules.start import Starter
from ..images.build_cache import BuildCache
from ..images.catalog import Images
from ..images.host import HostLayer
from ..images.importing import Importer
from ..images.layers import Layers
from ..images.pulling import Puller
from ..network.networks import open_networks
from ..rpc.context import Parts
from ..sandbox.cgroups import Cgroups, folder_name
from ..sandbox.factory import Factory, host_folders
from ..sandbox.ids import Ids
from ..sandbox.spares import Spares
from ..sandbox.warm_helper import WarmHelper
from ..store.database import Database
from ..store.disk_space import Disk
from ..store.events import EventTable
from ..store.layout import Layout
from ..store.secrets import Secrets
from ..store.tables import CapsuleTable, EntryTable
from ..store.trash import Trash
from ..store.volumes import Volumes


class Assembly(NamedTuple):
    parts: Parts
    database: Database
    trash: Trash
    layers: Layers
    recovery: Recovery
    # The tasks that run for ever, once the earlier daemon's capsules are recovered.
    chores: list[Callable[[], Awaitable[object]]]


def _checked_ids(database: Database, layout: Layout, ids: Ids) -> Ids:
    """Refuse a state folder whose files were made with other ids."""
    stored = database.remember("ids", str(ids))
    if stored == "single" and ids.mode == "range":
        # The files that are there belong to the one id, which keeps its place in a range.
        database.write("UPDATE meta SET value = ? WHERE name = 'ids'", str(ids))
    elif stored != str(ids):
        raise StartupError(
            f"the files in {layout.root} were made with the ids '{stored}', and this daemon has '{ids}';"
            " restore firstId or /etc/subuid and /etc/subgid, or choose another --state-dir"
        )
    return ids


def _open_cgroups(config: Config, layout: Layout) -> Cgroups:
    memory = psutil.virtual_memory().total
    return Cgroups(
        folder_name(layout.root),
        config.cgroup,
        total_memory=config.memory_bytes or memory * 9 // 10,
        user_memory=config.per_user.memory_bytes or memory * 3 // 4,
    )


def assemble(config: Config, layout: Layout, tasks: Tasks, socket_path: str) -> Assembly:
    if any(Path(layout.root).is_relative_to(folder) for folder in host_folders()):
        raise StartupError(f"capsules see the system folder that holds {layout.root}; choose another --state-dir")
    database = Database(layout.path("capsuled.db"))
    capsule_table = CapsuleTable(database)
    entry_table = EntryTable(database)
    events = EventTable(database)
    quotas = Quotas(config)
    totals = Totals()
    disk = Disk(config, layout.root)

    ids = _checked_ids(database, layout, Ids(config.first_id))
    factory = Factory(tasks, layout, ids, _open_cgroups(config, layout))
    launcher = factory.launcher
    trash = Trash(layout, launcher.delete_folders)
    secrets = Secrets(layout)
    volumes = Volumes(database, layout, trash)
    layers = Layers(layout, trash)
    images = Images(database, layers, HostLayer(tasks, database, factory, layers))
    importer = Importer(launcher, ids, layers, trash, disk)
    networks = open_networks(config, layout, tasks, launcher, ids, database, secrets)
    spares = Spares(tasks, factory, trash, layers, networks.wire_spare)

    copies = StoredCopies(layers)
    mounter = Mounter(factory, volumes, HostOverlays(ids, disk, copies), layout.root, os.path.realpath(socket_path))
    queues = QueueParts(tasks, launcher, layout, entry_table, quotas, totals, config.retention.output_bytes)
    registry = Registry(CapsuleParts(capsule_table, queues, mounter, networks))
    closer = Closer(tasks, trash, layers, entry_table)
    lifetimes = Lifetimes(tasks)
    registry.subscribe(closer.on_transition)
    registry.subscribe(lifetimes.on_transition)

    review = Review(launcher, mounter, trash)
    warm = WarmHelper(tasks, launcher)
    chains = Chains(layers)
    registry.subscribe(chains.on_transition)
    snapshots = Snapshots(launcher, warm, mounter, layers, chains, disk)
    operation_parts = OperationParts(ids, mounter, review, secrets, networks, images.host_layer)
    admission = Admission(entry_table, quotas, operation_parts)
    supervisor = Supervisor(tasks, admission)
    registry.subscribe(supervisor.on_transition)
    bring_up = BringUp(factory, images.host_layer, layers, mounter)
    starter = Starter(
        registry, bring_up, admission, closer, images, spares, secrets, networks, quotas, disk, config.policy
    )
    book = CheckpointBook(tasks, database, launcher)
    registry.subscribe(book.on_transition)
    checkpoints = Checkpoints(book, starter, review, warm)
    forker = Forker(starter, snapshots, book)
    cache = BuildCache(database, layers, config.build_cache_bytes)
    disk_usage = DiskUsage(launcher, disk, registry, images, volumes, [copies, cache, chains])
    builder = Builder(starter, Puller(images, importer, cache, disk_usage.within_share), cache, {})

    parts = Parts(
        tasks, quotas, totals, disk, capsule_table, entry_table, secrets, volumes, factory, spares, networks, images,
        importer, registry, admission, starter, closer, review, snapshots, forker, disk_usage, builder, checkpoints,
        events,
    )  # fmt: skip
    recovery = Recovery(
        tasks, layout, capsule_table, entry_table, factory, layers, trash, registry, admission, closer, lifetimes,
        supervisor, review, copies, checkpoints,
    )  # fmt: skip
    chores: list[Callable[[], Awaitable[object]]] = [
        lambda: serve_disk_guards(registry, disk_usage),
        MemoryGuard(registry, factory.cgroups, warm).serve,
        Expiry(config.retention, capsule_table, entry_table, events, registry, closer, review).serve,
        spares.serve,
        copies.serve,
    ]
    return Assembly(parts, database, trash, layers, recovery, chores)
