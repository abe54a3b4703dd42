"""The tree codec's reading half for torch and numpy."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch.torch_version import TorchVersion

from safeckpt.errors import CheckpointError, MismatchError, UnsupportedTypeError, warn
from safeckpt.format import memory, subclasses
from safeckpt.format.forms import Form, Unfit
from safeckpt.format.tree import ATTRIBUTES, Parts, TreeDecoder, from_base64, plain_form, whole_name
from safeckpt.format.unpacking import Unpacker
from safeckpt.torch_private.tensors import quantized

#: Takes a CPU tensor and the device that it was saved from, and puts it where it is wanted.
Place = Callable[[torch.Tensor, torch.device], torch.Tensor]
#: What becomes of an instance: its class must be there; in a model's weights, it is plain values,
#: with a warning, if its class is not; or it is plain values in any case.
Classes = Literal["needed", "wanted", "unused"]

# A table, because `getattr(torch, name)` would import whatever a manifest names.
_CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
}
_CPU = torch.device("cpu")

_log = logging.getLogger("safeckpt")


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
        classes: Classes = "needed",
    ) -> None:
        super().__init__(where)
        #: Where the tensors inside instances go, if not with the others: nobody moves them later.
        self.place_inside: Place | None = None
        self._classes = classes
        self._builders: dict[tuple[str, str], Callable[[Parts], Any] | None] = {}
        self._columns: set[str] = set()
        #: The values of objects that are stored apart from the containers they belong in.
        self.members: dict[str, Any] | None = None
        self._arrays, self._distribute = arrays, distribute
        self._place: Place = on_cpu
        self._made: dict[tuple[Any, ...], torch.Tensor] = {}

    def decode(self, node: Any, place: Place = on_cpu) -> Any:
        self._place, self._columns = place, set()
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
            text = self.plain(content)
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
        if tag == "packed":
            return Unpacker(self, self._columns).unpack(content)
        return super().other(tag, content)

    def instance(self, content: Any) -> Any:
        kind = content["kind"]
        if self._classes == "wanted" and not self.depth and kind in ("namedtuple", "dataclass"):
            return plain_form(kind, self.parts(content))  # the state dict, which will be walked
        if kind not in ("tensor", "shard"):
            build = self.builder(content["class"], kind)
            with self.inside():
                return build(self.parts(content))
        own = [pair for pair in content["parts"] if pair[0] != ATTRIBUTES]
        if self.is_plain or self._classes == "unused":
            return super().instance(content)
        distribute = self._distribute.get(whole_name(content))
        if kind == "shard":
            if distribute is None:
                raise MismatchError(
                    f"{self.where} holds a tensor subclass in the shards of the ranks that saved "
                    "it, which cannot be joined or cut anew. Restore it with as many ranks, "
                    "sharded as they were, or leave out the object that holds it."
                )
            return self._distributed(distribute, self.parts(content)["local"])
        key = (repr(content), self._place)
        if key not in self._made:
            value = self.builder(content["class"], kind)(self.parts({"parts": own}))
            for name, node in content["parts"]:
                if name == ATTRIBUTES and issubclass(type(value), torch.Tensor):
                    self.descend()
                    subclasses.with_attributes(value, self._attributes(node["dict"]))
                    self.depth -= 1
            self._made[key] = self._distributed(distribute, value) if distribute else value
        return self._made[key]

    def dict_attributes(self, nodes: Any) -> dict[Any, Any]:
        """In weights they are the modules' versions, which will be walked."""
        return dict(self.plain({"dict": nodes})) if self._classes == "wanted" else self.pairs(nodes)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self._place = self._place, self.place_inside or self._place
        try:
            yield
        finally:
            self._place = before

    def builder(self, name: str, kind: str) -> Callable[[Parts], Any]:
        plain = super().builder(name, kind)
        if self.is_plain:
            return plain
        if (name, kind) not in self._builders:
            self._builders[name, kind] = self._find_builder(name, kind)
        if (build := self._builders[name, kind]) is None:
            return plain

        def built(parts: Parts) -> Any:
            try:
                return build(parts)
            except Unfit as reason:
                self._lacks(name, reason)
                return plain(parts)

        return built

    def _find_builder(self, name: str, kind: str) -> Callable[[Parts], Any] | None:
        if self._classes == "unused":
            return None
        try:
            return Form.named(name).builder(kind)
        except Unfit as reason:
            self._lacks(name, reason)
            return None

    def _lacks(self, name: str, reason: Unfit) -> None:
        if self._classes == "needed":
            raise UnsupportedTypeError(
                f"{self.where} holds a {name:.200}, and {reason}. Nothing was changed."
            ) from reason.__cause__
        warn(f"{self.where} holds a {name:.200}, which comes back as plain values: {reason}.")

    def _attributes(self, pairs: Any) -> Parts:
        """Less those of classes that are not here: the first release loaded such a tensor."""
        attributes, depth = Parts(), self.depth
        for pair in pairs:
            try:
                with self.inside():
                    attributes |= self.parts({"parts": [pair]})
            except UnsupportedTypeError as error:
                self.depth = depth
                _log.warning("A tensor is loaded without its attribute %r: %s", pair[0], error)
        return attributes

    def _distributed(self, distribute: Callable[[Any], torch.Tensor], local: Any) -> torch.Tensor:
        if not issubclass(type(local), torch.Tensor):
            raise ValueError("a shard that is no tensor")
        try:
            return distribute(local)
        except Exception as error:
            raise _PlacementError(error) from None

    def _constant(self, name: str) -> Any:
        if name not in _CONSTANTS:
            raise UnsupportedTypeError(
                f"{self.where} uses torch.{name!s:.80}, which torch {torch.__version__} lacks. "
                "Open it with a newer torch."
            )
        return _CONSTANTS[name]

    def _dtype(self, node: Any) -> "np.dtype[Any]":
        dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(self.plain(node))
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
        pairs = content.get("attributes", ())
        if not any(flags) and not pairs:
            return self._made[key]
        if (alias := (key, flags, repr(pairs))) not in self._made:
            tensor = self._made[key].detach()
            if flags[0]:
                tensor = torch.nn.Parameter(tensor, flags[1])
            tensor.requires_grad_(flags[1])
            self._made[alias] = subclasses.with_attributes(tensor, self._attributes(pairs))
        return self._made[alias]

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
                return torch.nested.nested_tensor(list(parts.values()), device=_CPU)
            if layout == "jagged":
                return torch.nested.nested_tensor_from_jagged(**parts, jagged_dim=content["axis"])
            values: torch.Tensor = parts["values"]
            if layout == "mkldnn":
                return values.to_mkldnn()
            if layout == "quantized" and "axis" in content:
                return quantized(values, parts["scales"], parts["zeros"], content["axis"])
            if layout == "quantized":
                return quantized(values, self.plain(content["scale"]), content["zero"])
            shared = {"size": content["shape"], "check_invariants": True, "device": _CPU}
            if layout == "sparse_coo":
                return torch.sparse_coo_tensor(
                    parts["indices"], values, is_coalesced=content["coalesced"], **shared
                )
            return torch.sparse_compressed_tensor(
                parts["compressed"], parts["indices"], values, layout=_CONSTANTS[layout], **shared
            )
