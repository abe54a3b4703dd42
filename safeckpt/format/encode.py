"""The tree codec's writing half for torch and numpy: each tensor becomes a name and a payload."""

import functools
import logging
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.torch_version import TorchVersion

from safeckpt.errors import UnsupportedTypeError, warn
from safeckpt.format import memory, packing, subclasses
from safeckpt.format.forms import Form, Unfit
from safeckpt.format.manifest import MAX_DIMENSIONS
from safeckpt.format.shards import Box, Placement, whole
from safeckpt.format.tree import (
    ATTRIBUTES,
    BOX,
    MAX_DEPTH,
    SHAPE,
    SURROGATES,
    Parts,
    TreeEncoder,
    remedy_for,
    to_base64,
)
from safeckpt.format.writer import Payload
from safeckpt.torch_private.tensors import attributes_of, require_quantized, sparse_parts

_INLINE_BYTES = 4096
_NUMPY_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64"),
    )
}

_log = logging.getLogger("safeckpt")


class TensorPayload(Payload):
    __slots__ = ("placement", "tensor")

    def __init__(self, name: str, tensor: torch.Tensor, placement: Placement | None) -> None:
        shape = tuple(tensor.shape)
        code = memory.DTYPE_CODES.get(tensor.dtype)
        if code is None:  # safetensors lacks the dtype: each element becomes a row of bytes
            code, shape = "U8", (*shape, tensor.element_size())
            if shape[-1] == 1 and not tensor.is_floating_point():  # torch cannot copy uint4
                tensor = tensor.view(torch.uint8)
            if placement:
                placement = placement._replace(shape=(*placement.shape, shape[-1]))
        super().__init__(name, code, shape)
        self.tensor = tensor
        #: Where this is one rank's shard of a larger array, how that is laid out.
        self.placement = placement

    def blocks(self) -> Iterable[memoryview]:
        return memory.blocks(self.tensor)


class OwnShard(NamedTuple):
    """A rank's part of a distributed tensor that cannot be joined to the others' or cut anew."""

    local: torch.Tensor
    shape: tuple[int, ...]  # of the whole
    box: Box


#: Gives this rank's shard of a distributed tensor, or says why the tensor cannot be stored.
Unshard = Callable[[torch.Tensor], tuple[torch.Tensor, Placement | None] | OwnShard | str]


