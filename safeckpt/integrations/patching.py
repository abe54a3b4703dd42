"""Standing in for a framework's member for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own or name not in vars(owner):
            setattr(owner, name, before)
        else:  # a bound method would tie the owner to itself
            delattr(owner, name)
