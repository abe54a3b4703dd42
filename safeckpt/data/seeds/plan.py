"""The seeds of a loader, and from them those of each pass. They are part of the format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safeckpt import rng
from safeckpt.data.seeds.digests import digest_of
from safeckpt.data.seeds.reach import Found
from safeckpt.data.seeds.streams import GLOBALS
from safeckpt.rng import derive_seed


@dataclass(frozen=True)
class Plan:
    """Of one pass."""

    epoch: int
    world_size: int
    seed: int  # of this rank
    common_seed: int  # for what every rank and worker must see alike
    shard_seed: int  # the same, for what shards by `process_index`
    #: By generator, for a sampler on one of several ranks: alike where those were seeded alike.
    sampler_seeds: Mapping[str, int]


@dataclass
class Seeds:
    seed: int
    is_given: bool  # by the script, as opposed to drawn
    built: int  # a digest of the generators that ranks must share, as they were built
    held: dict[str, int]  # the same for each generator of the sampler
    common: int | None = None  # once restored
    #: Digests of the global generators as the first pass began, where torch would have drawn.
    drawn: dict[str, int] | None = None

    @classmethod
    def of(cls, seed: int, is_given: bool, common: list[Found], held: list[Found]) -> "Seeds":
        built = digest_of([rng.get_state(found.value) for found in common])
        each = {found.path: digest_of(rng.get_state(found.value)) for found in held}
        return cls(seed, is_given, built, each)

    def common_seed(self, ranks: int) -> int:
        """A seed on which the ranks agree, though each may have drawn its own."""
        if self.common is not None:
            return self.common
        return self.built if ranks > 1 else self.seed

    def plan(
        self, key: tuple[int, int], world: tuple[int, int], shards: int, is_custom: bool
    ) -> Plan:
        """``is_custom`` says that the sampler is not torch's, so that it may shard in any way."""
        rank, size = world
        origins = {}
        if size > 1 and self.drawn is None:
            state = rng.get_global_state()
            self.drawn = {name: digest_of(state[name]) for name in GLOBALS}
        if self.drawn is not None:
            origins = {**(self.drawn if is_custom or not self.is_given else {}), **self.held}
        return Plan(
            key[0],
            size,
            derive_seed(self.seed, *key, rank),
            derive_seed(self.common_seed(max(shards, size)), *key),
            derive_seed(self.built, *key),
            {name: derive_seed(origin, *key) for name, origin in origins.items()},
        )

    def capture(self) -> dict[str, Any]:
        return {"built": self.built, "held": self.held, "drawn": self.drawn}

    def load(self, state: Mapping[str, Any], rank: int) -> None:
        if saved := state.get("origins"):
            held, drawn = {**self.held, **saved["held"]}, saved["drawn"]
            if state["rank"] != rank:  # a new one: it differs where the script seeds it otherwise
                held = self.held
                if drawn and (self.is_given or self.seed != state["seed"]):
                    drawn = {name: derive_seed(origin, rank) for name, origin in drawn.items()}
            self.built, self.held, self.drawn = saved["built"], held, drawn
        self.seed, self.common = state["seed"], state["common_seed"]
