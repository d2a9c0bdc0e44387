"""`Services`, which all capsules' networks share."""

from typing import NamedTuple

from ..sandbox.launcher import Launcher
from ..store.tables import EntryTable
from .gateways import Gateways
from .private import PrivateNetworks
from .resident import Resident
from .trust import Trust
from .upstream import Upstream


class Services(NamedTuple):
    launcher: Launcher
    wirer: Resident
    gateways: Gateways
    trust: Trust
    upstream: Upstream
    private: PrivateNetworks
    entry_table: EntryTable
