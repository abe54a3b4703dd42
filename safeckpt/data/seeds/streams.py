"""Random streams of the loader's own, which stand in for the training loop's while data loads."""

import ctypes
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from safeckpt import rng
from safeckpt.data.seeds.reach import Found
from safeckpt.data.seeds.threads import LoopThread

GLOBALS = "python", "numpy", "torch"
_MT19937_STATE = ctypes.c_char * 2500  # 624 words and an index


class Streams:
    """Inside ``with``, the global generators and the given ones are on private streams.

    On the way out they are as they were. With ``lasting``, the private streams go on in the next
    ``with`` from where they stopped; without it they have to be seeded each time. In a worker no
    training loop needs guarding, so ``guard=False`` makes ``with`` do nothing. So does a thread to
    which ``loop`` does not lend the generators.
    """

    def __init__(
        self,
        held: Sequence[Found],
        *,
        lasting: bool,
        guard: bool = True,
        loop: LoopThread | None = None,
    ) -> None:
        self._held = {found.path: found.value for found in held}
        if torch.cuda.is_initialized():
            self._held["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        self._lasting, self._guard, self._loop = lasting, guard, loop if guard else None
        self._bits = np.random.MT19937(0)
        self._outer: Any = None
        self._own: Any = None
        self._is_inside, self._insists = True, False
        if not guard:
            set_bit_generator(self._bits)

    def insisting(self) -> "Streams":
        """For one ``with`` that decides the order of a pass, and so is seeded on any thread."""
        self._insists = True
        return self

    def __enter__(self) -> None:
        self._is_inside = self._loop is None or self._loop.lends_generators() or self._insists
        self._insists = False
        if self._guard and self._is_inside:
            self._outer = self._take()
            if self._own is None:
                set_bit_generator(self._bits)
            else:
                self._put(self._own)

    def __exit__(self, *exception: object) -> None:
        if self._guard and self._is_inside:
            if self._lasting:
                self._own = self._take()
            self._put(self._outer)

    def seed(self, seed: int, but: Mapping[str, int] = {}) -> None:
        """Start every stream anew, those in ``but`` from seeds of their own.

        Call it, and the methods below, inside ``with``.
        """
        if not self._is_inside:
            return
        random.seed(but.get("python", seed))
        # Both are Mersenne twisters that read 32 bits: the same half would give the same stream.
        np.random.seed(but.get("numpy", seed) >> 32)
        torch.default_generator.manual_seed(but.get("torch", seed))
        for path, generator in self._held.items():
            rng.reseed(generator, rng.derive_seed(but.get(path, seed), path))

    def state(self) -> dict[str, Any]:
        """Where the streams stand, in types that a checkpoint can hold and that pickle quickly."""
        version, words, gaussian = random.getstate()
        held = {path: rng.get_state(generator) for path, generator in self._held.items()}
        return {
            "python": (version, np.array(words, dtype=np.uint32), gaussian),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state().numpy(),
            "held": held,
        }

    def state_outside(self) -> dict[str, Any]:
        """The same, of lasting streams, from outside ``with``."""
        with self.insisting():
            return self.state()

    def set_state(self, state: dict[str, Any]) -> None:
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words.tolist()), gaussian))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(torch.tensor(state["torch"], device="cpu"))
        for path, generator in self._held.items():
            if path in state["held"]:
                rng.set_state(generator, state["held"][path])

    def _take(self) -> tuple[Any, ...]:
        bits = get_bit_generator()
        return (
            random.getstate(),
            bits,
            _take_gaussian(bits),
            torch.default_generator.get_state(),
            [rng.get_state(generator) for generator in self._held.values()],
        )

    def _put(self, taken: tuple[Any, ...]) -> None:
        python, bits, gaussian, tensor, held = taken
        random.setstate(python)
        set_bit_generator(bits)
        if gaussian is not None:
            np.random.set_state({**bits.state, "has_gauss": 1, "gauss": gaussian})
        torch.default_generator.set_state(tensor)
        for generator, state in zip(self._held.values(), held, strict=True):
            rng.set_state(generator, state)


def _take_gaussian(bits: Any) -> float | None:
    """The spare normal draw that numpy keeps, and loses when its bit generator is swapped.

    Asking for the state takes longer than all the rest of a swap. A draw that moves no bits was
    the spare one.
    """
    if type(bits) is not np.random.MT19937:
        state = np.random.get_state(legacy=False)
        return state["gauss"] if state["has_gauss"] else None
    memory = _MT19937_STATE.from_address(bits.ctypes.state_address)
    before = memory.raw
    value = np.random.standard_normal()
    if memory.raw == before:
        return value
    memory.raw = before
    return None
