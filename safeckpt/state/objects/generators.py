"""Random generators: the global ones, and those that are registered."""

import copy
import random
from typing import Any

import numpy as np
import torch

from safeckpt import rng
from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved


class GlobalRandomAdapter(Adapter[None]):
    kind = "rng"

    def capture(self) -> Captured:
        return Captured(rng.get_global_state())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        if (seed := restoring.new_rank_seed) is not None:
            return lambda: rng.reseed_global(seed)
        random.Random(0).setstate(saved.state["python"])
        torch.Generator().set_state(saved.state["torch"])
        _check_numpy(saved.state["numpy"])
        return lambda: rng.set_global_state(saved.state)

    def rewind(self, mark: Any) -> None:
        rng.set_global_state(mark)


class GeneratorAdapter(Adapter[Any]):
    kind = "generator"

    def capture(self) -> Captured:
        return Captured(self.mark())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        target = self.target
        is_torch = isinstance(target, torch.Generator)
        try:
            _check_numpy(saved.state)
            rng.set_state(
                torch.Generator(target.device) if is_torch else copy.deepcopy(target), saved.state
            )
        except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
            restoring.problems.append(f"{self.name}: another kind of generator was saved: {error}")
        # One that all ranks had in step stays in step. One that each had for itself stays so too.
        seed = restoring.new_rank_seed
        if seed is not None and self.name in restoring.per_rank:
            return lambda: rng.reseed(target, rng.derive_seed(seed, self.name))
        return lambda: self.rewind(saved.state)

    def mark(self) -> Any:
        return rng.get_state(self.target)

    def rewind(self, mark: Any) -> None:
        rng.set_state(self.target, mark)


def _check_numpy(state: Any) -> None:
    """numpy takes the Mersenne Twister's position on trust, and would read past its key."""
    if isinstance(state, dict) and state["bit_generator"] == "MT19937":
        if not 0 <= state["state"]["pos"] <= len(state["state"]["key"]):
            raise ValueError("the position is outside the key")
        rng.set_state(np.random.Generator(np.random.MT19937(0)), state)
