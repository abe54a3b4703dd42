"""Bytes to write to a store."""

import random

MIB = 1 << 20
#: S3 takes no smaller part.
SMALL_PART = 5 * MIB


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def sized(data, piece=MIB - 3):
    """The ``size`` and ``content`` arguments of a write."""
    view = memoryview(data)
    return len(data), lambda: (view[at : at + piece] for at in range(0, len(data), piece))


def failing(data, error):
    """The same for a content that fails after its last piece."""
    size, content = sized(data)

    def pieces():
        yield from content()
        raise error

    return size, pieces
