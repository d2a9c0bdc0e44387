"""The parts of the daemon that every capsule uses."""

import os
from pathlib import Path

from capsule_client.wire.settings import Network

from .caller import Caller
from .concurrency import Tasks
from .config import Config, StartupError
from .images.catalog import Images
from .mounts.secrets import Secrets
from .mounts.volumes import Volumes
from .network.wiring import check_network
from .sandbox.cgroups import Cgroups, folder_name
from .sandbox.factory import Factory, host_folders
from .sandbox.ids import Ids
from .sandbox.trash import Trash
from .store.database import Database
from .store.layout import Layout
from .store.tables import CapsuleTable, EntryTable


class Services:
    def __init__(self, config: Config, layout: Layout, tasks: Tasks, socket_path: str) -> None:
        self.socket_path = os.path.realpath(socket_path)
        self.config, self.layout, self.tasks = config, layout, tasks
        if any(Path(layout.root).is_relative_to(folder) for folder in host_folders()):
            raise StartupError(f"capsules see the system folder that holds {layout.root}; choose another --state-dir")
        self.boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.database = Database(layout.path("capsuled.db"))
        self.capsule_table, self.entry_table = CapsuleTable(self.database), EntryTable(self.database)
        self.ids = self._check_ids(Ids(config.first_id))
        self.cgroups = Cgroups(folder_name(layout.root), config.cgroup)
        self.factory = Factory(tasks, layout, self.ids, self.cgroups)
        self.launcher = self.factory.launcher
        self.trash = Trash(layout, self.launcher)
        self.images = Images(self.factory)
        self.volumes = Volumes(self.database, layout, self.trash)
        self.secrets = Secrets(layout)

    def check_network(self, caller: Caller, network: Network) -> None:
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
