"""The blocking client, which is safe to share between threads.

Each method runs its async namesake with no event loop, and takes that one's docstring. They are listed by hand so that
type checkers see them; a unit test fails if one is missing.
"""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Self

from ._transport.io import BlockingIo, drive
from .capsule import AsyncCapsule
from .client import RECONNECT_SECONDS, AsyncClient
from .command import AsyncCommand
from .options import Path
from .wire.base import Call
from .wire.commands import Channel, OutputChunk
from .wire.events import Event

type Method[**P, T] = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]


def _wrapping[T, **P, W](method: Method[P, T], wrap: Callable[[T], W]) -> Callable[Concatenate[Any, P], W]:
    """Make a blocking method from an async one, passing its result through `wrap`."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> W:
        return wrap(drive(method(self.inner, *arguments, **options)))

    return call


def _blocking[T, **P](method: Method[P, T]) -> Callable[Concatenate[Any, P], T]:
    """Make a blocking method from an async one."""
    return _wrapping(method, lambda result: result)


def _iterate[T](items: AsyncGenerator[T]) -> Iterator[T]:
    """Make an ordinary iterator from an async generator."""
    try:
        while True:
            yield drive(items.asend(None))
    except StopAsyncIteration:
        return
    finally:
        drive(items.aclose())


class Command:
    __doc__ = AsyncCommand.__doc__

    def __init__(self, inner: AsyncCommand) -> None:
        self.inner = inner
        self.id = inner.id

    def __repr__(self) -> str:
        return repr(self.inner)

    def __iter__(self) -> Iterator[tuple[Channel, str]]:
        return _iterate(self.inner.__aiter__())

    def chunks(self, offset: int = 0) -> Iterator[OutputChunk]:
        """Yield the command's output in chunks of bytes as it comes, from `offset` until the command ends."""
        return _iterate(self.inner.chunks(offset))

    wait = _blocking(AsyncCommand.wait)
    cancel = _blocking(AsyncCommand.cancel)
    write = _blocking(AsyncCommand.write)
    resize = _blocking(AsyncCommand.resize)
    signal = _blocking(AsyncCommand.signal)
    describe = _blocking(AsyncCommand.describe)
    audit = _blocking(AsyncCommand.audit)
    read = _blocking(AsyncCommand.read)
    expect = _blocking(AsyncCommand.expect)


