"""The init's server. It serves one daemon at a time, and keeps what the next one will need.

It runs as the capsule's root, inside the capsule.
"""

import os
import socket
import time
from typing import NoReturn

from ...link import init_messages as ops
from ...link.events import WorkerEvent
from ...link.ops import NoFields
from ...link.packets import VERSION
from ...linux.descriptors import close_all
from ..identity import Identities
from ..serving import Handlers, Link, Request
from .attachments import Attachments
from .jobs import Jobs
from .loop import Loop
from .shells import dump_shells, load_shells
from .sockets import Sockets
from .spawner import Spawner

COLD_SECONDS = 0.02
JAVA_OPTIONS = "JAVA_TOOL_OPTIONS"


class Init:
    """Holds all of a capsule's live state, and the table of the requests that act on it."""

    def __init__(self, identities: Identities, oom_score: int) -> None:
        # Each part adds its handlers as it is made: every function that an init runs costs it a page or two.
        self._handlers = handlers = Handlers()
        self._loop = Loop()
        self._spawner = Spawner(identities, oom_score, Sockets(handlers))
        self._jobs = Jobs(self._loop, self._spawner, self._announce, handlers)
        self._attachments = Attachments(self._spawner, self._jobs.masks, handlers)
        self._held: dict[str, list[int]] = {}
        self._claimed = False
        self._rehearsed = float("inf")
        handlers.add(ops.PREPARE, self._prepare)
        handlers.add(ops.CLAIM, self._claim)
        handlers.add(ops.GET_VARIABLES, lambda request: request.reply(self._spawner.variables))
        handlers.add(ops.SET_NETWORK_VARIABLES, self._set_network_variables)
        handlers.add(ops.SET_HOSTS, self._spawner.scratch.set_hosts)
        handlers.add(ops.SET_ULIMITS, self._spawner.set_ulimits)
        handlers.add(ops.PROVIDE_FILE, self._spawner.scratch.provide)
        handlers.add(ops.GET_SHELLS, self._get_shells)
        handlers.add(ops.SET_SHELLS, self._set_shells)
        handlers.add(ops.HOLD, self._hold)
        handlers.add(ops.DROP, self._drop)

    def serve(self, link: Link, listener: socket.socket) -> NoReturn:
        """Serve the daemon on `link`, and then each later one that connects to `listener`."""
        # A later daemon learns our pid from the credentials of whoever last called `listen`.
        listener.listen()
        self._listener = listener
        self._greet(link)
        self._loop.run()

    def _announce(self, event: WorkerEvent) -> None:
        """Send an event to whichever daemon is connected now."""
        self._link.send(event)

    def _greet(self, link: Link) -> None:
        """Tell a daemon what this init can do and what it holds, and start reading its requests."""
        self._link = link
        link.send({"op": "hello", "version": VERSION, "ops": list(self._handlers.by_name)})
        for key, fds in self._held.items():
            link.send({"op": "held", "key": key}, fds=fds)
        self._jobs.replay(link)
        link.send({"op": "ready"})
        self._loop.watch(link.socket.fileno(), self._receive)

    def _receive(self) -> None:
        """Serve one request or, if the daemon has gone, start waiting for the next daemon."""
        if request := self._link.receive():
            request.serve(self._handlers.find(request.op))
            return
        if not self._claimed:
            os._exit(0)
        if not self._jobs.stays_paused:
            self._jobs.resume()
        # The next daemon is let in only now, when all that the last one sent has been carried out.
        self._loop.forget(self._link.socket.fileno())
        self._link.socket.close()
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        self._loop.forget(self._listener.fileno())
        self._greet(Link(self._listener.accept()[0].detach()))

    def _prepare(self, request: Request[ops.PrepareUser, tuple[int, int]]) -> None:
        """Set the default user, and reply with its uid and gid."""
        account = self._spawner.identities.find(request.fields["user"])
        self._spawner.user = request.fields["user"]
        if request.fields["directory"]:
            self._attachments.make_for_default_user(request.fields["directory"])
        if request.fields["warm"]:
            self._jobs.rehearse(request.link, look_around=True)
            self._rehearsed = time.monotonic()
        request.reply((account.uid, account.gid))

    def _claim(self, request: Request[ops.Claim, None]) -> None:
        """Turn this sandbox into a capsule, which from now on outlives the daemon."""
        self._spawner.directory = request.fields["directory"]
        self._spawner.variables = request.fields["variables"]
        self._claimed = True
        if time.monotonic() - self._rehearsed > COLD_SECONDS:
            # After an idle time the CPU's caches are cold. Warming them saves 7% of a start with its first command.
            self._jobs.rehearse(request.link, look_around=False)

    def _set_network_variables(self, request: Request[ops.NetworkVariables, None]) -> None:
        """Set the network's variables. They win over the capsule's own, except that its options for Java are kept."""
        self._spawner.network_variables = variables = request.fields["variables"]
        if JAVA_OPTIONS in variables and (own := self._spawner.variables.get(JAVA_OPTIONS)):
            variables[JAVA_OPTIONS] = f"{own} {variables[JAVA_OPTIONS]}"
        request.reply()

    def _get_shells(self, request: Request[NoFields, None]) -> None:
        request.reply(data=dump_shells(self._spawner.shells))

    def _set_shells(self, request: Request[NoFields, None]) -> None:
        self._spawner.shells = load_shells(request.data)
        request.reply()

    def _hold(self, request: Request[ops.ByKey, None]) -> None:
        """Keep the request's descriptors for the next daemon, in place of any under the same key."""
        close_all(self._held.get(request.fields["key"], ()))
        self._held[request.fields["key"]] = request.fds

    def _drop(self, request: Request[ops.ByKey, None]) -> None:
        """Close the descriptors that are held under a key."""
        close_all(self._held.pop(request.fields["key"], ()))
