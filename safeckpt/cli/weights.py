"""One model's weights as ``export`` writes them: a safetensors file, or a folder of shards."""

import copy
import json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from safeckpt.cli.contents import Contents, identity, read
from safeckpt.cli.sources import Place
from safeckpt.errors import UnsupportedTypeError, bullets, warn
from safeckpt.format import memory, subclasses
from safeckpt.format.encode import TensorPayload
from safeckpt.format.left_out import warn_of_left_out
from safeckpt.format.stored import View
from safeckpt.format.tree import BOX, SHAPE
from safeckpt.format.writer import TensorFile, batches
from safeckpt.progress import progress_bar
from safeckpt.state.selection import prefixes_of
from safeckpt.storage.base import join, split
from safeckpt.storage.root import in_pieces
from safeckpt.weights.sources import refuse_local, refuse_members

SHARD_BYTES = 5 * 10**9


def weights_of(contents: Contents, name: str | None, dtype: torch.dtype | None) -> dict[str, Any]:
    state = contents.part(name)
    if contents.checkpoint:
        model = contents.model(name)
        refuse_local(contents.checkpoint, model)
        if model in contents.tree:
            refuse_members(View(contents.checkpoint), model)
        owners = list(prefixes_of(name or ""))
        chosen = [key for key, value in contents.tree.items() if value is state or key in owners]
        warn_of_left_out(View(contents.checkpoint), chosen)
    if not isinstance(state, Mapping) or not state:
        raise UnsupportedTypeError(
            f"Found no state dict in {contents.location}. Pick one with --name, or export to .pt."
        )
    if wrapped := [key for key, value in state.items() if _is_subclass(value)]:
        warn(
            f"Safetensors holds no tensor subclass, such as {wrapped[0]}, so the plain tensors "
            "inside each are exported. load_weights() reads them whole from the checkpoint."
        )
        state = dict(_unwrapped(state, ""))
    if dtype is None:
        return dict(zip(state, read(list(state.values()), None), strict=True))
    return cast(dict(state), dtype)


def cast(state: dict[Any, Any], dtype: torch.dtype) -> dict[Any, Any]:
    """In place, reading one tensor at a time. Integers, and floats of 8 bits, stay as they are."""
    done: dict[Hashable, Any] = {}
    overflows = []
    for key, tie in {key: identity(value) for key, value in state.items()}.items():
        if tie not in done:
            value = done[tie] = read([state[key]], False)[0]
            if isinstance(value, dict):
                done[tie] = cast(copy.copy(value), dtype)
            elif type(value) in (list, tuple):
                done[tie] = type(value)(cast(dict(enumerate(value)), dtype).values())
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1:
                done[tie] = value.to(dtype)
                if _infinities(done[tie]) not in (0, _infinities(value)):
                    overflows.append(key)
            del value
        state[key] = done[tie]
    matrices = (k for k, v in state.items() if isinstance(v, torch.Tensor) and v.ndim > 1)
    if packed := [k for k in matrices if state[k].itemsize == 1 and state[k].dtype != torch.bool]:
        warn(f"If {packed[0]} is a quantized weight, its scales have been cast to {dtype} too.")
    if overflows:
        warn(f"Values too large for {dtype} have become infinite in:\n{bullets(overflows, 4)}")
    return state


def _infinities(tensor: torch.Tensor) -> int:
    parts = tensor.reshape(-1).split(1 << 16) if tensor.layout is torch.strided else ()
    return sum(int(part.isinf().count_nonzero()) for part in parts)


def write_file(tensors: dict[str, Any], source: str, out: Place) -> None:
    payloads, ties = _payloads(tensors, source)
    out.store.make_directory(split(out.path)[0])
    _publish(TensorFile(out.path, payloads), ties, out)


def write_folder(tensors: dict[str, Any], source: str, out: Place) -> int:
    """Hugging Face's layout. The index comes last, so no model is there until it is whole."""
    payloads, _ = _payloads(tensors, source)
    shards = batches(payloads, SHARD_BYTES)
    homes: dict[str, str] = {}
    out.store.make_directory(out.path)
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _publish(TensorFile(join(out.path, name), shard), {}, out)
        homes |= {payload.name: name for payload in shard}
    size = sum(payload.size for payload in payloads)
    index = json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2).encode()
    path = join(out.path, "model.safetensors.index.json")
    out.store.publish(path, len(index), lambda: in_pieces(index))
    return size


def _payloads(tensors: dict[str, Any], source: str) -> tuple[list[TensorPayload], dict[str, str]]:
    """Each tensor under its first name, and for each further name that first one."""
    if unfit := [f"{key}: {why}" for key, value in tensors.items() if (why := _unfit(key, value))]:
        raise UnsupportedTypeError(
            f"Safetensors cannot hold all of this state of {source}:\n{bullets(unfit)}\n"
            "Pick a model with --name, or export to .pt."
        )
    first: dict[Hashable, str] = {}
    names = {key: first.setdefault(identity(tensor), key) for key, tensor in tensors.items()}
    ties = {key: kept for key, kept in names.items() if key not in (kept, "format")}
    return [TensorPayload(key, tensors[key], None) for key in first.values()], ties


def _publish(file: TensorFile, ties: dict[str, str], out: Place) -> None:
    header = file.header(ties)  # as the safetensors package notes the names that it leaves out
    with progress_bar("Writing", file.data_size, None) as bar:
        size = len(header) + file.data_size
        out.store.publish(file.name, size, lambda: file.content(header, bar))


def _is_subclass(value: Any) -> bool:
    """One rank's shard of one is not: it would pass for the whole."""
    return isinstance(value, dict) and SHAPE in value and BOX not in value


def _unwrapped(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[Any, Any]]:
    for key, value in state.items():
        if _is_subclass(value):
            yield from _unwrapped(subclasses.inner(value), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}" if prefix else key, value


def _unfit(key: Any, value: Any) -> str | None:
    if not isinstance(key, str) or key == "__metadata__":
        return "not a name that a tensor can have"
    if isinstance(value, dict) and BOX in value:
        return "a tensor subclass in shards, which only the ranks that saved it can join"
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}, not a tensor"
    if value.layout is not torch.strided or value.is_nested or value.is_meta:
        return "not a dense tensor"
    return None if value.dtype in memory.DTYPE_CODES else str(value.dtype)
