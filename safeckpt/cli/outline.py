"""A checkpoint's values with the tensors left in storage, and their paths."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from safeckpt.format.manifest import byte_size
from safeckpt.format.stored import Array, View
from safeckpt.format.tree import TreeDecoder, references

Path = tuple[Any, ...]
#: Stands in a path for what a checkpoint stores beside an object's state.
NOTES = "~"

_PLAIN = (int, float, complex, str, type(None))


@dataclass(eq=False)
class Unread:
    """A tensor, an array, long bytes or a packed container."""

    view: View
    node: Any

    @property
    def arrays(self) -> list[Array]:
        """The dense arrays that it is stored as."""
        return [self.view.array(name) for name in references(self.node)]

    @property
    def size(self) -> int:
        return sum(byte_size(*array) for array in self.arrays)


class Outliner(TreeDecoder):
    def __init__(self, view: View, small: Callable[[Any], Any]) -> None:
        """``small`` decodes the other values of torch and numpy, which the manifest holds."""
        super().__init__(view.stored.location)
        self._view, self._small = view, small

    def other(self, tag: str, content: Any) -> Any:
        node = {tag: content}
        return Unread(self._view, node) if references(node) else self._small(node)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything inside, by its keys. A list of numbers or strings counts as one value."""
    inside: Mapping[Any, Any] = {}
    if isinstance(value, Mapping):
        inside = value
    elif isinstance(value, Namespace | SimpleNamespace):
        inside = vars(value)
    elif isinstance(value, list | tuple | deque) and not all(isinstance(v, _PLAIN) for v in value):
        inside = dict(enumerate(value))
    if not inside:
        yield path, value
    for key, item in inside.items():
        yield from leaves(item, (*path, key))


def label(path: Path) -> str:
    return "/".join(map(str, path)) or "(the value)"
