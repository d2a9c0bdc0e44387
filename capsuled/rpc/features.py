"""What this daemon can do on this host."""

import functools
import importlib.metadata
import shutil

from ..images.locating import SKOPEO_REMEDY
from ..link.conventions import MORE_IDS
from ..network.full import FULL_REMEDY, find_full_programs
from ..sandbox.factory import CGROUP_REMEDY, DISK_REMEDY, Factory

AS_ROOT = "use the system service, which runs as root"


@functools.cache
def version() -> str:
    return importlib.metadata.version("capsuled")


def features(factory: Factory) -> dict[str, str | None]:
    """Map each feature to how to get it, or to None if this daemon has it."""
    mode = factory.ids.mode
    limits = factory.can_limit()
    found = {
        "users": (mode != "single", MORE_IDS),
        "writableHostImage": (mode == "root", f"import an image, or {AS_ROOT}"),
        "fullNetwork": (find_full_programs() is not None, FULL_REMEDY),
        "registries": (shutil.which("skopeo") is not None, SKOPEO_REMEDY),
        "memoryLimit": (limits["memoryBytes"], CGROUP_REMEDY),
        "diskLimit": (limits["diskBytes"], DISK_REMEDY),
        "cpuLimit": (limits["cpus"], CGROUP_REMEDY),
        "processLimit": (limits["processes"], CGROUP_REMEDY),
    }
    return {name: None if present else remedy for name, (present, remedy) in found.items()}
