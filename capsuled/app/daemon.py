"""Running the daemon: opening its socket, recovering capsules, serving requests and shutting down.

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
from ..images.catalog import HOST_IMAGE
from ..rpc.context import Parts
from ..rpc.features import version
from ..rpc.server import Server, activated_socket, open_socket
from ..sandbox.factory import Rootfs, SandboxSpec
from ..sandbox.spares import SpareKind
from ..store.layout import Layout
from ..store.trash import Trash
from .assembly import Assembly, assemble
from .systemd import notify, serve_watchdog

log = structlog.get_logger()
TIDY_SECONDS = 5


def _listen(layout: Layout, path: str, on_exit: contextlib.ExitStack) -> socket.socket:
    """Open the socket, and link to it from the state folder, where clients also look."""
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


async def _warm_up(assembly: Assembly) -> None:
    """Build the `host` image, ask for its first spare sandboxes, and delete unused layers.

    If the host refuses sandboxes, that is only logged here: each start then fails with the reason.
    """
    parts, owner = assembly.parts, os.geteuid()
    try:
        rootfs = Rootfs((await parts.images.host_layer.current(),), on_host=True, daemon_uid=HOST_IMAGE.daemon_uid)
        spec = SandboxSpec(owner, rootfs, parts.factory.resolve_limits(Limits(), owner))
        parts.spares.expect(SpareKind(spec, HOST_IMAGE.user, HOST_IMAGE.directory))
    except RpcError as error:
        log.error("capsules cannot start", error=str(error))
    assembly.layers.sweep()


async def _stop_when_idle(parts: Parts, server: Server, seconds: float, stop: trio.CancelScope) -> None:
    while True:
        await trio.sleep(seconds / 4)
        if parts.registry.live or parts.quotas.total("connections"):
            server.last_use = trio.current_time()
        elif trio.current_time() - server.last_use >= seconds:
            stop.cancel()
            return


async def serve_daemon(config: Config, layout: Layout, path: str, idle_seconds: float | None) -> NoReturn:
    """Recover, serve until a signal comes or there has been nothing to do for `idle_seconds`, and exit."""
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            with contextlib.ExitStack() as on_exit, trio.CancelScope() as stop:
                activated = activated_socket()
                listener = activated or _listen(layout, path, on_exit)
                assembly = assemble(config, layout, Tasks(nursery), listener.getsockname() if activated else path)
                parts = assembly.parts
                server = Server(parts, listener)
                for task in (assembly.database.serve_checkpoints, assembly.trash.serve, serve_watchdog):
                    nursery.start_soon(task)
                await assembly.recovery.run()
                gc.freeze()
                for chore in (server.serve, *assembly.chores):
                    nursery.start_soon(chore)
                parts.tasks.start(_warm_up, assembly)
                if idle_seconds:
                    nursery.start_soon(_stop_when_idle, parts, server, idle_seconds, stop)
                notify("READY=1")
                log.info("ready", version=version(), socket=path, state=layout.root, ids=parts.factory.ids.mode)
                await anext(signals)
            notify("STOPPING=1")
            server.close()
            await _tidy(parts, assembly.trash)
            log.info("stopped", capsules_left_running=len(parts.registry.live))
            os._exit(0)
    raise AssertionError


async def _tidy(parts: Parts, trash: Trash) -> None:
    """Before exiting, destroy the spare sandboxes and empty the trash. The next daemon does what time runs out for."""
    with trio.move_on_after(TIDY_SECONDS):
        parts.review.mounter.overlays.copies.forget()
        parts.snapshots.chains.forget()
        await parts.spares.close()
        # Connections that are open may delete more meanwhile.
        while (clearing := parts.factory.clearing()) or not trash.is_empty:
            for sandbox in clearing:
                await sandbox.cleared.wait()
            await trash.emptied()
    if not parts.registry.live:
        parts.factory.cgroups.close()
