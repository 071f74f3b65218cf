"""A loopback server that counts its traffic, and adds a network's delay to each request.

It shares the machine with the clients that are measured, so it does as little work as it can.
"""

import asyncio
import contextlib
import multiprocessing
import re
from functools import partial
from pathlib import Path

DELAY = 0.020
LOOPBACK = "127.0.0.1"


class _Files(asyncio.Protocol):
    """Serves a folder over HTTP, with ranges and ETags."""

    def __init__(self, folder, traffic):
        self.folder, self.traffic, self.received = folder, traffic, b""

    def connection_made(self, transport):
        self.client = transport

    def data_received(self, data):
        *requests, self.received = (self.received + data).split(b"\r\n\r\n")
        for request in requests:
            self.traffic[0] += 1
            asyncio.get_running_loop().call_later(DELAY, self.answer, request.decode())

    def answer(self, request):
        method, target, _ = request.split(" ", 2)
        status, headers, body = "404 Not Found", "", b""
        with contextlib.suppress(OSError), open(f"{self.folder}{target.replace('..', '')}", "rb", 0) as file:
            status, start, end = "200 OK", 0, (size := file.seek(0, 2))
            headers = f'ETag: "{size}"\r\n'  # the files do not change
            if asked := re.search(r"range: bytes=(\d+)-(\d+)", request.lower()):
                status, start, end = "206 Partial Content", int(asked[1]), min(int(asked[2]) + 1, size)
                headers += f"Content-Range: bytes {start}-{end - 1}/{size}\r\n"
            file.seek(start)
            body = file.read(end - start)
        head = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode()
        reply = head if method == "HEAD" else head + body
        self.traffic[1] += len(reply)
        self.client.write(reply)


class _Replies(asyncio.Protocol):
    """Passes another server's replies back to a client."""

    def __init__(self, client, traffic):
        self.client, self.traffic = client, traffic

    def data_received(self, data):
        self.traffic[1] += len(data)
        self.client.write(data)

    def connection_lost(self, error):
        self.client.close()


class _Relay(_Files):
    """Passes requests, which have no bodies, on to another server's port."""

    def __init__(self, port, traffic):
        super().__init__(None, traffic)
        self.port = port

    def connection_made(self, transport):
        loop, replies = asyncio.get_running_loop(), partial(_Replies, transport, self.traffic)
        self.server = loop.create_task(loop.create_connection(replies, LOOPBACK, self.port))

    def answer(self, request):
        self.server.add_done_callback(lambda server: server.result()[0].write(f"{request}\r\n\r\n".encode()))

    def connection_lost(self, error):
        self.server.add_done_callback(lambda server: server.result()[0].close())


def _serve(source, ports, traffic):
    async def serve():
        protocol = partial(_Files if isinstance(source, Path) else _Relay, source, traffic)
        server = await asyncio.get_running_loop().create_server(protocol, LOOPBACK, 0, backlog=1024)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def slow_server(source):
    """Serve a folder, or relay to a port, in a new process. Yields its port and its [requests, bytes sent] so far."""
    context = multiprocessing.get_context("spawn")
    ports, traffic = context.Queue(), context.RawArray("q", 2)
    process = context.Process(target=_serve, args=(source, ports, traffic))
    process.start()
    try:
        yield ports.get(timeout=60), traffic
    finally:
        process.kill()
        process.join()
