"""What is in a checkpoint or a file, ours or foreign, for the commands that read tensors."""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import safetensors.torch
import torch

from safeckpt.cli.outline import Outliner, Unread
from safeckpt.cli.sources import Place
from safeckpt.errors import MismatchError, UnsupportedTypeError
from safeckpt.format.dcp import read_whole
from safeckpt.format.decode import StateDecoder
from safeckpt.format.folders import read_folder
from safeckpt.format.foreign import Trust, read_foreign
from safeckpt.format.lookalikes import part_of_a_checkpoint
from safeckpt.format.single import VALUE, StoredFile
from safeckpt.format.stored import Stored, View
from safeckpt.format.values import decoder_for
from safeckpt.state.modules.fit import below
from safeckpt.state.selection import prefixes_of
from safeckpt.storage.local import LocalStore
from safeckpt.weights.keys import find_weights, mappings, unwrapped

T = TypeVar("T")


@dataclass
class Contents:
    location: str
    #: A file's value, or a checkpoint's objects by name. Our tensors are still ``Unread``.
    tree: Any
    stored: Stored | None = None
    #: Plain safetensors, which names a tied tensor only once.
    drops_ties: bool = False

    @classmethod
    def of(cls, stored: Stored) -> "Contents":
        view = View(stored)
        tree = {name: outline(view, item.state) for name, item in view.objects.items()}
        return cls(stored.location, tree[VALUE] if isinstance(stored, StoredFile) else tree, stored)

    @property
    def checkpoint(self) -> Stored | None:
        """The checkpoint, unless this is a single file."""
        return None if isinstance(self.stored, StoredFile) else self.stored

    def part(self, name: str | None, *, any_name: bool = False) -> Any:
        """One object; by default, the model's weights.

        A file of nothing but tensors passes for "model", or with ``any_name`` for any object.
        """
        return self._object(name) if self.checkpoint else self._in_file(name, any_name)

    def model(self, name: str | None) -> str:
        """The object that a checkpoint's weights are under, unless ``name`` says another."""
        modules = self._modules()
        return name if name is not None else modules[0] if len(modules) == 1 else "model"

    def _modules(self) -> list[str]:
        assert self.stored
        return [key for key, item in self.stored.body.objects.items() if item.kind == "module"]

    def _object(self, name: str | None) -> Any:
        assert self.stored
        objects, modules, name = self.stored.body.objects, self._modules(), self.model(name)
        for owner in list(prefixes_of(name))[::-1] if name not in objects else ():
            if owner in modules and (part := below(self.tree[owner], name[len(owner) + 1 :])):
                return part
        if name not in objects:
            raise MismatchError(
                f"{self.location} has no object {name!r}. Pass --name with one of these: "
                f"{', '.join(dict.fromkeys([*modules, *objects]))}."
            )
        return self.tree[name]

    def _in_file(self, name: str | None, any_name: bool) -> Any:
        if name in mappings(self.tree) and not mappings(self.tree[name]):
            return self.tree[name]
        state, rest = find_weights(self.tree, name or "model", mappings)
        is_found = name is None or not rest
        if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
            state = unwrapped(state)
            for prefix in () if is_found else (rest, rest.removeprefix("model.")):
                if inner := below(state, prefix):  # as in Lightning's files
                    return unwrapped(inner)
            if (any_name or name == "model") and all(map(is_tensor, state.values())):
                return state
        if is_found:
            return state
        keys = dict.fromkeys(str(key).partition(".")[0] for key in mappings(state))
        raise MismatchError(
            f"{self.location} has nothing under {name!r}. Pass --name with a key or the start of "
            f"one: {', '.join(list(keys)[:12]) or 'it has none'}."
        )


def with_contents(place: Place, use: Callable[[Contents], T]) -> T:
    if place.is_foreign() or place.foreign_entry():
        return use(Contents(str(place), load_foreign(place, trusted=False)))
    return place.read(lambda stored: use(Contents.of(stored)))


def to_compare(place: Place) -> Contents:
    """As ``with_contents`` gives them, but a local foreign file is mapped rather than copied."""
    if entry := place.foreign_entry():
        tree = load_foreign(place, trusted=False)
        return Contents(str(place), tree, drops_ties=".safetensors" in entry)
    if not place.is_foreign():
        return place.read(Contents.of)
    store, path, _ = place
    is_safetensors = store.size(path) > 8 and store.read(path, 8, 1) == b"{"
    tree = None
    if isinstance(store, LocalStore) and not part_of_a_checkpoint(store, path):
        with contextlib.suppress(Exception):  # the usual reader then says what is wrong with it
            if is_safetensors:
                tree = safetensors.torch.load_file(path)
            else:
                tree = torch.load(path, "cpu", weights_only=True, mmap=True)
    if tree is None:
        tree = load_foreign(place, trusted=False)
    return Contents(str(place), tree, drops_ties=is_safetensors)


def load_foreign(place: Place, *, trusted: bool, checks_zips: bool = False) -> Any:
    trust = Trust(not trusted, checks_zips)
    try:
        if entry := place.foreign_entry():
            return read_whole(read_folder(place.store, place.path, entry, trust))
        return read_foreign(place.store, place.path, "cpu", trust)
    except UnsupportedTypeError as error:
        if not isinstance(error.__cause__, pickle.UnpicklingError):
            raise
        raise UnsupportedTypeError(
            f"{place} is damaged, or holds objects that only pickle can build, which runs code "
            "from the file. If you trust it, convert it with `safeckpt import --trust-pickle`."
        ) from None


def outline(view: View, node: Any) -> Any:
    return Outliner(view, StateDecoder(view.stored.location, {}, {}, "unused").decode).decode(node)


def read(values: Sequence[Any], progress: bool | None) -> list[Any]:
    """The values, with each ``Unread`` among them read and verified."""
    nodes: dict[View, list[Any]] = {}
    for value in values:
        if isinstance(value, Unread):
            nodes.setdefault(value.view, []).append(value.node)
    decoders = {
        view: decoder_for(view, found, {}, progress, "unused") for view, found in nodes.items()
    }
    return [decoders[v.view].decode(v.node) if isinstance(v, Unread) else v for v in values]


def is_tensor(value: Any) -> bool:
    return isinstance(value, Unread | torch.Tensor)


def identity(value: Any) -> Hashable:
    """Equal for two tensors of one source that are tied."""
    if isinstance(value, Unread):
        return tuple(value.arrays)
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.numel():
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return object()
