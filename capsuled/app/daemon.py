"""The daemon's life.

It has one way to end: at once. Capsules go on without it, and the next daemon recovers them,
exactly as after a crash.
"""

import contextlib
import gc
import os
import signal
import socket
from typing import NoReturn

import structlog
import trio

from capsule_client.locations import SOCKET_NAME
from capsule_client.wire.errors import RpcError
from capsule_client.wire.settings import Limits

from ..base.concurrency import Tasks
from ..base.config import Config, StartupError
from ..capsules.guards.disk_guard import serve_disk_guards
from ..capsules.guards.memory_guard import MemoryGuard
from ..capsules.guards.retention import serve_retention
from ..capsules.recovery import recover
from ..capsules.registry import Registry
from ..images.catalog import HOST_IMAGE
from ..rpc.features import version
from ..rpc.server import Server, activated_socket, open_socket
from ..sandbox.factory import Rootfs, Shape
from ..sandbox.spares import Kind
from ..services import Services
from ..store.layout import Layout
from .systemd import notify, serve_watchdog

log = structlog.get_logger()
TIDY_SECONDS = 5


def _listen(layout: Layout, path: str, on_exit: contextlib.ExitStack) -> socket.socket:
    try:
        listener = open_socket(path)
    except OSError as error:
        raise StartupError(f"cannot listen on {path}: {error.strerror or error}") from error
    on_exit.callback(os.unlink, path)
    link = layout.path(SOCKET_NAME)
    if os.path.realpath(os.path.dirname(path)) != layout.root or os.path.basename(path) != SOCKET_NAME:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(link)
        os.symlink(path, link)
    return listener


async def _warm_up(services: Services) -> None:
    """A host that refuses sandboxes is logged here, and told to whoever starts a capsule."""
    try:
        rootfs = Rootfs((await services.images.host_layer.current(),), on_host=True, anchor=HOST_IMAGE.anchor)
        shape = Shape(os.geteuid(), rootfs, services.factory.resolve_limits(Limits(), os.geteuid()))
        services.spares.expect(Kind(shape, HOST_IMAGE.user, HOST_IMAGE.directory))
    except RpcError as error:
        log.error("capsules cannot start", error=str(error))
    services.layers.sweep()


async def _wait_until_idle(registry: Registry, server: Server, seconds: float, stop: trio.CancelScope) -> None:
    while True:
        await trio.sleep(seconds / 4)
        if registry.live or registry.services.quotas.total("connections"):
            server.last_use = trio.current_time()
        elif trio.current_time() - server.last_use >= seconds:
            stop.cancel()
            return


async def serve_daemon(config: Config, layout: Layout, path: str, idle_seconds: float | None) -> NoReturn:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            with contextlib.ExitStack() as on_exit, trio.CancelScope() as stop:
                activated = activated_socket()
                listener = activated or _listen(layout, path, on_exit)
                services = Services(config, layout, Tasks(nursery), listener.getsockname() if activated else path)
                registry = Registry(services)
                server = Server(registry, listener)
                for task in (services.database.serve_checkpoints, services.trash.serve, serve_watchdog):
                    nursery.start_soon(task)
                await recover(registry)
                gc.freeze()
                nursery.start_soon(server.serve)
                nursery.start_soon(serve_disk_guards, registry)
                nursery.start_soon(MemoryGuard(registry).serve)
                nursery.start_soon(serve_retention, registry)
                nursery.start_soon(services.spares.serve)
                services.tasks.start(_warm_up, services)
                if idle_seconds:
                    nursery.start_soon(_wait_until_idle, registry, server, idle_seconds, stop)
                notify("READY=1")
                log.info("ready", version=version(), socket=path, state=layout.root, ids=services.ids.mode)
                await anext(signals)
            notify("STOPPING=1")
            server.close()
            await _tidy(registry)
            log.info("stopped", capsules_left_running=len(registry.live))
            os._exit(0)
    raise AssertionError


async def _tidy(registry: Registry) -> None:
    """Leave nothing behind that no capsule needs. The next daemon does what there is no time for."""
    services = registry.services
    with trio.move_on_after(TIDY_SECONDS):
        await services.spares.close()
        # Connections that are open may delete more meanwhile.
        while (clearing := services.factory.clearing()) or not services.trash.is_empty:
            for sandbox in clearing:
                await sandbox.cleared.wait()
            await services.trash.emptied()
    if not registry.live:
        services.cgroups.close()
