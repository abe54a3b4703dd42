"""A tensor's bytes, with no copy where they lie in order in main memory."""

import contextlib
import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

_STAGE_BYTES = 8 << 20
_HUGE_PAGE = 2 << 20
# One array type for every length: making a ctypes type costs more than saving a small tensor.
_Bytes = ctypes.c_ubyte * (sys.maxsize // 2)

DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.float32: "F32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """A writable view that keeps its owner alive."""
    array = _Bytes.from_address(address)
    array.owner = owner  # type: ignore[attr-defined]
    return memoryview(array)[:size].cast("B")


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor. ``numpy()`` would forbid resizing it ever after."""
    return memory_at(tensor.data_ptr(), tensor.nbytes, tensor)


def blocks(tensor: torch.Tensor) -> Iterable[memoryview]:
    """The row-major bytes of any dense tensor, never copying more than a few MiB at a time."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return (memory_of(tensor),)
    return (
        memory_of(torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part))
        for part in slices(tensor.detach())
    )


def slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of a few MiB each that make up the tensor, in row-major order."""
    size = tensor.numel() * tensor.element_size()
    if size <= _STAGE_BYTES:
        yield tensor
    elif rows := _STAGE_BYTES // (size // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from slices(row)


def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor to read into. Page faults set the time of a load, so ask for huge pages."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE // 2 and (madvise := _madvise()):
        slack = tensor.data_ptr() % mmap.PAGESIZE
        madvise(tensor.data_ptr() - slack, tensor.nbytes + slack, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError, AttributeError):
            function = ctypes.CDLL(None).madvise
            function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
            return function
    return None
