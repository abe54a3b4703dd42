"""The tree codec's reading half for torch and numpy."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from safeckpt.errors import CheckpointError, UnsupportedTypeError
from safeckpt.format import memory
from safeckpt.format.tree import TreeDecoder, from_base64
from safeckpt.torch_private.tensors import quantized

#: Takes a CPU tensor and the device that it was saved from, and puts it where it is wanted.
Place = Callable[[torch.Tensor, torch.device], torch.Tensor]

# A table, because `getattr(torch, name)` would import whatever a manifest names.
_CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
}
_CPU = torch.device("cpu")


def on_cpu(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor


class _PlacementError(CheckpointError):
    """Carries a full or missing device's error past the handler that reports corruption."""


class StateDecoder(TreeDecoder):
    """Decodes any number of trees over verified arrays. Tensors of one name come back tied."""

    def __init__(
        self,
        where: str,
        arrays: dict[str, torch.Tensor],
        distribute: Mapping[str, Callable[[torch.Tensor], torch.Tensor]],
    ) -> None:
        super().__init__(where)
        #: The values of objects that are stored apart from the containers they belong in.
        self.members: dict[str, Any] | None = None
        self._arrays, self._distribute = arrays, distribute
        self._place: Place = on_cpu
        self._made: dict[tuple[Any, ...], torch.Tensor] = {}

    def decode(self, node: Any, place: Place = on_cpu) -> Any:
        self._place = place
        try:
            return super().decode(node)
        except _PlacementError as error:
            raise error.args[0] from None

    def member(self, name: str) -> Any:
        return super().member(name) if self.members is None else self.members[name]

    def other(self, tag: str, content: Any) -> Any:
        if tag == "tensor":
            if self._place is on_cpu and content not in self._distribute:
                return self._arrays[content]
            return self._tensor({"data": {tag: content}})
        if tag == "torch.Tensor":
            return self._tensor(content)
        if tag == "ndarray":
            return self._array(content)
        if tag in ("bytes", "bytearray"):
            kind = bytes if tag == "bytes" else bytearray
            return kind(from_base64(content) if type(content) is str else self._bytes(content))
        if tag == "numpy.text":
            text = self.value(content)
            return np.str_(text) if type(text) is str else np.bytes_(b"" + text)
        if tag == "numpy.scalar":
            (scalar,) = np.frombuffer(bytearray(from_base64(content[1])), self._dtype(content[0]))
            return scalar
        if tag == "numpy.dtype":
            return self._dtype(content)
        if tag == "torch.Size":
            return torch.Size(content)
        if tag == "torch.device":
            return torch.device(str(content))
        if tag == "torch.constant":
            return self._constant(content)
        if tag == "torch.version":
            return TorchVersion(content)
        return super().other(tag, content)

    def _constant(self, name: str) -> Any:
        if name not in _CONSTANTS:
            raise UnsupportedTypeError(
                f"{self.where} uses torch.{name!s:.80}, which torch {torch.__version__} lacks. "
                "Open it with a newer torch."
            )
        return _CONSTANTS[name]

    def _dtype(self, node: Any) -> "np.dtype[Any]":
        dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(self.value(node))
        if dtype.hasobject:
            raise ValueError("a numpy dtype that holds objects")
        return dtype

    def _bytes(self, reference: Any) -> memoryview:
        tensor = self._arrays[reference["tensor"]]
        return memory.memory_of(tensor) if tensor.numel() else memoryview(bytearray())

    def _array(self, content: Any) -> "np.ndarray[Any, Any]":
        data, order = self._bytes(content["data"]), "F" if content.get("fortran") else "C"
        dtype, shape = self._dtype(content["dtype"]), content["shape"]
        array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, data, order=order)  # type: ignore[arg-type]
        if array.nbytes != len(data):
            raise ValueError("an array whose shape does not fit its data")
        return array

    def _tensor(self, content: Any) -> torch.Tensor:
        name = content["data"]["tensor"] if "data" in content else repr(content)
        key = (name, self._place)
        if key not in self._made:
            tensor = self._dense(content) if "data" in content else self._assembled(content)
            device = torch.device(str(content["device"])) if "device" in content else _CPU
            try:
                distribute = self._distribute.get(name)
                self._made[key] = distribute(tensor) if distribute else self._place(tensor, device)
            except Exception as error:
                raise _PlacementError(error) from None
        flags = (bool(content.get("parameter")), bool(content.get("requires_grad")))
        if not any(flags):
            return self._made[key]
        if (key, flags) not in self._made:
            tensor = self._made[key].detach()
            self._made[key, flags] = (
                torch.nn.Parameter(tensor, flags[1]) if flags[0] else tensor.requires_grad_()
            )
        return self._made[key, flags]

    def _dense(self, content: Any) -> torch.Tensor:
        name = content["data"]["tensor"]
        tensor = data = self._arrays[name]
        if "dtype" in content:
            dtype = self._constant(content["dtype"])
            if str(dtype).startswith("torch.q") or data.shape[-1] != dtype.itemsize:
                raise ValueError("bytes that do not fit their dtype")
            tensor = data.view(dtype).squeeze(-1)
        if (order := content.get("order")) and name not in self._distribute:
            # Kernels pair elements by memory order, so a layout is part of an exact resume.
            order = [*order, *range(tensor.ndim, data.ndim)]
            back = sorted(range(len(order)), key=order.__getitem__)
            self._arrays[name] = data.permute(order).contiguous().permute(back)
            return self._dense({**content, "order": None})
        return tensor

    def _assembled(self, content: Any) -> torch.Tensor:
        layout = content["layout"]
        parts: dict[str, Any] = {name: self._dense(part) for name, part in content["parts"].items()}
        with warnings.catch_warnings():  # torch calls some of these beta, or deprecated
            warnings.simplefilter("ignore")
            if layout == "nested":
                return torch.nested.nested_tensor(list(parts.values()))
            if layout == "jagged":
                return torch.nested.nested_tensor_from_jagged(**parts, jagged_dim=content["axis"])
            values: torch.Tensor = parts["values"]
            if layout == "mkldnn":
                return values.to_mkldnn()
            if layout == "quantized" and "axis" in content:
                return quantized(values, parts["scales"], parts["zeros"], content["axis"])
            if layout == "quantized":
                return quantized(values, self.value(content["scale"]), content["zero"])
            shared = {"size": content["shape"], "check_invariants": True, "device": _CPU}
            if layout == "sparse_coo":
                return torch.sparse_coo_tensor(
                    parts["indices"], values, is_coalesced=content["coalesced"], **shared
                )
            return torch.sparse_compressed_tensor(
                parts["compressed"], parts["indices"], values, layout=_CONSTANTS[layout], **shared
            )
