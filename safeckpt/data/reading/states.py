"""The two protocols of what a loader reads: ``state_dict`` and iteration."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

from safeckpt.data.seeds import reach

#: In the cursor of every pass but those that release 0.1.0 began, which finish under its rules.
RULES = {"rules": 2}


def is_of_first_release(cursor: dict[str, Any] | None) -> bool:
    return cursor is not None and "rules" not in cursor


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def has_whole_state(dataset: object) -> bool:
    """The state of a shuffled Hugging Face dataset leaves out what is in the buffer."""
    kinds = (type(found.value).__name__ for found in reach.reachable(dataset))
    return is_stateful(dataset) and "BufferShuffledExamplesIterable" not in kinds


def only_next(iterator: Iterator[Any]) -> Iterator[Any]:
    """Safe for ``for`` and ``islice``, which call ``iter()`` again and so rewind some iterators."""
    return map(next, repeat(iterator))


def rewinds(iterator: object) -> bool:
    """Whether its ``__iter__`` does more than return it."""
    code = getattr(getattr(type(iterator), "__iter__", None), "__code__", None)
    return code is not None and code.co_code != (lambda self: self).__code__.co_code
