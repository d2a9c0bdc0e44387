"""The parts of the daemon that every capsule uses."""

import collections
import dataclasses
import os
from pathlib import Path

import psutil

from capsule_client.wire.errors import Denied
from capsule_client.wire.settings import Network

from .base.caller import Caller
from .base.concurrency import Tasks
from .base.config import Config, StartupError
from .base.quotas import Quotas
from .images.catalog import Images
from .images.layers import Layers
from .network.capsule_network import check_network
from .sandbox.cgroups import Cgroups, folder_name
from .sandbox.factory import Factory, boot_id, host_folders
from .sandbox.ids import Ids
from .sandbox.spares import Spares
from .store.database import Database
from .store.disk_space import Disk
from .store.layout import Layout
from .store.secrets import Secrets
from .store.tables import CapsuleTable, EntryTable
from .store.trash import Trash
from .store.volumes import Volumes


@dataclasses.dataclass
class Counts:
    """Of what has ended since the daemon started."""

    commands: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    capsules: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    output_bytes: int = 0


class Services:
    def __init__(self, config: Config, layout: Layout, tasks: Tasks, socket_path: str) -> None:
        self.socket_path = os.path.realpath(socket_path)
        self.config = config
        self.layout = layout
        self.tasks = tasks
        if any(Path(layout.root).is_relative_to(folder) for folder in host_folders()):
            raise StartupError(f"capsules see the system folder that holds {layout.root}; choose another --state-dir")
        self.boot_id = boot_id()
        self.database = Database(layout.path("capsuled.db"))
        self.capsule_table = CapsuleTable(self.database)
        self.entry_table = EntryTable(self.database)
        self.ids = self._check_ids(Ids(config.first_id))
        self.quotas = Quotas(config)
        self.counts = Counts()
        self.disk = Disk(config, layout.root)
        memory = psutil.virtual_memory().total
        self.cgroups = Cgroups(
            folder_name(layout.root),
            config.cgroup,
            total_memory=config.memory_bytes or memory * 9 // 10,
            user_memory=config.per_user.memory_bytes or memory * 3 // 4,
        )
        self.factory = Factory(tasks, layout, self.ids, self.cgroups)
        self.launcher = self.factory.launcher
        self.trash = Trash(layout, self.launcher)
        self.layers = Layers(layout, self.trash)
        self.images = Images(self.database, self.factory, self.layers)
        self.spares = Spares(tasks, self.factory, layout, self.trash, self.layers)
        self.volumes = Volumes(self.database, layout, self.trash)
        self.secrets = Secrets(layout)

    def rights_of(self, caller: Caller) -> tuple[int, int, list[int]] | None:
        """For a helper. A rootless one already has its only caller's."""
        return None if self.ids.rootless else (caller.uid, caller.gid, caller.groups)

    def check_network(self, network: Network) -> None:
        if network.mode not in ("none", *self.config.network_modes):
            raise Denied(f"this daemon's networkModes do not include {network.mode}")
        check_network(network)

    def _check_ids(self, ids: Ids) -> Ids:
        stored = self.database.remember("ids", str(ids))
        if stored == "single" and ids.mode == "range":
            # The files that are there belong to the one id, which keeps its place in a range.
            self.database.write("UPDATE meta SET value = ? WHERE name = 'ids'", str(ids))
        elif stored != str(ids):
            raise StartupError(
                f"the files in {self.layout.root} were made with the ids '{stored}', and this daemon has '{ids}';"
                " restore firstId or /etc/subuid and /etc/subgid, or choose another --state-dir"
            )
        return ids
