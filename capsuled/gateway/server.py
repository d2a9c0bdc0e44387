"""The gateway's main loop. It ends with the daemon's link."""

import encodings.idna  # noqa: F401 - `ssl` imports it on first use
import os
import resource

import trio

from ..link import network_messages as ops
from ..linux.process import Title
from ..workers.serving import Handlers, Link, Request
from . import carrying, queries
from .confinement import confine
from .filling import Filler


def _from_hex(value: str | None) -> bytes | None:
    return None if value is None else bytes.fromhex(value)


class GatewayServer:
    """Serves the daemon's requests. The first one confines it, and no other is known before that."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._fillers: set[Filler] = set()
        self.handlers = Handlers()
        self.handlers.add(ops.CONFINE, self._confine)

    def _confine(self, request: Request[ops.Confine, None]) -> None:
        self._verifying = carrying.client_context(request.fields["trusted"])
        queries.load_record_types()
        confine(request.fields["uid"])
        self.handlers = handlers = Handlers()
        handlers.add(ops.READ_QUESTION, lambda request: request.reply(queries.read_question(request.data)))
        handlers.add(ops.WRITE_ANSWER, self._write_answer)
        handlers.add(ops.CARRY, self._start_carrying)
        handlers.add(ops.REPLACE_SECRET, self._replace_secret)
        request.reply()

    def _write_answer(self, request: Request[ops.WriteAnswer, None]) -> None:
        fields = request.fields
        request.reply(data=queries.write_answer(request.data, fields["addresses"], over_tcp=fields["over_tcp"]))

    def _start_carrying(self, request: Request[ops.Carry, str | None]) -> None:
        filler = Filler()
        for placeholder, value in request.fields["secrets"].items():
            filler.set(placeholder.encode(), _from_hex(value))
        self._fillers.add(filler)
        self._nursery.start_soon(self._carry, request, filler)

    async def _carry(self, request: Request[ops.Carry, str | None], filler: Filler) -> None:
        try:
            problem = await carrying.carry(request.fds, request.fields, filler, self._verifying)
        except Exception as error:
            # Its text could quote a secret.
            kinds = error.exceptions if isinstance(error, ExceptionGroup) else [error]
            problem = f"the gateway failed with {type(kinds[0]).__name__}"
        self._fillers.remove(filler)
        request.reply(problem)

    def _replace_secret(self, request: Request[ops.ReplaceSecret, None]) -> None:
        placeholder = request.fields["placeholder"].encode()
        for filler in self._fillers:
            if placeholder in filler.values:
                filler.set(placeholder, _from_hex(request.fields["value"]))
        request.reply()


async def _serve(link: Link) -> None:
    async with trio.open_nursery() as nursery:
        server = GatewayServer(nursery)
        while True:
            await trio.lowlevel.wait_readable(link.socket)
            if (request := link.receive()) is None:
                os._exit(0)
            request.serve(server.handlers.find(request.op))


def main(fd: int) -> None:
    """Serve the link on this descriptor."""
    Title().set("capsuled-gate")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    trio.run(_serve, Link(fd))
