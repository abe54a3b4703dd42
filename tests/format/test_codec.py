import collections
import datetime as dt
import enum
import io
import json
import warnings
from argparse import Namespace
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from omegaconf import OmegaConf

import safeckpt
from safeckpt.format import memory, writer
from safeckpt.format.tree import MAX_DEPTH
from tests.format.support import assert_identical, bits, split_file

SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
DTYPES = sorted(
    {
        value
        for value in vars(torch).values()
        if isinstance(value, torch.dtype)
        and (value.is_floating_point or value.is_complex or value in memory.DTYPE_CODES)
    },
    key=str,
)


def saved(value):
    file = io.BytesIO()
    safeckpt.save(value, file)
    return file.getvalue()


def round_trip(value):
    data = saved(value)
    header, _ = split_file(data)
    json.loads(header["__metadata__"]["safeckpt.manifest"], parse_constant=pytest.fail)
    assert [name for name, _ in safetensors.deserialize(data)] or len(header) == 1
    return safeckpt.load(io.BytesIO(data))


def random_tensor(dtype, shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    high = 2 if dtype is torch.bool else 256
    data = torch.randint(high, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return data.view(dtype).squeeze(-1)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    tensor = random_tensor(draw(st.sampled_from(DTYPES)), shape, draw(st.integers(0, 9)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


texts = st.text(st.characters(exclude_categories=()), max_size=8)
zones = st.sampled_from([None, dt.timezone.utc, dt.timezone(dt.timedelta(minutes=-90))])
keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    texts,
    st.binary(max_size=4),
    st.tuples(st.integers(), texts),
)
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.dates(),
    st.times(timezones=zones),
    st.datetimes(timezones=zones),
    st.timedeltas(),
    tensors(),
    hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)),
    hnp.scalar_dtypes().flatmap(hnp.from_dtype),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(lambda items: collections.deque(items, 5)),
        st.sets(keys, max_size=4),
        st.frozensets(keys, max_size=4),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict),
        st.dictionaries(keys, st.integers(), max_size=4).map(collections.Counter),
        st.dictionaries(texts, inner, max_size=4).map(lambda items: Namespace(**items)),
    ),
    max_leaves=12,
)


@settings(SEEDED, max_examples=400)
@given(trees)
def test_any_tree_comes_back_with_its_types_and_bits(tree):
    assert_identical(round_trip(tree), tree)


VALUES = [
    -(10**4000),
    -0.0,
    "\ud83d\ude00",
    {"tensor": "not one", "dict": [], "__metadata__": torch.ones(1)},
    {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, 1: torch.ones(2), "1": torch.ones(3)},
    b"x" * 10_000,
    bytearray(b"abc"),
    range(2, 2**70, 3),
    slice(None, 2),
    collections.defaultdict(list, a=[1]),
    SimpleNamespace(a=1),
    Path("a/b"),
    PurePosixPath("/a"),
    PureWindowsPath(r"C:\a"),
    dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    torch.Size([2, 0]),
    torch.device("cuda", 3),
    torch.bfloat16,
    torch.channels_last,
    torch.sparse_coo,
    torch.per_channel_affine,
    torch.__version__,
    torch.nn.Parameter(torch.ones(2)),
    torch.nn.Parameter(torch.ones(2), requires_grad=False),
    torch.ones(2, requires_grad=True),
    torch.nn.BatchNorm1d(2).state_dict(),
    np.dtype(">i2"),
    np.str_(""),
    np.bytes_(b"a"),
    np.array(["a", "bcd"]),
    np.zeros(2, [("a", "<f4"), ("b", "u1", (3,))]),
    np.arange(6).reshape(2, 3).T,
    np.arange(6)[::-2],
    np.broadcast_to(np.float32(1), (2, 2)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_that_people_store_comes_back(value):
    assert_identical(round_trip([value]), [value])


def test_a_loaded_array_can_be_written_to():
    array = round_trip(np.arange(3.0))
    array += 1
    assert array.tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)], ids=str)
def test_every_dtype_comes_back(dtype, shape):
    tensor = random_tensor(dtype, shape)
    assert_identical(round_trip(tensor), tensor)


