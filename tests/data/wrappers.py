"""Prefetchers as people write them."""

import queue
import threading
from collections import deque
from itertools import islice


def ahead(batches, depth=1):
    waiting = deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.popleft()
    yield from waiting


class Again:
    """Can be iterated for each epoch."""

    def __init__(self, loader, depth=3):
        self.loader, self.depth = loader, depth

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return ahead(self.loader, self.depth)


class Eager:
    """Reads as it is built."""

    def __init__(self, loader, depth=2):
        self.batches = iter(loader)
        self.waiting = deque(islice(self.batches, depth))

    def __iter__(self):
        return self

    def __next__(self):
        self.waiting.extend(islice(self.batches, 1))
        if not self.waiting:
            raise StopIteration
        return self.waiting.popleft()


def threaded(loader, depth=2):
    ready, stop = queue.Queue(), threading.Event()
    room = threading.Semaphore(depth)

    def fill():
        try:
            for batch in loader:
                ready.put([batch])
                room.acquire()
                if stop.is_set():
                    return
        finally:
            ready.put(None)

    thread = threading.Thread(target=fill, daemon=True)
    thread.start()
    try:
        while found := ready.get():
            room.release()
            yield found[0]
    finally:
        stop.set()
        room.release()
        thread.join()
