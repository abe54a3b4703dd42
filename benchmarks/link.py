"""A slow link to a server on loopback, which can also be cut. It runs in a process of its own."""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import time

from tests.servers import free_port


@contextlib.contextmanager
def link_to(server, bytes_per_second=float("inf")):
    """Gives the server as seen through the link, and an event that cuts the link while set."""
    context, port = multiprocessing.get_context("spawn"), free_port()
    ready, cut = context.Event(), context.Event()
    process = context.Process(target=_serve, args=(port, server.port, bytes_per_second, ready, cut))
    process.start()
    try:
        ready.wait()
        yield dataclasses.replace(server, port=port), cut
    finally:
        process.kill()
        process.join()


def _serve(port, upstream, rate, ready, cut):
    free_at = 0.0

    async def relay(reader, writer):
        nonlocal free_at
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while (data := await reader.read(1 << 20)) and not cut.is_set():
                free_at = max(free_at, time.monotonic() - 0.01) + len(data) / rate
                await asyncio.sleep(free_at - time.monotonic())
                writer.write(data)
                await writer.drain()

    async def connected(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", upstream)
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    async def main():
        async with await asyncio.start_server(
            connected, "127.0.0.1", port, limit=1 << 20
        ) as server:
            ready.set()
            await server.serve_forever()

    asyncio.run(main())
