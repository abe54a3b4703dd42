"""Lets a loader's workers end at once when the garbage collector frees their iterator."""

import weakref

_QUEUES: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def keep_queues_open(iterator: object) -> None:
    """Queues that are garbage too close first, and torch then waits 5 s for each worker.

    A registered loader ends that way, since it and the manager's objects refer to each other.
    """
    _QUEUES[iterator] = getattr(iterator, "_index_queues", None)
