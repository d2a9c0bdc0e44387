"""The init's side of its link: one daemon at a time, and what it keeps for the next."""

import os
import socket
import time
from typing import NoReturn

from ...link.packets import VERSION, Json
from ...linux.descriptors import close_all
from ..identity import Identities
from ..serving import Handler, Link, Request
from .attachments import Attachments
from .jobs import Jobs
from .loop import Loop
from .spawner import Spawner

COLD_SECONDS = 0.02


class Init:
    def __init__(self, identities: Identities, oom_score: int) -> None:
        self._loop = Loop()
        self._spawner = Spawner(identities, oom_score)
        self._jobs = Jobs(self._loop, self._spawner, self._announce)
        self._attachments = Attachments(self._spawner, self._jobs.masks)
        self._held: dict[str, list[int]] = {}
        self._claimed = False
        self._rehearsed = float("inf")
        self._handlers: dict[str, Handler] = {
            "claim": self._claim,
            "prepare": self._prepare,
            "variables": lambda request: request.reply(self._spawner.variables),
            "proxy": self._set_proxy,
            "hold": self._hold,
            "drop": self._drop,
            **self._jobs.handlers,
            **self._attachments.handlers,
            **self._spawner.sockets.handlers,
        }

    def serve(self, link: Link, listener: socket.socket) -> NoReturn:
        # A later daemon learns our pid from the credentials of whoever last called `listen`.
        listener.listen()
        self._listener = listener
        self._greet(link)
        self._loop.run()

    def _announce(self, event: Json) -> None:
        self._link.send(event)

    def _greet(self, link: Link) -> None:
        self._link = link
        link.send({"op": "hello", "version": VERSION})
        for key, fds in self._held.items():
            link.send({"op": "held", "key": key}, fds=fds)
        self._jobs.replay(link)
        link.send({"op": "ready"})
        self._loop.watch(link.socket.fileno(), self._receive)

    def _receive(self) -> None:
        if request := self._link.receive():
            request.serve(self._handlers[request["op"]])
            return
        if not self._claimed:
            os._exit(0)
        self._jobs.resume()
        # The next daemon is let in only now, when all that the last one sent has been carried out.
        self._loop.forget(self._link.socket.fileno())
        self._link.socket.close()
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        self._loop.forget(self._listener.fileno())
        self._greet(Link(self._listener.accept()[0].detach()))

    def _prepare(self, request: Request) -> None:
        account = self._spawner.identities.find(request["user"])
        self._spawner.user = request["user"]
        if request["directory"]:
            self._attachments.make_for_default_user(request["directory"])
        if request["warm"]:
            self._jobs.rehearse(request.link, look_around=True)
            self._rehearsed = time.monotonic()
        request.reply([account.uid, account.gid])

    def _claim(self, request: Request) -> None:
        """Become a capsule, and from now on outlive the daemon."""
        self._spawner.directory = request["directory"]
        self._spawner.variables = request["variables"]
        self._claimed = True
        if time.monotonic() - self._rehearsed > COLD_SECONDS:
            # The CPU's caches have forgotten us, and the first command is still on its way.
            self._jobs.rehearse(request.link, look_around=False)

    def _set_proxy(self, request: Request) -> None:
        """These win over the capsule's own variables, but its own list of direct hosts is added to."""
        own = self._spawner.variables
        self._spawner.proxy = request["variables"]
        direct = own.get("no_proxy") or own.get("NO_PROXY")
        for name in self._spawner.proxy.keys() & {"no_proxy", "NO_PROXY"} if direct else ():
            self._spawner.proxy[name] += f",{direct}"
        request.reply()

    def _hold(self, request: Request) -> None:
        close_all(self._held.get(request["key"], ()))
        self._held[request["key"]] = request.fds

    def _drop(self, request: Request) -> None:
        close_all(self._held.pop(request["key"], ()))
