"""Installing and removing packages: a script in the capsule, with a network of its own."""

import contextlib
import functools
import importlib.resources
import re
import shlex

import structlog

from capsule_client.wire.errors import RpcError

from ...commands.output.output import Output
from ...commands.output.storage import STDERR
from ...commands.process import Process
from ...commands.record import EntryRecord
from ...images.host import PATH
from ...link import init_messages
from ...sandbox.sandbox import Sandbox
from ..capsule import Capsule
from .base import OperationParts

log = structlog.get_logger()
SHOWN_CHARACTERS = 600


@functools.cache
def _script() -> str:
    return importlib.resources.files(__package__).joinpath("packages.sh").read_text()


def _bare(package: str) -> str:
    """Return a package's name without its version, release or repository."""
    return re.split(r"[=/@~]", package)[0]


class PackageOperation(Process):
    def __init__(self, record: EntryRecord, output: Output, capsule: Capsule, parts: OperationParts) -> None:
        super().__init__(record, output, None, deny_root=False)
        self._capsule = capsule
        self._parts = parts
        self._installs = record.operation == "InstallPackage"
        # A service that an install script starts would keep the package network.
        record.options.kill_leftovers = True

    def check(self) -> None:
        self._parts.ids.require_packages(on_host=self._capsule.record.base.on_host)

    def spawn_fields(self, sandbox: Sandbox) -> init_messages.Spawn:
        action = "install" if self._installs else "remove"
        return super().spawn_fields(sandbox) | {
            "text": f"action={action} package={shlex.quote(self.record.command)}\n{_script()}",
            "user": "0",
            "directory": "/",
            "variables": {"PATH": PATH, "LC_ALL": "C.UTF-8"},
            "apart": True,
        }

    def begin(self, sandbox: Sandbox) -> None:
        """Leave the spawn to `perform`, since its network must be up first."""
        self._sandbox = sandbox

    async def _sources(self) -> list[str]:
        """List the hosts that it may reach. They never come from the capsule's files, which it may have written."""
        record = self._capsule.record
        if not record.policy.allow_package_network:
            return []
        if record.base.on_host:
            await self._parts.host_layer.current()
            return self._parts.host_layer.package_sources
        return record.base.package_sources

    async def perform(self) -> None:
        sources = await self._sources()
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._capsule.live_network().package_network(sources))
            except RpcError as error:
                log.warning("an install has no network", capsule=self._capsule.record.id, error=str(error))
            await super().perform()
        if self.spawned:
            await self._record_outcome()

    async def _record_outcome(self) -> None:
        """Update the capsule's list of packages, or add the package manager's last words to the failure."""
        record = self.record
        capsule = self._capsule.record
        if record.exit_code == 0:
            others = [name for name in capsule.packages if _bare(name) != _bare(record.command)]
            capsule.packages = [*others, record.command] if self._installs else others
            self._capsule.save(is_required=False)
            return
        await self.output.settle()
        said = self.output.files.tail(self.output.summary, STDERR, SHOWN_CHARACTERS, final=True).strip()
        record.details = f"{record.line()} failed: {record.details}" + (f"\n{said}" if said else "")
