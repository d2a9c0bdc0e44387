"""InstallPackage and RemovePackage: a script in the capsule, with a network of its own."""

import contextlib
import functools
import importlib.resources
import re
import shlex

from capsule_client.wire.errors import RpcError, Unsupported

from ...commands.output.storage import STDERR
from ...commands.process import Process
from ...commands.record import Record
from ...images.host import PATH
from ...link.packets import Json
from ...network.capsule_network import proxy_variables
from ..capsule import Capsule

SHOWN_CHARACTERS = 600


@functools.cache
def _script() -> str:
    return importlib.resources.files(__package__).joinpath("packages.sh").read_text()


def _bare(package: str) -> str:
    return re.split(r"[=/@~]", package)[0]


class PackageOperation(Process):
    def __init__(self, capsule: Capsule, record: Record, number: int = 0) -> None:
        super().__init__(capsule, record, number)
        self.capsule = capsule
        self._installs = record.operation == "InstallPackage"
        # A service that an install script starts would keep the package network.
        record.options.kill_leftovers = True

    def check(self) -> None:
        if self.capsule.is_on_a_read_only_host() or self.capsule.services.ids.mode == "single":
            raise Unsupported(
                "without root, packages need an imported image and a subordinate id range; or use the system service"
            )

    def spawn_fields(self) -> Json:
        action = "install" if self._installs else "remove"
        return super().spawn_fields() | {
            "text": f"action={action} package={shlex.quote(self.record.command)}\n{_script()}",
            "user": "0",
            "deny_root": False,
            "directory": "/",
            "variables": {"PATH": PATH, "LC_ALL": "C.UTF-8", **proxy_variables(direct="")},
            "apart": True,
        }

    def begin(self) -> None:
        """The proxy comes first, and that takes a wait."""

    async def perform(self) -> None:
        record = self.capsule.record
        # Never from the capsule's own files, which it may have written.
        host = self.capsule.services.images.host_layer
        if record.base.on_host:
            await host.current()
        recorded = host.package_sources if record.base.on_host else record.base.package_sources
        sources = recorded if record.policy.allow_package_network else []
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.suppress(RpcError):
                await stack.enter_async_context(self.capsule.wiring.package_proxy(sources))
            if self.stopping and not self.spawned:
                self.conclude(*self.stopping)
                return
            super().begin()
            await super().perform()
        await self._account_for_it()

    async def _account_for_it(self) -> None:
        record = self.record
        capsule = self.capsule.record
        if record.exit_code == 0:
            others = [name for name in capsule.packages if _bare(name) != _bare(record.command)]
            capsule.packages = [*others, record.command] if self._installs else others
            self.capsule.save_if_possible()
            return
        await self.output.settle()
        said = self.output.files.tail(self.output.summary, STDERR, SHOWN_CHARACTERS, final=True).strip()
        record.details = f"{record.line()} failed: {record.details}" + (f"\n{said}" if said else "")