class StateEncoder(TreeEncoder):
    """Encodes any number of trees. Tensors that are tied, in one or across them, get one name."""

    def __init__(self, unshard: Unshard) -> None:
        super().__init__()
        if sys.byteorder != "little":
            raise NotImplementedError("safeckpt stores little-endian bytes, and this host is not.")
        self.payloads: dict[str, TensorPayload] = {}
        #: Each tensor of the last tree with a payload that holds it, or a part of it. The tensor
        #: is None where the payload holds something else, such as a list of numbers.
        self.uses: list[tuple[object, TensorPayload]] = []
        #: The payloads that are parts of an ``OwnShard``, and so are meant to differ between ranks.
        self.own_shards: set[str] = set()
        #: The lowest version of the format that holds all the trees so far.
        self.version = 1
        self.unshard = unshard
        self._tied: dict[Hashable, tuple[torch.Tensor, TensorPayload]] = {}
        self._prefix: tuple[str, ...] = ()
        self._value: object = None
        self._forms: dict[type, Form | None] = {}
        self._is_in_attribute = self._is_packing = False
        self._unpacked = self.encoders
        self.encoders = self.encoders | dict.fromkeys(packing.CONTAINERS, _container)

    def encode(self, value: Any, root: str, prefix: tuple[str, ...] = ()) -> Any:
        """The tree of ``value``. Its tensors are named by their paths, after ``prefix``."""
        self._prefix, self.uses = prefix, []
        return super().encode(value, root)

    def warn_of_depth(self) -> None:
        """For whoever saves these trees."""
        if self.deepest > MAX_DEPTH * 3 // 4:
            warn(
                f"The state is nested over {MAX_DEPTH * 3 // 4} deep, and past {MAX_DEPTH} it "
                "cannot be saved. Keep a chain of objects that grows in a list."
            )

    def other(self, value: Any) -> Any:
        kind, self._value = type(value), value
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._tensor(value)
        if isinstance(value, torch.Tensor):
            return self._subclass(value)
        if kind is np.ndarray:
            return {"ndarray": self._array(value)}
        if kind in (bytes, bytearray):
            if len(value) <= _INLINE_BYTES:
                return {kind.__name__: to_base64(value)}
            return {kind.__name__: self._array(np.frombuffer(bytes(value), np.uint8))["data"]}
        if kind in (np.str_, np.bytes_):
            return {"numpy.text": self.node(value[:])}
        if isinstance(value, np.generic):
            return {"numpy.scalar": [self._descriptor(value.dtype), to_base64(value.tobytes())]}
        if isinstance(value, np.dtype):
            return {"numpy.dtype": self._descriptor(value)}
        if kind is torch.Size:
            return {"torch.Size": list(value)}
        if kind is torch.device:
            return {"torch.device": str(value)}
        if kind in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
            return {"torch.constant": _constant(value)}
        if kind is TorchVersion:
            return {"torch.version": value[:]}
        return self._instance(value)

    def form(self, value: Any) -> Form | None:
        """How its class is stored. It refuses one that a load could not build."""
        kind = type(value)
        if kind not in self._forms:
            form = Form.of(kind)
            try:
                if form:
                    form.check_named()
            except Unfit as reason:
                self._refuse_unfit(value, reason)
            self._forms[kind] = form
        return self._forms[kind]

    def take_apart(self, form: Form, value: Any) -> tuple[str, Parts]:
        self.version = 2
        try:
            return form.take_apart(value)
        except Unfit as reason:
            self._refuse_unfit(value, reason)

    def _refuse_unfit(self, value: Any, reason: Unfit) -> NoReturn:
        self.refuse(value, remedy_for(value) if hasattr(value, "state_dict") else str(reason))

    def _instance(self, value: Any) -> Any:
        if (form := self.form(value)) is None:
            return super().other(value)
        kind, parts = self.take_apart(form, value)
        attributes = parts.pop(ATTRIBUTES, None) if kind == "tensor" else None
        first = len(self.uses)
        nodes = self.pairs(parts)
        if isinstance(value, torch.Tensor):  # it is the parameter, not the tensors inside it
            self.uses[first:] = [(value, payload) for _, payload in self.uses[first:]]
        if attributes:
            self.descend(value)[-1] = ATTRIBUTES
            nodes += [[ATTRIBUTES, {"dict": self._attributes(attributes, type(value))}]]
            self.path.pop()
        return {"instance": {"class": form.name, "kind": kind, "parts": nodes}}

    def _subclass(self, tensor: torch.Tensor) -> Any:
        if type(tensor).__name__ == "ShardedTensor":  # it raises at nearly any question
            self.refuse(tensor, "Of sharded tensors only DTensor is stored: convert it to one.")
        if torch.nn.parameter.is_lazy(tensor):
            self.refuse(tensor, "It has no values yet: run its module once first.")
        if tensor.is_nested:
            return self._tensor(tensor)
        if not subclasses.is_built_in(tensor):
            if self.form(tensor) is None:
                name = type(tensor).__name__
                remedy = f"Call safeckpt.register_type({name}), or convert it to a plain tensor."
                self.refuse(tensor, remedy)
            return self._instance(tensor)
        shard = self.unshard(tensor)
        if isinstance(shard, str):
            self.refuse(tensor, shard)
        if not isinstance(shard, OwnShard):
            return self._tensor(tensor, shard)
        first, self.version = len(self.uses), 2
        box = [[span.start, span.stop] for span in shard.box]
        if shard.box == whole(shard.shape):
            node = self.node(shard.local)
        else:
            nodes = self.pairs({"local": shard.local, SHAPE: shard.shape, BOX: box})
            node = {"instance": {"class": "DTensor", "kind": "shard", "parts": nodes}}
        self.uses[first:] = [(tensor, payload) for _, payload in self.uses[first:]]
        self.own_shards.update(payload.name for _, payload in self.uses[first:])
        return node

    def _attributes(self, attributes: Parts, owner: type) -> list[Any]:
        """Those that can be stored. The first release saved a tensor and dropped them all."""
        nodes, first, is_inner = [], len(self.uses), self._is_in_attribute
        self._is_in_attribute = True
        for name, item in attributes.items():
            undo = self._undo()
            try:
                # Tensors that name each other would never end, and a load hides no method.
                if is_inner or callable(getattr(owner, name, None)):
                    raise UnsupportedTypeError
                nodes += self.pairs({name: item})
                self.version = 2
            except UnsupportedTypeError:
                undo()
                _log_left_out(name, type(item).__name__)
        self._is_in_attribute = is_inner
        self.uses[first:] = [(None, payload) for _, payload in self.uses[first:]]
        return nodes

    def _undo(self) -> Callable[[], None]:
        """The result forgets what was encoded from now on."""
        payloads, uses, depth = len(self.payloads), len(self.uses), len(self.path)
        before = self.version, self.deepest

        def undo() -> None:
            while len(self.payloads) > payloads:
                self.own_shards.discard(self.payloads.popitem()[0])
                self._tied.popitem()
            del self.uses[uses:], self.path[depth:]
            self.version, self.deepest = before

        return undo

    def packed(self, value: Any) -> Any:
        """A long container as columns, unless that loses the names of its parts."""
        if self._is_packing:
            return {"packed": packing.Packer(self).pack(value)}
        undo, first, self._is_packing = self._undo(), len(self.uses), True
        try:
            node = {"packed": packing.Packer(self).pack(value)}
            # A restore finds a shard's live counterpart by its place in the tree.
            if not any(p.placement or p.name in self.own_shards for _, p in self.uses[first:]):
                self.version = 2
                return node
        except UnsupportedTypeError:
            pass  # the plain way says which item is at fault
        finally:
            self._is_packing = False
        undo()
        encoders, self.encoders = self.encoders, self._unpacked
        try:
            return self.node(value)
        finally:
            self.encoders = encoders

    def column(self, array: "np.ndarray[Any, Any]") -> Any:
        self._value = None
        return {"ndarray": self._array(array)}

    def moved(self, block: torch.Tensor) -> Any:
        """A tensor that was made for this save, and need not stay on its device."""
        node = self.node(block.cpu())
        return (
            node if block.is_cpu else {"torch.Tensor": {"data": node, "device": str(block.device)}}
        )

    def has_tensor_at(self, address: int) -> bool:
        return address in self._tied

    def _tensor(
        self, tensor: torch.Tensor, shard: tuple[torch.Tensor, Placement | None] | None = None
    ) -> Any:
        options: dict[str, Any] = {}
        if not tensor.is_cpu:
            options["device"] = str(tensor.device)
        if tensor.requires_grad:
            options["requires_grad"] = True
        if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
            options["parameter"] = True
        attributes = tensor.__dict__ and not tensor.is_nested and attributes_of(tensor)
        tensor, placement = shard or (tensor, None)
        if tensor.is_meta:
            self.refuse(tensor, "It is on the meta device, with no values: materialise it first.")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            options |= self._parts(tensor.detach())
        else:
            data = self._data(tensor, placement=placement)
            if tensor.dtype not in memory.DTYPE_CODES:
                options["dtype"] = _constant(tensor.dtype)
            if not tensor.is_contiguous() and not placement and (order := _memory_order(tensor)):
                options["order"] = order
            if not options and not attributes:
                return data
            options = {"data": data, **options}
        if attributes and (nodes := self._attributes(attributes, torch.Tensor)):
            options["attributes"] = nodes
        return options["data"] if options.keys() == {"data"} else {"torch.Tensor": options}

    def _parts(self, tensor: torch.Tensor) -> dict[str, Any]:
        """A tensor that is not a dense array, as the dense arrays that it is made of."""
        layout = _constant(tensor.layout)
        facts: dict[str, Any] = {}
        parts: dict[str, torch.Tensor | None]
        if tensor.is_quantized:
            layout, facts["dtype"] = "quantized", _constant(tensor.dtype)
            if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
                self.refuse(tensor, "Its values are packed below a byte: store them dequantized.")
            require_quantized(self._name(None))
            parts = {"values": tensor.int_repr()}
            if tensor.qscheme() is torch.per_tensor_affine:
                facts |= {"scale": self.node(tensor.q_scale()), "zero": tensor.q_zero_point()}
            else:
                facts["axis"] = tensor.q_per_channel_axis()
                parts["scales"] = tensor.q_per_channel_scales()
                parts["zeros"] = tensor.q_per_channel_zero_points()
        elif layout == "jagged":
            facts["axis"] = [isinstance(size, torch.SymInt) for size in tensor.shape].index(True)
            parts = {name: getattr(tensor, name)() for name in ("values", "offsets", "lengths")}
        elif tensor.is_nested:
            layout, parts = "nested", {str(i): part for i, part in enumerate(tensor.unbind())}
        elif tensor.is_mkldnn:
            layout, parts = "mkldnn", {"values": tensor.to_dense()}
        elif tensor.is_sparse:
            facts = {"shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
            values, indices = sparse_parts(self._name(None), tensor)
            parts = {"values": values, "indices": indices}
        else:
            facts["shape"] = list(tensor.shape)
            by_row = layout in ("sparse_csr", "sparse_bsr")
            parts = {
                "values": tensor.values(),
                "compressed": tensor.crow_indices() if by_row else tensor.ccol_indices(),
                "indices": tensor.col_indices() if by_row else tensor.row_indices(),
            }
        nodes = {}
        for name, part in parts.items():
            if part is not None:
                node = {"data": self._data(part, name)}
                if part.dtype not in memory.DTYPE_CODES:
                    node["dtype"] = _constant(part.dtype)
                nodes[name] = node
        return {"layout": layout, "parts": nodes, **facts}

    def _array(self, array: "np.ndarray[Any, Any]") -> dict[str, Any]:
        content = {"dtype": self._descriptor(array.dtype), "shape": list(array.shape)}
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            content["fortran"], array = True, array.T
        dtype = _NUMPY_DTYPES.get(array.dtype)
        shape = array.shape if dtype else (*array.shape, array.itemsize)
        if array.nbytes:
            array = np.ascontiguousarray(array)
            view = memory.memory_at(array.ctypes.data, array.nbytes, array)
            tensor = torch.frombuffer(view, dtype=dtype or torch.uint8).view(shape)
        else:
            tensor = torch.empty(shape, dtype=dtype or torch.uint8, device="cpu")
        return {"data": self._data(tensor), **content}

    def _descriptor(self, dtype: "np.dtype[Any]") -> Any:
        descriptor = None if dtype.hasobject else np.lib.format.dtype_to_descr(dtype)
        if descriptor is None or np.lib.format.descr_to_dtype(descriptor) != dtype:
            self.refuse(self._value, f"Its dtype is {dtype}: convert it with tolist().")
        return self.node(descriptor)

    def _data(
        self, tensor: torch.Tensor, part: str | None = None, placement: Placement | None = None
    ) -> Any:
        shape, address = tensor.shape, tensor.data_ptr()
        if len(shape) > MAX_DIMENSIONS:
            self.refuse(tensor, f"It has over {MAX_DIMENSIONS} dimensions: reshape it.")
        key: Hashable
        if placement:  # the same on every rank, though a shard may be empty on some
            key = (tensor.untyped_storage(), tensor.storage_offset(), tensor.dtype, placement)
        elif 0 in shape:  # every empty tensor has the pointer 0
            key = ("empty", id(tensor))
        else:  # the pointer alone, unless another view starts there: most tensors never need more
            key = address
            if (first := self._tied.get(key)) and _view(first[0]) != (view := _view(tensor)):
                key = (address, view)
        if not address and 0 not in shape:
            self.refuse(tensor, "Its storage has been freed: gather or materialise it first.")
        if tied := self._tied.get(key):
            payload = tied[1]
        else:
            payload = TensorPayload(self._name(part), tensor, placement)
            self._tied[key], self.payloads[payload.name] = (tensor, payload), payload
        self.uses.append((self._value, payload))
        return {"tensor": payload.name}

    def _name(self, part: str | None) -> str:
        steps = (*self._prefix, *self.path, part) if part else (*self._prefix, *self.path)
        name = base = "/".join(map(str, steps)) if steps else "tensor"
        if not name.isascii():
            name = base = SURROGATES.sub("?", name)
        count = 1
        while name in self.payloads or name == "__metadata__":
            name = f"{base}~{(count := count + 1)}"
        return name


def _container(encoder: Any, value: Any) -> Any:
    if len(value) >= packing.LEAST_ITEMS and packing.is_long(value):
        return encoder.packed(value)
    return encoder._unpacked[type(value)](encoder, value)


@functools.cache
def _log_left_out(name: str, kind: str) -> None:
    _log.info("A tensor is saved without its attribute %r, a %s that cannot be stored.", name, kind)


def _view(tensor: torch.Tensor) -> Hashable:
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, flags


def _constant(value: object) -> str:
    return str(value).removeprefix("torch.")


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, if the tensor is permuted.

    A slice of such a tensor keeps the order too: a product with it rounds otherwise if it does not.
    """
    strides = tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda dimension: -strides[dimension])
    if tensor.permute(order).is_contiguous():
        return order
    wide = [dimension for dimension in order if tensor.shape[dimension] > 1]
    return order if wide != sorted(wide) and all(strides[each] for each in wide) else None
