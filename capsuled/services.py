"""The parts of the daemon that every capsule uses."""

import os
from pathlib import Path

from capsule_client.wire.settings import Network

from .caller import Caller
from .concurrency import Tasks
from .config import Config, StartupError
from .images.catalog import Images
from .images.layers import Layers
from .mounts.secrets import Secrets
from .mounts.volumes import Volumes
from .network.wiring import check_network
from .sandbox.cgroups import Cgroups, folder_name
from .sandbox.factory import Factory, boot_id, host_folders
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
        self.boot_id = boot_id()
        self.database = Database(layout.path("capsuled.db"))
        self.capsule_table, self.entry_table = CapsuleTable(self.database), EntryTable(self.database)
        self.ids = self._check_ids(Ids(config.first_id))
        self.cgroups = Cgroups(folder_name(layout.root), config.cgroup)
        self.factory = Factory(tasks, layout, self.ids, self.cgroups)
        self.launcher = self.factory.launcher
        self.trash = Trash(layout, self.launcher)
        self.layers = Layers(layout, self.trash)
        self.images = Images(self.database, self.factory, self.layers)
        self.volumes = Volumes(self.database, layout, self.trash)
        self.secrets = Secrets(layout)

    def rights_of(self, caller: Caller) -> tuple[int, int, list[int]] | None:
        """For a helper. A rootless one already has its only caller's."""
        return None if self.ids.rootless else (caller.uid, caller.gid, caller.groups)

    def disk_floor(self) -> int:
        return 0

    def check_disk(self, owner: int) -> None:
        pass

    def check_room(self, caller: Caller, count: int) -> None:
        pass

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