class Capsule:
    __doc__ = AsyncCapsule.__doc__

    def __init__(self, inner: AsyncCapsule) -> None:
        self.inner = inner
        self.id = inner.id

    def __repr__(self) -> str:
        return repr(self.inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        drive(self.inner.__aexit__(kind))

    def command(self, id: str) -> Command:
        """Return a handle on a command, given its id or the start of its id. Nothing is sent yet."""
        return Command(self.inner.command(id))

    def fork(self, count: int = 1, *, checkpoint: str | None = None) -> list[Capsule]:
        """Start `count` new capsules with this one's settings and mounts, and with its files or a checkpoint's."""
        return [Capsule(fork) for fork in drive(self.inner.fork(count, checkpoint=checkpoint))]

    run = _blocking(AsyncCapsule.run)
    spawn = _wrapping(AsyncCapsule.spawn, Command)
    exec = _blocking(AsyncCapsule.exec)
    get_command = _blocking(AsyncCapsule.get_command)
    history = _blocking(AsyncCapsule.history)
    audit = _blocking(AsyncCapsule.audit)
    get = _blocking(AsyncCapsule.get)
    wait = _blocking(AsyncCapsule.wait)
    terminate = _blocking(AsyncCapsule.terminate)
    checkpoint = _blocking(AsyncCapsule.checkpoint)
    restore = _blocking(AsyncCapsule.restore)
    checkpoints = _blocking(AsyncCapsule.checkpoints)
    delete_checkpoint = _blocking(AsyncCapsule.delete_checkpoint)
    run_code = _blocking(AsyncCapsule.run_code)
    pause = _blocking(AsyncCapsule.pause)
    resume = _blocking(AsyncCapsule.resume)
    kill = _blocking(AsyncCapsule.kill)
    delete = _blocking(AsyncCapsule.delete)
    stats = _blocking(AsyncCapsule.stats)
    snapshot = _blocking(AsyncCapsule.snapshot)
    connection_problems = _blocking(AsyncCapsule.connection_problems)
    wait_for_service = _blocking(AsyncCapsule.wait_for_service)
    stop_service = _blocking(AsyncCapsule.stop_service)
    set_network = _blocking(AsyncCapsule.set_network)
    forward_port = _blocking(AsyncCapsule.forward_port)
    add_user = _blocking(AsyncCapsule.add_user)
    remove_user = _blocking(AsyncCapsule.remove_user)
    install_package = _blocking(AsyncCapsule.install_package)
    remove_package = _blocking(AsyncCapsule.remove_package)
    mount_secret = _blocking(AsyncCapsule.mount_secret)
    unmount_secret = _blocking(AsyncCapsule.unmount_secret)
    mount = _blocking(AsyncCapsule.mount)
    unmount = _blocking(AsyncCapsule.unmount)
    read_file = _blocking(AsyncCapsule.read_file)
    write_file = _blocking(AsyncCapsule.write_file)
    stat = _blocking(AsyncCapsule.stat)
    list_files = _blocking(AsyncCapsule.list_files)
    mkdir = _blocking(AsyncCapsule.mkdir)
    remove = _blocking(AsyncCapsule.remove)
    move = _blocking(AsyncCapsule.move)
    symlink = _blocking(AsyncCapsule.symlink)
    upload = _blocking(AsyncCapsule.upload)
    download = _blocking(AsyncCapsule.download)
    diff = _blocking(AsyncCapsule.diff)
    review_changes = _blocking(AsyncCapsule.review_changes)
    patch = _blocking(AsyncCapsule.patch)
    sync_changes = _blocking(AsyncCapsule.sync_changes)
    apply_changes = _blocking(AsyncCapsule.apply_changes)


class Client:
    """Talks to a daemon, blocking until each call is done. It is safe to share between threads.

    `address` is a socket's path or `ssh://HOST`. Without one, the client finds a daemon, or starts one for the user. A
    call waits up to `reconnect_seconds` for a daemon that is restarting.
    """

    def __init__(self, address: Path | None = None, *, reconnect_seconds: float = RECONNECT_SECONDS) -> None:
        self.inner = AsyncClient(address, reconnect_seconds=reconnect_seconds, io=BlockingIo())

    @property
    def address(self) -> str:
        """The daemon's socket or `ssh://` address. If none was given, it is empty until the first call."""
        return self.inner.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to the daemon. Capsules and commands keep running."""
        self.inner.close()

    def call[R](self, call: Call[R]) -> R:
        """Send any request of the protocol, given as its type in `capsule_client.wire`, and return the result."""
        return drive(self.inner.call(call))

    def capsule(self, id: str) -> Capsule:
        """Return a handle on a capsule, given its id, the start of its id, or its name. Nothing is sent yet."""
        return Capsule(self.inner.capsule(id))

    def command(self, id: str) -> Command:
        """Return a handle on a command, given its id or the start of its id. Nothing is sent yet."""
        return Command(self.inner.command(id))

    def events(self, after: int | None = None, *, follow: bool = True) -> Iterator[Event]:
        """Yield what happens to capsules and commands, after an event's `cursor` or from now on. 0 is the oldest.

        It goes on across a restart of the daemon. Without `follow`, it ends at the present.
        """
        return _iterate(self.inner.events(after, follow=follow))

    disk_usage = _blocking(AsyncClient.disk_usage)
    info = _blocking(AsyncClient.info)
    metrics = _blocking(AsyncClient.metrics)
    start = _wrapping(AsyncClient.start, Capsule)
    capsules = _blocking(AsyncClient.capsules)
    set_secret = _blocking(AsyncClient.set_secret)
    secrets = _blocking(AsyncClient.secrets)
    delete_secret = _blocking(AsyncClient.delete_secret)
    create_network = _blocking(AsyncClient.create_network)
    networks = _blocking(AsyncClient.networks)
    delete_network = _blocking(AsyncClient.delete_network)
    volumes = _blocking(AsyncClient.volumes)
    delete_volume = _blocking(AsyncClient.delete_volume)
    import_image = _blocking(AsyncClient.import_image)
    pull_image = _blocking(AsyncClient.pull_image)
    build = _blocking(AsyncClient.build)
    inspect_image = _blocking(AsyncClient.inspect_image)
    tag_image = _blocking(AsyncClient.tag_image)
    export_image = _blocking(AsyncClient.export_image)
    prune_build_cache = _blocking(AsyncClient.prune_build_cache)
    images = _blocking(AsyncClient.images)
    delete_image = _blocking(AsyncClient.delete_image)
