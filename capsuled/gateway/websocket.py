"""Carrying a WebSocket, with the secrets taken out of what the server sends."""

import trio
from wsproto import ConnectionType, events
from wsproto.connection import Connection

from .filling import Filler, Scrubber

CHUNK = 256 * 1024


def _scrubbed(event: events.Event, messages: Scrubber, controls: Scrubber) -> events.Event:
    match event:
        case events.TextMessage():
            data = messages.feed(event.data.encode(), is_last=event.message_finished)
            return events.TextMessage(data.decode(errors="replace"), message_finished=event.message_finished)
        case events.BytesMessage():
            data = messages.feed(bytes(event.data), is_last=event.message_finished)
            return events.BytesMessage(data, message_finished=event.message_finished)
        case events.Ping() | events.Pong():
            return type(event)(controls.whole(bytes(event.payload)))
        case events.CloseConnection(reason=str(reason)) if reason:
            return events.CloseConnection(event.code, controls.whole(reason.encode()).decode(errors="replace"))
    return event


async def carry_websocket(
    client: trio.abc.Stream, server: trio.abc.Stream, early: tuple[bytes, bytes], filler: Filler
) -> None:
    """Pass frames on until one side closes. `early` is what the client and the server have sent already."""

    async def pass_outward() -> None:
        sent = early[0] or await client.receive_some(CHUNK)
        while sent:
            await server.send_all(sent)
            sent = await client.receive_some(CHUNK)
        nursery.cancel_scope.cancel()

    reader, writer = Connection(ConnectionType.CLIENT), Connection(ConnectionType.SERVER)
    messages, controls = filler.scrubber(), filler.scrubber()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_outward)
        data = early[1] or await server.receive_some(CHUNK)
        while data:
            reader.receive_data(bytes(data))
            for event in reader.events():
                await client.send_all(writer.send(_scrubbed(event, messages, controls)))
            data = await server.receive_some(CHUNK)
        nursery.cancel_scope.cancel()
