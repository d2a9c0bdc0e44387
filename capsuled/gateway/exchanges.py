"""Passing HTTP/1.1 requests and their answers between a capsule and one server."""

import http
import math

import h11
import trio

from ..link.network_messages import Carry
from .decoding import Decoder, decoder_for
from .filling import Filler, Scrubber
from .requests import Headers, Rewriter, values, without
from .websocket import CHUNK, carry_websocket

LONGEST_HEAD = 256 * 1024
# After this long with nothing more from the server, an unfinished word is passed on.
PAUSE_SECONDS = 0.25


class Peer:
    """One side's HTTP state and its stream."""

    def __init__(self, stream: trio.abc.Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, LONGEST_HEAD)
        self._unsent: list[bytes] = []

    async def next(self, before_waiting: Peer) -> object:
        """Return the next event. What has been put to the other peer is sent before any wait, so nothing is delayed."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await before_waiting.flush()
            await self.receive()
        return event

    async def receive(self) -> bool:
        """Wait for more bytes, and say whether there were any."""
        self.http.receive_data(data := bytes(await self.stream.receive_some(CHUNK)))
        return bool(data)

    def put(self, event: h11.Event) -> None:
        self._unsent += self.http.send_with_data_passthrough(event) or ()

    async def flush(self) -> None:
        if self._unsent:
            data, self._unsent = b"".join(self._unsent), []
            await self.stream.send_all(data)


def _scrubbed(headers: Headers, scrubber: Scrubber) -> Headers:
    return [(scrubber.whole(name), scrubber.whole(value)) for name, value in headers]


class Exchanges:
    """The requests of one connection."""

    def __init__(self, client: trio.abc.Stream, server: trio.abc.Stream, fields: Carry, filler: Filler) -> None:
        self._client = Peer(client, h11.SERVER)
        self._server = Peer(server, h11.CLIENT)
        self._filler = filler
        self._rewrite = Rewriter(fields, filler)
        self._method = b""
        self._is_reused = False
        # Whether the client sends its body only once the server has asked for it.
        self._waits_for_leave = False

    @property
    def is_cut_short(self) -> bool:
        """Whether the client has only a part of an answer."""
        return self._client.http.our_state is h11.SEND_BODY

    async def serve(self) -> None:
        """Carry one exchange after another, until either side closes."""
        client, server = self._client.http, self._server.http
        while True:
            is_sent = trio.Event()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._pass_request, is_sent, nursery.cancel_scope)
                # A server may answer before it has read all.
                if await self._pass_answer() and self._method and not self._waits_for_leave:
                    await is_sent.wait()
                nursery.cancel_scope.cancel()
            if client.our_state is h11.SWITCHED_PROTOCOL:
                early = client.trailing_data[0], server.trailing_data[0]
                await carry_websocket(self._client.stream, self._server.stream, early, self._filler)
            if {*client.states.values(), *server.states.values()} != {h11.DONE}:
                return
            client.start_next_cycle()
            server.start_next_cycle()
            self._is_reused = True
            self._method = b""

    async def refuse(self, problem: str) -> None:
        """Tell the client what went wrong, unless an answer has begun."""
        client = self._client
        if client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = f"capsuled: {problem}\n".encode()
            headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
            status = http.HTTPStatus.BAD_GATEWAY
            client.put(h11.Response(status_code=status, reason=status.phrase, headers=headers))
            await client.flush()
            await client.stream.send_all(body)
            # Closing with a request unread would reset the connection, and lose the answer.
            with trio.move_on_after(1):
                while await client.stream.receive_some(CHUNK):
                    pass

    async def _pass_request(self, is_sent: trio.Event, exchange: trio.CancelScope) -> None:
        """Pass on one request, and then end the exchange if the client leaves."""
        client, server = self._client, self._server
        if isinstance(request := await client.next(server), h11.Request):
            self._method = request.method
            self._waits_for_leave = client.http.they_are_waiting_for_100_continue
            server.put(self._rewrite(request))
            while isinstance(event := await client.next(server), h11.Data | h11.EndOfMessage):
                self._waits_for_leave = False
                server.put(event)
                if isinstance(event, h11.EndOfMessage):
                    break
            await server.flush()
            is_sent.set()
            if await client.receive():
                return
            if isinstance(server.stream, trio.abc.HalfCloseableStream):
                # Without TLS, a client may close its half and still wait for the answer.
                await server.stream.send_eof()
                return
        exchange.cancel()

    async def _pass_answer(self) -> bool:
        """Pass on one answer, and say whether there was one."""
        client, server = self._client, self._server
        if not server.http.trailing_data[0] and not await server.receive() and self._is_reused:
            # A client knows to try again when a connection that it has used before is closed.
            return False
        while isinstance(head := await server.next(client), h11.InformationalResponse):
            scrubber = self._filler.scrubber()
            headers = _scrubbed(head.headers.raw_items(), scrubber)
            reason = scrubber.whole(head.reason)
            client.put(h11.InformationalResponse(status_code=head.status_code, reason=reason, headers=headers))
        if isinstance(head, h11.Response):
            await self._pass_final_answer(head)
        await client.flush()
        return isinstance(head, h11.Response)

    async def _pass_final_answer(self, head: h11.Response) -> None:
        scrubber = self._filler.scrubber()
        headers = head.headers.raw_items()
        has_body = self._method != b"HEAD" and head.status_code not in (204, 304)
        unframed = without(headers, b"content-length", b"transfer-encoding")
        if head.http_version < b"1.1" or (has_body and unframed == headers):
            closing = [(b"Connection", b"close")]
            headers, unframed = ([*without(each, b"connection"), *closing] for each in (headers, unframed))
        codings = values(headers, b"content-encoding")
        # A proxy's page about an error may quote the request, with the proxy's own login.
        is_searched = has_body and (self._filler.values or (head.status_code >= 400 and not codings))
        decode = decoder_for(codings if is_searched else [])
        # A placeholder need not be as long as its value, so such a body goes on in chunks.
        headers = _scrubbed(without(unframed, b"content-encoding") if is_searched else headers, scrubber)
        reason = scrubber.whole(head.reason)
        self._client.put(h11.Response(status_code=head.status_code, reason=reason, headers=headers))
        trailers = await self._pass_body(decode, scrubber if is_searched else Scrubber({}))
        takes_trailers = self._client.http.their_http_version == b"1.1"
        self._client.put(h11.EndOfMessage(headers=_scrubbed(trailers, scrubber) * takes_trailers))

    async def _pass_body(self, decode: Decoder, scrubber: Scrubber) -> Headers:
        """Pass on an answer's body, and return its trailers."""
        client, server = self._client, self._server
        while not isinstance(event := server.http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                for count, piece in enumerate(decode(bytes(event.data))):
                    if count:
                        await client.flush()
                    self._put_body(scrubber.feed(piece))
                continue
            await client.flush()
            with trio.move_on_after(PAUSE_SECONDS if scrubber.kept else math.inf) as pause:
                await server.receive()
            if pause.cancelled_caught:
                self._put_body(scrubber.release())
        if not decode.is_whole:
            raise h11.RemoteProtocolError("the compressed body was cut short")
        self._put_body(scrubber.whole(b""))
        return event.headers.raw_items()

    def _put_body(self, data: bytes) -> None:
        # An empty chunk would mean the end.
        if data:
            self._client.put(h11.Data(data=data))
