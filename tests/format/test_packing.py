"""Long containers are stored as columns, and come back as they were."""

import collections
import itertools
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import safeckpt
from safeckpt.format import packing
from tests.format import samples
from tests.format.samples import Box, Level, Progress, Span, Transition
from tests.format.support import assert_identical, split_file
from tests.format.test_codec import DTYPES, SEEDED, random_tensor, round_trip, saved

LONG = 20_000


def header_size(value):
    return int.from_bytes(saved(value)[:8], "little")


def pack_everything(patch):
    for name, least in (("LEAST_ITEMS", 1), ("_LEAST_NUMBERS", -math.inf), ("_LEAST_GROUP", 2)):
        patch.setattr(packing, name, least)
    patch.setattr(packing, "_BLOCK_BYTES", 64)
    patch.setattr(packing, "_ROW_BYTES", 32)


CONTAINERS = {
    "floats": lambda: [math.nan, -0.0, math.inf, *(random.random() for _ in range(LONG))],
    "ints": lambda: tuple(range(-(2**63), -(2**63) + LONG)),
    "ints and floats": lambda: [n if n % 3 else n / 1 for n in range(LONG)] + [None, True, 2**70],
    "numpy scalars": lambda: list(np.arange(LONG, dtype="f")),
    "text": lambda: [f"{n}é\ud83d" * 100 for n in range(LONG)],
    "set": lambda: set(range(0, 7 * LONG, 7)),
    "dict": lambda: collections.defaultdict(int, {f"id{n}": n for n in range(LONG)}),
    "counter": lambda: collections.Counter({(n, n): n for n in range(LONG)}),
    "records": lambda: [{"step": n, "loss": n / 3} for n in range(LONG)],
    "dataclasses": lambda: [Progress(n, [n / 2]) for n in range(LONG // 5)],
    "few long lists": lambda: [[0.5] * 1000 for _ in range(100)],
    "tensors": lambda: collections.deque(
        (
            Transition(torch.ones(2) * n, torch.tensor(n), None if n % 9 else torch.ones(2))
            for n in range(2000)
        ),
        5000,
    ),
    "every column": lambda: [row[:-1] for row in samples.rows(2000)],
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_a_long_container_comes_back_and_stays_out_of_the_manifest(make):
    value = make()
    assert header_size(value) < 16_000
    assert_identical(round_trip(value), value)


ARRAYS = st.builds(
    lambda dtype, shape, order, fill: np.full(shape, fill, dtype, order),
    st.sampled_from(["f4", ">i2", "?", "U1", "M8[s]"]),
    st.sampled_from([(), (0,), (2,), (2, 2), (40,)]),
    st.sampled_from("CF"),
    st.integers(0, 3),
)
ATOMS = [
    *(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(),
        st.text(max_size=2),
        st.binary(max_size=2),
    ),
    *(
        st.sampled_from(Level),
        st.builds(np.int16, st.integers(-9, 9)),
        st.builds(np.bool_, st.booleans()),
    ),
    *(ARRAYS, st.builds(random_tensor, st.sampled_from(DTYPES), st.sampled_from([(), (0,), (2,)]))),
    st.sampled_from(
        [np.timedelta64(1, "s"), np.timedelta64(1, "h"), np.str_("a"), torch.Size([1])]
    ),
]


@st.composite
def shapes(draw, depth=3):
    """A strategy for values that are mostly alike, as the rows of a history are."""
    if not depth or draw(st.integers(0, 3)) == 0:
        return draw(st.sampled_from(ATOMS))
    a, b = draw(shapes(depth - 1)), draw(shapes(depth - 1))
    keys = st.integers(0, 2) | st.sampled_from("ab")
    return draw(
        st.sampled_from(
            [
                *(a | b, st.tuples(a, b), st.fixed_dictionaries({"a": a}, optional={"b": b})),
                *(st.lists(a, max_size=3), st.lists(a, max_size=3).map(tuple)),
                *(st.dictionaries(keys, a, max_size=2), st.frozensets(keys)),
                *(st.builds(cls, a, b) for cls in (Span, Progress, Box)),
            ]
        )
    )


@settings(SEEDED, max_examples=150, phases=[Phase.generate])
@given(shapes().flatmap(lambda rows: st.lists(rows, min_size=2, max_size=8)))
def test_any_rows_come_back_from_columns(rows):
    with pytest.MonkeyPatch.context() as patch:
        pack_everything(patch)
        assert b"packed" in saved(rows)
        assert_identical(round_trip(rows), rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_of_every_dtype_come_back_from_a_long_list(dtype, monkeypatch):
    pack_everything(monkeypatch)
    tensors = [random_tensor(dtype, (2,), seed) for seed in range(3)]
    assert_identical(round_trip(tensors), tensors)


def test_tensors_are_packed_under_an_autocast_to_another_dtype():
    tensors = [torch.full((2,), at, dtype=torch.half) for at in range(3000)]
    with torch.autocast("cpu", torch.bfloat16):
        back = round_trip(tensors)
    assert_identical(back, tensors)


def test_a_state_that_two_transitions_share_is_stored_once_and_stays_shared():
    frames = [np.full(256, at, "f") for at in range(2001)]
    buffer = list(itertools.pairwise(frames))
    assert len(saved(buffer)) < 1.05 * sum(frame.nbytes for frame in frames)
    back = round_trip(buffer)
    assert back[0][1] is back[1][0]
    back[0][0][:] = -1
    assert back[0][1][0] == 1


def test_a_tensor_that_came_earlier_stays_tied_and_the_others_own_their_memory():
    tensors = [torch.ones(1) for _ in range(3000)]
    first, back = round_trip([tensors[7], tensors])
    assert back[7] is first
    assert back[8].untyped_storage().nbytes() == 4


def test_equal_containers_give_equal_bytes():
    words = [f"{n:040}" for n in range(5 * LONG)]
    assert split_file(saved(set(words)))[1] == split_file(saved({*reversed(words)}))[1]
    assert split_file(saved(samples.rows(1000)))[1] == split_file(saved(samples.rows(1000)))[1]


def test_an_item_that_cannot_be_stored_is_named_by_its_place():
    rows = [(n, {"f": 0.5}) for n in range(LONG)]
    rows[123][1]["f"] = print
    with pytest.raises(safeckpt.UnsupportedTypeError, match=r"obj\[123\]\[1\]\['f'\] is a"):
        saved(rows)


def test_a_long_list_that_is_full_of_itself_is_refused_at_once():
    rows = []
    rows += [rows] * 500
    with pytest.raises(safeckpt.UnsupportedTypeError, match="contains itself"):
        saved(rows)


class Tracked(torch.nn.Linear):
    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


def test_the_guard_looks_at_packed_tensors_and_not_at_packed_numbers(tmp_path):
    model = Tracked(1, 1)
    manager = safeckpt.CheckpointManager(tmp_path, model=model)
    model.history = [math.nan] * LONG
    manager.save()
    model.history = [torch.tensor(math.nan) for _ in range(3000)]
    with pytest.raises(safeckpt.NonFiniteError):
        manager.save()


def test_a_background_save_keeps_the_buffer_as_it_was_and_a_restore_fills_it_in_place(tmp_path):
    manager = safeckpt.CheckpointManager(tmp_path)
    losses, replay = [0.5] * LONG, collections.deque(samples.rows(1000), 1000)
    manager.extra.update(losses=losses, replay=replay)
    pending = manager.async_save()
    replay[0][0][:] = -1
    replay.append(None)
    losses.append(1)
    pending.result()
    manager.restore()
    assert manager.extra["losses"] is losses and manager.extra["replay"] is replay
    assert_identical([losses, list(replay)], [[0.5] * LONG, samples.rows(1000)])
