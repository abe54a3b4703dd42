"""The checksum of a frozen tensor: its definition, and that blocks add up to the whole."""

import itertools
import math
import random

import pytest
import torch

from safeckpt.state import checksum
from safeckpt.state.checksum import Part, combine, measure

MASK = 2**64 - 1
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float,
    torch.double,
    torch.cdouble,
]


def weight(axis, index):
    x = ((axis << 48) + index + 1) * 0x9E3779B97F4A7C15 & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31 | 1


def by_definition(tensor):
    """As docs/format.md has it."""
    shape, size = list(tensor.shape) or [1], tensor.element_size()
    data = bytes(tensor.contiguous().flatten().view(torch.uint8).tolist())
    if size > 4:
        shape, size = [*shape, size // 4], 4
    words = (
        int.from_bytes(data[at : at + size], "little", signed=True)
        for at in range(0, len(data), size)
    )
    places = itertools.product(*map(range, shape))
    return (
        sum(
            w * math.prod(map(weight, itertools.count(), at))
            for w, at in zip(words, places, strict=True)
        )
        & MASK
    )


def sample(shape, dtype):
    values = torch.randn(shape)
    return values > 0 if dtype is torch.bool else (values * 9).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (7,), (5, 6), (1, 3, 4, 5)])
def test_it_is_as_defined_whatever_the_memory_order_and_the_step(monkeypatch, shape, dtype):
    tensor = sample(shape, dtype)
    order = list(reversed(range(len(shape))))
    turned = tensor.permute(order).contiguous().permute(order)
    assert measure(tensor).total == measure(turned).total == by_definition(tensor)
    monkeypatch.setattr(checksum, "_CPU_STEP", 2)
    assert measure(tensor).total == by_definition(tensor)


@pytest.mark.parametrize("seed", range(10))
def test_the_blocks_of_any_cut_add_up_and_replicas_count_once(seed):
    random.seed(seed)
    tensor = sample((5, 7, 3), random.choice(DTYPES))
    cuts = [sorted([0, *random.choices(range(size), k=2), size]) for size in tensor.shape]
    ranks = []
    for box in itertools.product(*([range(*ends) for ends in itertools.pairwise(c)] for c in cuts)):
        block = tensor[tuple(slice(each.start, each.stop) for each in box)]
        total = checksum._sum(block, [each.start for each in box])
        ranks.append({"w": Part(box, tensor.numel(), total)})
    assert combine(ranks * 2) == combine([{"w": measure(tensor)}]) != {}
    held = next(each for each in ranks if all(each["w"].box))
    assert combine([each for each in ranks if each != held]) == {}
    assert combine([*ranks, {"w": held["w"]._replace(total=1)}]) == {}


def test_a_flipped_bit_a_swap_a_transpose_and_a_change_of_sign_all_show():
    tensor = torch.randn(8, 8)
    changed = [tensor, -tensor, tensor.t(), tensor.flip(0), tensor.roll(1, 1)]
    for at, bit in itertools.product(range(64), range(32)):
        changed.append(tensor.clone())
        changed[-1].view(-1).view(torch.uint8)[4 * at + bit // 8] ^= 1 << bit % 8
    assert len({measure(each).total for each in changed}) == len(changed)