VIEWS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3),
    "expanded": lambda t: t[:1].expand(4, -1, -1, -1),
    "strided": lambda t: t[:, ::2, 1:],
    "conjugate": lambda t: t.conj(),
    "negative": lambda t: t.conj().imag,
    "wide and permuted": lambda t: t.to(torch.complex128).permute(2, 0, 3, 1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_keeps_its_values_across_stages_and_chunks(view, monkeypatch):
    monkeypatch.setattr(memory, "_STAGE_BYTES", 100)
    monkeypatch.setattr(writer, "_SMALL_BYTES", 16)
    monkeypatch.setattr(writer, "CHUNK_BYTES", 250)
    tensor = view(torch.randn(3, 4, 5, 6, dtype=torch.complex64))
    assert_identical(round_trip(tensor), tensor)


@pytest.mark.parametrize("name", ["channels_last", "transposed", "wide and permuted"])
def test_a_permuted_tensor_keeps_its_memory_order(name):
    tensor = VIEWS[name](torch.randn(3, 4, 5, 6))
    assert round_trip(tensor).stride() == tensor.stride()


@pytest.mark.parametrize("shape", [(6, 4), (50, 33), (300, 200)], ids=str)
def test_a_slice_of_a_permuted_tensor_multiplies_to_the_same_bits(shape):
    matrix = torch.randn(shape)
    basis = torch.linalg.svd(matrix, full_matrices=False).Vh[: shape[1] // 2]  # as GaLore keeps
    back = round_trip(basis)
    assert back.T.is_contiguous()
    assert_identical(matrix @ back.T @ back, matrix @ basis.T @ basis)


def test_only_a_views_own_bytes_are_written():
    assert len(saved(torch.zeros(1_000_000)[5:9])) < 2000


def test_tied_tensors_are_stored_once_and_come_back_tied():
    weight = torch.nn.Parameter(torch.randn(100, 100))
    tree = {"a": weight.detach(), "b": weight.detach(), "p": weight, "t": weight.detach().T}
    assert len(saved(tree)) < 2.1 * weight.nbytes
    back = round_trip(tree)
    assert_identical(back, tree)
    assert back["a"] is back["b"]
    assert back["p"].data_ptr() == back["a"].data_ptr() != back["t"].data_ptr()


def test_empty_tensors_are_not_taken_for_tied():
    a, b = round_trip([torch.empty(0), torch.empty(0)])
    assert a is not b


def test_saving_leaves_a_tensor_resizable():
    tensor = torch.ones(4)
    saved(tensor)
    assert round_trip(tensor.resize_(1000)).resize_(100_000).numel() == 100_000


LAYOUTS = {
    "coo": lambda t: t.to_sparse(),
    "uncoalesced": lambda t: torch.sparse_coo_tensor([[0, 0]], t[:2], (3, 4)),
    "complex coo": lambda t: t.to(torch.complex128).to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "csc": lambda t: t.to_sparse_csc(),
    "bsr": lambda t: t.to_sparse_bsr((2, 2)),
    "bsc": lambda t: t.to_sparse_bsc((2, 2)),
    "mkldnn": lambda t: t.to_mkldnn(),
    "quantized": lambda t: torch.quantize_per_tensor(t, 0.1, 3, torch.quint8),
    "per channel": lambda t: torch.quantize_per_channel(
        t, torch.rand(4) + 0.1, torch.arange(4), 1, torch.qint8
    ),
    "nested": lambda t: torch.nested.nested_tensor([t[:1], t[1:]]),
    "jagged": lambda t: torch.nested.nested_tensor([t[:1], t[1:]], layout=torch.jagged),
}


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_comes_back(convert):
    def plain(tensor):
        if tensor.is_nested:
            return [bits(part) for part in tensor.unbind()]
        return bits(tensor.dequantize() if tensor.is_quantized else tensor.to_dense())

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensor = convert(torch.randn(4, 4).relu())
    back = round_trip(tensor)
    assert (back.layout, back.dtype, plain(back)) == (tensor.layout, tensor.dtype, plain(tensor))
    assert not tensor.is_sparse or back.is_coalesced() == tensor.is_coalesced()


class Point:
    x: int = 0


class Subclass(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {
    "module": (lambda: torch.nn.Linear(1, 1), r"state_dict\(\)"),
    "omegaconf": (lambda: OmegaConf.create({"a": 1}), "to_container"),
    "object": (Point, r"register_type\(Point\)"),
    "namedtuple": (lambda: collections.namedtuple("P", "x")(1), "could not find its class"),
    "enum": (lambda: enum.IntEnum("E", "a").a, r"register_type\(E\)"),
    "function": (lambda: len, "It is code"),
    "factory": (lambda: collections.defaultdict(lambda: 0), "plain dict"),
    "object array": (lambda: np.array([None]), "tolist"),
    "meta": (lambda: torch.ones(1, device="meta"), "meta device"),
    "lazy": (torch.nn.UninitializedParameter, "no values yet"),
    "subclass": (lambda: torch.ones(1).as_subclass(Subclass), "plain tensor"),
    "freed": (freed, "freed"),
}


@pytest.mark.parametrize(("make", "remedy"), REFUSED.values(), ids=REFUSED)
def test_another_type_is_refused_with_its_path_and_a_remedy(make, remedy, tmp_path):
    with pytest.raises(safeckpt.UnsupportedTypeError, match=rf"obj\['a'\]\[1\] .*{remedy}"):
        safeckpt.save({"a": [0, make()]}, tmp_path / "file")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:The state is nested")
@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: collections.OrderedDict(k=v)])
@pytest.mark.parametrize("leaf", [torch.ones(1), np.zeros(1, [("a", "u1")]), dt.datetime.min])
def test_whatever_depth_is_saved_can_be_read(wrap, leaf):
    value, refused = leaf, 0
    for depth in range(1, MAX_DEPTH + 2):
        value = wrap(value)
        if depth > MAX_DEPTH - 4:
            try:
                assert_identical(round_trip(value), value)
            except safeckpt.UnsupportedTypeError:
                refused += 1
    assert 1 <= refused <= 3


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(safeckpt.UnsupportedTypeError, match="contains itself"):
        saved(cycle)


def test_a_manifest_over_the_limit_is_refused_at_the_save(monkeypatch, tmp_path):
    monkeypatch.setattr("safeckpt.format.manifest.MAX_MANIFEST_BYTES", 50_000)
    manager = safeckpt.CheckpointManager(tmp_path)
    manager.extra["losses"] = [0.125] * 10_000
    with pytest.raises(safeckpt.UnsupportedTypeError, match="limit is 50,000"):
        manager.save()
    assert not list(tmp_path.glob("step-*"))
