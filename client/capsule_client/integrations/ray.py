"""Capsules on a Ray cluster, with one capsuled a node. Ray places them and knows which nodes are alive."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Unpack

import ray
from ray.exceptions import RayError, RayTaskError

from .._progress import progress_bar
from .._transport.dial import Dialer
from .._transport.io import BlockingIo, drive
from ..blocking import Capsule, Client
from ..client import AsyncClient
from ..compose import Stack
from ..compose.shipping import ShippedTask, ship
from ..exceptions import ConnectionFailed
from ..options import Path, StartOptions
from ..wire.errors import CapsuleError
from ..wire.settings import Limits

CHUNK = 1024 * 1024
MOST_CALLS = 256


class NodeLost(ConnectionFailed):
    """A node, or its daemon, went away. The work can be tried on another."""

    def __init__(self, node: str, why: str) -> None:
        super().__init__(f"node {node} was lost: {why}")
        self.node = node
        self.why = why

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeLost, (self.node, self.why)


def _this_node() -> str:
    return ray.get_runtime_context().get_node_id()


class _Gateway:
    """An actor that holds a capsule's share of its node, and carries connections to that node's daemon."""

    def __init__(self) -> None:
        self._dialer = Dialer(None)
        self._numbers = itertools.count()
        self._connections: dict[int, socket.socket] = {}

    def node(self) -> str:
        return _this_node()

    def open(self) -> int:
        number = next(self._numbers)
        self._connections[number] = self._dialer.dial()
        return number

    def send(self, number: int, data: bytes) -> None:
        with contextlib.suppress(OSError, KeyError):
            if data:
                self._connections[number].sendall(data)
            else:
                self._connections[number].shutdown(socket.SHUT_RDWR)

    def receive(self, number: int) -> bytes:
        with contextlib.suppress(OSError):
            if data := self._connections[number].recv(CHUNK):
                return data
        self._connections.pop(number).close()
        return b""


class _GatewayDialer(Dialer):
    """Opens connections to another node's daemon, through that node's `_Gateway`."""

    def __init__(self, gateway: Any, node: str) -> None:
        super().__init__(f"ray://{node}")
        self._gateway = gateway
        self._node = node

    def dial(self, *, to_keep: bool = False) -> socket.socket:
        try:
            number = ray.get(self._gateway.open.remote())
        except RayError as error:
            raise NodeLost(self._node, str(getattr(error, "cause", error))) from None
        self.reached = True
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._carry, args=(theirs, number), daemon=True).start()
        return ours

    def _carry(self, connection: socket.socket, number: int) -> None:
        def send() -> None:
            with contextlib.suppress(OSError, RayError):
                while data := connection.recv(CHUNK):
                    ray.get(self._gateway.send.remote(number, data))
            self._gateway.send.remote(number, b"")

        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        with connection:
            with contextlib.suppress(OSError, RayError):
                while data := ray.get(self._gateway.receive.remote(number)):
                    connection.sendall(data)
            connection.shutdown(socket.SHUT_RDWR)
            sender.join()


class PlacedCapsule(Capsule):
    """A capsule on some node. Leaving its `with` block deletes it, and gives its share of the node back."""

    def __init__(self, gateway: Any, reconnect_seconds: float, options: StartOptions) -> None:
        self._gateway = gateway
        self.node = ray.get(gateway.node.remote())
        self._client = AsyncClient(
            _GatewayDialer(gateway, self.node), reconnect_seconds=reconnect_seconds, io=BlockingIo()
        )
        drive(self._client.pull_image(options.get("image", "host"), if_missing=True))
        super().__init__(drive(self._client.start(**options)))

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(CapsuleError):
            super().__exit__(None)
            self.delete()
        self._client.close()
        ray.kill(self._gateway)


@contextlib.contextmanager
def _client_of_this_node(reconnect_seconds: float) -> Iterator[Client]:
    try:
        with Client(reconnect_seconds=reconnect_seconds) as client:
            yield client
    except ConnectionFailed as error:
        raise NodeLost(_this_node(), str(error)) from None


def _run_task[R, T](function: Callable[[Capsule, T], R], item: T, reconnect_seconds: float, options: StartOptions) -> R:
    """Call `function` with a new capsule on this node, then delete the capsule."""
    with _client_of_this_node(reconnect_seconds) as client:
        client.pull_image(options.get("image", "host"), if_missing=True)
        capsule = client.start(**options)
        try:
            return function(capsule, item)
        finally:
            with contextlib.suppress(CapsuleError):
                capsule.delete()


def _run_stack[R, T](function: Callable[[Stack, T], R], item: T, reconnect_seconds: float, task: ShippedTask) -> R:
    """Call `function` with a new copy of a stack on this node, then remove that."""
    project = task.load(ray.get)
    with _client_of_this_node(reconnect_seconds) as client, Stack(client, project, copy=True) as stack:
        return function(stack, item)


class Cluster:
    """Places capsules on the nodes of a Ray cluster. Call `ray.init` first.

    A capsule reserves its `limits.cpus`, or else one CPU, and its `limits.memory_bytes` of a node.
    """

    def __init__(self, *, reconnect_seconds: float = 15) -> None:
        self._reconnect_seconds = reconnect_seconds
        # Nodes whose daemon went away. Clear it to use them again.
        self.lost: set[str] = set()

    def _placement(self, limits: Limits | None) -> dict[str, Any]:
        """Return Ray's options for reserving a capsule's share of a node, or raise if no live node is large enough."""
        limits = limits or Limits()
        cpus = limits.cpus or 1
        memory = limits.memory_bytes or 0
        known = ray.nodes()  # type: ignore[no-untyped-call]
        nodes = [node["Resources"] for node in known if node["Alive"] and node["NodeID"] not in self.lost]
        if not any(node.get("CPU", 0) >= cpus and node.get("memory", 0) >= memory for node in nodes):
            raise CapsuleError(f"no live node has {cpus} CPUs and {memory} bytes of memory; {len(self.lost)} are lost")
        avoiding = {"ray.io/node-id": f"!in({','.join(sorted(self.lost))})"} if self.lost else None
        return {"num_cpus": cpus, "memory": memory or None, "label_selector": avoiding, "scheduling_strategy": "SPREAD"}

    def start(self, **options: Unpack[StartOptions]) -> PlacedCapsule:
        """Start a capsule on some node, waiting until one has room. The capsule ends with its handle at the latest."""
        options["ends_with_client"] = True
        while True:
            gateway: Any = (
                ray.remote(_Gateway)
                .options(max_concurrency=MOST_CALLS, **self._placement(options.get("limits")))
                .remote()
            )
            try:
                return PlacedCapsule(gateway, self._reconnect_seconds, options)
            except BaseException as error:
                ray.kill(gateway)
                if not isinstance(error, NodeLost):
                    raise
                self.lost.add(error.node)

    def map[R, T](
        self,
        function: Callable[[Capsule, T], R],
        items: Iterable[T],
        *,
        retries: int = 0,
        **options: Unpack[StartOptions],
    ) -> list[R | Exception]:
        """Call `function(capsule, item)` for each item, in a new capsule, on its node.

        Gives each item's result or exception, in order. One whose node is lost is tried up to `retries` times more.
        """
        options["ends_with_client"] = True
        return self._map(_run_task, function, list(items), retries, options, options.get("limits"))

    def map_stacks[R, T](
        self,
        function: Callable[[Stack, T], R],
        items: Iterable[T],
        folder: Path,
        *files: str,
        variables: Mapping[str, str] | None = None,
        retries: int = 0,
    ) -> list[R | Exception]:
        """Call `function(stack, item)` for each item, as `map` does, with a new copy of a stack on one node.

        `folder` is sent to each node that needs it, where its images are built or pulled once. `files` are compose
        files within it; by default, the usual one. A stack reserves the sum of its services' limits, or else one CPU.
        """
        task = ship(folder, files, variables or {}, ray.put)
        return self._map(_run_stack, function, list(items), retries, task, task.limits)

    def _map[R](
        self,
        run: Any,
        function: Callable[..., R],
        work: list[Any],
        retries: int,
        options: object,
        limits: Limits | None,
    ) -> list[R | Exception]:
        results = dict[int, R | Exception]()
        task: Any = ray.remote(run)
        running: dict[Any, tuple[int, int]] = {}

        def submit(index: int, tries: int) -> None:
            placed = task.options(max_retries=0, **placement)
            running[placed.remote(function, work[index], self._reconnect_seconds, options)] = index, tries

        placement = self._placement(limits)
        for index in range(len(work)):
            submit(index, retries)
        with progress_bar("capsules", in_bytes=False) as bar:
            bar.expect(lambda: len(work))
            try:
                while running:
                    (done,), _ = ray.wait(list(running))
                    index, tries = running.pop(done)
                    results[index] = outcome = _outcome(done)
                    with contextlib.suppress(CapsuleError):
                        if isinstance(outcome, NodeLost):
                            self.lost |= {outcome.node} - {"unknown"}
                            placement = self._placement(limits)
                            if tries:
                                submit(index, tries - 1)
                                continue
                    bar.advance(1)
            finally:
                for unfinished in running:
                    ray.cancel(unfinished)
        return [results[index] for index in range(len(work))]


def _outcome(reference: Any) -> Any:
    """Return a task's result or its exception."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        return error.cause
    except RayError as error:
        return NodeLost("unknown", str(error))
