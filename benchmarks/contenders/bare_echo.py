"""A limit: a WebSocket round trip to another process that does nothing but send it back."""

import multiprocessing
import socket
import statistics
import time

import uvloop
from aiohttp import web
from websockets.client import ClientProtocol
from websockets.uri import parse_uri
from work import WINDOW_SECONDS, Work, main, report

MESSAGE = bytes(64)
WARM_UP_TRIPS = 2000


def serve(listener: socket.socket) -> None:
    async def echo(request):
        channel = web.WebSocketResponse(compress=False)
        await channel.prepare(request)
        async for message in channel:
            await channel.send_bytes(message.data)
        return channel

    app = web.Application()
    app.router.add_get("/", echo)
    web.run_app(app, sock=listener, loop=uvloop.new_event_loop(), print=None)


def play(work: Work) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.get_context("fork").Process(target=serve, args=[listener], daemon=True).start()
    link = socket.create_connection(listener.getsockname())
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    protocol = ClientProtocol(parse_uri("ws://127.0.0.1/"))

    def exchange() -> None:
        link.sendall(b"".join(protocol.data_to_send()))
        while not protocol.events_received():
            protocol.receive_data(link.recv(65536))

    protocol.send_request(protocol.connect())
    exchange()
    trips, total = [], 0.0
    while total < WINDOW_SECONDS / 2:
        start = time.perf_counter()
        protocol.send_binary(MESSAGE)
        exchange()
        trips.append(time.perf_counter() - start)
        total += trips[-1] * (len(trips) > WARM_UP_TRIPS)
    report(median_us=1e6 * statistics.median(trips[WARM_UP_TRIPS:]))


if __name__ == "__main__":
    main(play)
