"""Reading, setting and seeding random generators, the global ones included."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

Generator: TypeAlias = (
    "torch.Generator | np.random.Generator | np.random.RandomState | random.Random"
)
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def derive_seed(*parts: object) -> int:
    """A 64-bit seed that depends on the ``repr`` of each part, and on nothing else."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def get_state(generator: Generator) -> Any:
    """A copy of the generator's state, in types that a checkpoint can hold."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    """Put back what ``get_state`` gave."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def reseed(generator: Generator, seed: int) -> None:
    """Start the generator, in place, on the stream of a 64-bit seed."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state({**kind(seed).state, "has_gauss": 0, "gauss": 0.0})
    else:
        generator.seed(seed)


def started_accelerators() -> dict[str, Any]:
    """The device modules whose generators can be read without starting a device."""
    found = {kind: getattr(torch, kind) for kind in ("cuda", "xpu")}
    found = {kind: module for kind, module in found.items() if module.is_initialized()}
    if torch.backends.mps.is_available():
        found["mps"] = torch.mps
    return found


def _current_device(module: Any) -> int:
    return module.current_device() if hasattr(module, "current_device") else 0


def get_global_state() -> dict[str, Any]:
    """The state of python's, numpy's and torch's global generators."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": {
            kind: {
                "current": _current_device(module),
                "states": [module.get_rng_state(i) for i in range(module.device_count())],
            }
            for kind, module in started_accelerators().items()
        },
    }


def set_global_state(state: dict[str, Any]) -> None:
    """Put back what ``get_global_state`` gave, for the devices that this process has.

    The stream of the device that was current goes to the one that is current now, since a rank
    may land on another index.
    """
    random.setstate(state["python"])
    kind = state["numpy"]["bit_generator"]
    if type(np.random.mtrand.get_bit_generator()).__name__ != kind:
        np.random.mtrand.set_bit_generator(_BIT_GENERATORS[kind]())
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    in_use = started_accelerators()
    for kind in ("cuda", "xpu", "mps"):
        saved, module = state["devices"].get(kind), getattr(torch, kind)
        if saved is None or not module.is_available():
            continue
        states = dict(enumerate(saved["states"]))
        then = saved["current"]
        now = _current_device(module) if kind in in_use else then
        if kind not in in_use:  # or a manual_seed() that waits for the device would come after us
            module.init()
        states[then], states[now] = states.get(now), states[then]
        for index, stream in states.items():
            if stream is not None and index < module.device_count():
                module.set_rng_state(stream, index)


@contextlib.contextmanager
def preserved() -> Iterator[dict[str, Any]]:
    """Gives the global state, and undoes whatever the block draws."""
    state = get_global_state()
    try:
        yield state
    finally:
        set_global_state(state)


def reseed_global(seed: int) -> None:
    """Start every global generator on a stream derived from ``seed``."""
    random.seed(derive_seed(seed, "python"))
    np.random.seed(derive_seed(seed, "numpy") >> 32)
    torch.manual_seed(derive_seed(seed, "torch"))


_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
