"""Finding a state dict in a file, and its keys without the wrappers' part."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from safeckpt.format.tree import references
from safeckpt.state.modules.fit import below
from safeckpt.state.modules.unwrap import WRAPPER_KEYS
from safeckpt.state.selection import prefixes_of
from safeckpt.torch_private.modules import METADATA

T = TypeVar("T")

_NESTINGS = (
    *("state_dict", "model", "model_state_dict", "model_state"),
    *("module", "net", "weights", "params", "app"),
)


def find_weights(tree: T, name: str, inside: Callable[[T], Mapping[str, T]]) -> tuple[T, str]:
    """The state dict within a file's tree, and the end of ``name`` that is left for its keys."""
    rest = name
    while True:
        nested = {key: child for key, child in inside(tree).items() if inside(child)}
        own = (name, f"{name}_state_dict")
        if rest and not nested.keys() & own:
            for head in list(prefixes_of(name))[-2::-1]:
                for key in nested.keys() & (head, f"{head}_state_dict"):
                    part, left = find_weights(nested[key], name[len(head) + 1 :], inside)
                    keys = (bare_key(str(each)) for each in inside(part))
                    if not left or any(each.startswith(f"{left}.") for each in keys):
                        return part, left
        usual = [key for key in (*own, *_NESTINGS) if key in nested]  # "model" may be a config
        found = max(usual, key=lambda key: _has_tensors(nested[key], inside), default=None)
        if found is None:
            return tree, rest
        tree, rest = nested[found], "" if found in own else rest


def _has_tensors(tree: T, inside: Callable[[T], Mapping[str, T]]) -> bool:
    """A tensor may be there, be unread, or be a node of a manifest."""
    if nested := inside(tree):
        return any(_has_tensors(each, inside) for each in nested.values())
    is_unread = bool(references(getattr(tree, "node", tree)))
    return is_unread or getattr(tree, "shape", None) is not None


def mappings(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def parts_under(saved: Mapping[str, Any], rest: str) -> Iterator[Mapping[str, Any]]:
    """What the ``rest`` of a name may mean in a state dict. A bare one passes for "model"."""
    if rest in ("", "model"):
        yield saved
    # As in Lightning's files, where the model is an attribute of what was saved.
    for prefix in dict.fromkeys((rest, rest.removeprefix("model."))) if rest else ():
        parts = (below(layer, prefix) for layer in (*_layers(saved), matched(saved, {})))
        if part := next(filter(None, parts), None):
            yield part


def bare_key(key: str) -> str:
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if part not in WRAPPER_KEYS), leaf])


def unwrapped(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """With no model to go by. One may call a part ``module``, but hardly its only one."""
    inner = WRAPPER_KEYS - {"module"}
    keys = [".".join(part for part in key.split(".") if part not in inner) for key in state]
    while keys and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    if keys == list(state) or len(set(keys)) < len(keys):
        return state
    return dict(zip(keys, state.values(), strict=True))


def _layers(saved: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The state, and what is inside each wrapper that may be around the whole of it."""
    heads = {key.partition(".")[:2] for key in saved}
    for head in WRAPPER_KEYS:
        if heads == {(head, ".")}:
            return [saved, *_layers(below(saved, head))]
    return [saved]


def matched(saved: Mapping[str, Any], live: Mapping[str, Any]) -> "OrderedDict[str, Any]":
    """A key that the module has stays. Another may be one of its keys with wrappers in it."""
    # Exact matches tell DataParallel's prefix from a real attribute that is called `module`.
    saved = max(_layers(saved), key=lambda layer: len(layer.keys() & live.keys()))
    free: dict[str, list[str]] = {}
    for key in live:
        if key not in saved:
            free.setdefault(bare_key(key), []).append(key)
    state: OrderedDict[str, Any] = OrderedDict()
    paths = {}
    for key, value in saved.items():
        found = [] if key in live else free.pop(bare_key(key), [])
        new = found[0] if len(found) == 1 else key if key in live else bare_key(key)
        new = key if new != key and (new in saved or new in state) else new
        state[new] = value
        paths[key.rpartition(".")[0]] = new.rpartition(".")[0]
    if metadata := getattr(saved, METADATA, None):
        moved = {new: metadata[old] for old, new in paths.items() if old in metadata}
        vars(state)[METADATA] = {**metadata, **moved}
    return state


def some_keys(state: Mapping[str, Any]) -> str:
    return ", ".join(map(repr, list(state)[:4])) + (", ..." if len(state) > 4 else "") or "no keys"
