"""Taking a project's folder to other hosts."""

import contextlib
import hashlib
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..options import Path
from ..wire.errors import NotFound
from ..wire.settings import Limits
from .loading import USUAL_FILES, Project, load_project
from .support import check_support
from .translating import limits_of


def _load(folder: str, files: Sequence[str], variables: Mapping[str, str], name: str) -> Project:
    if not (files or any(os.path.exists(f"{folder}/{each}") for each in USUAL_FILES)):
        raise NotFound(f"{folder} has no compose.yaml")
    paths = (os.path.join(folder, each) for each in files)
    return load_project(*paths, folder=None if files else folder, variables=variables, name=name)


class ShippedTask(NamedTuple):
    """A project whose folder can be fetched from anywhere."""

    name: str
    digest: str
    # What stands for the folder's archive.
    reference: Any
    files: Sequence[str]
    variables: Mapping[str, str]
    # Those of all services together.
    limits: Limits

    def load(self, fetch: Callable[[Any], Any]) -> Project:
        """Read the project, unpacking its folder on this host once. Its path, and so its images, stay the same."""
        cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "capsuled/tasks")
        if not os.path.isdir(folder := f"{cache}/{self.digest}"):
            os.makedirs(cache, 0o700, exist_ok=True)
            scratch = tempfile.mkdtemp(dir=cache)
            try:
                with tarfile.open(fileobj=io.BytesIO(fetch(self.reference))) as archive:
                    archive.extractall(scratch, filter="fully_trusted")
                # Another task may have been quicker.
                with contextlib.suppress(OSError):
                    os.rename(scratch, folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        return _load(folder, self.files, self.variables, self.name)


def _unowned(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=os.getuid(), gid=os.getgid(), uname="", gname="", deep=False)


def ship(
    folder: Path, files: Sequence[str], variables: Mapping[str, str], store: Callable[[bytes], Any]
) -> ShippedTask:
    """Check a project, and pack its folder for `store`, which returns a reference."""
    top = os.path.realpath(folder)
    project = _load(top, files, variables, os.path.basename(top))
    check_support(project, list(project.services))
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.add(top, ".", filter=_unowned)
    limits = [limits_of(service) for service in project.services.values()]
    total = Limits(
        sum(each.memory_bytes or 0 for each in limits) or None, sum(each.cpus or 0 for each in limits) or None
    )
    digest = hashlib.sha256(packed.getbuffer()).hexdigest()[:24]
    return ShippedTask(project.name, digest, store(packed.getvalue()), files, dict(variables), total)
