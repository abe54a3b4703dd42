"""Every save of every loop shape resumes to the log of the run that was never stopped."""

import functools
import random

import pytest
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from safeckpt import DataLoader
from tests.data import loops, samples
from tests.data.loops import SHAPES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture
def play(tmp_path):
    return functools.partial(loops.play, tmp_path)


def shuffled(*lengths):
    return lambda: [DataLoader(samples.Noisy(n), 3, shuffle=True) for n in lengths]


LENGTHS = pytest.mark.parametrize("lengths", [(10, 7), (7, 12)], ids=["a longer", "b longer"])


@LENGTHS
@pytest.mark.parametrize("shape", SHAPES)
def test_every_save_resumes_exactly(play, shape, lengths):
    whole = play(shape, shuffled(*lengths), saving=True)
    assert len(whole.log) >= 6
    for number, saved in enumerate(whole.saves):
        assert play(shape, shuffled(*lengths), saved).log == whole.log, f"save {number}"


@LENGTHS
@pytest.mark.parametrize("shape", SHAPES)
def test_a_run_stopped_at_any_step_can_be_extended(play, shape, lengths):
    whole = play(shape, shuffled(*lengths))
    for limit in range(1, whole.small["step"]):
        stopped = play(shape, shuffled(*lengths), limit=limit)
        assert len(stopped.log) < len(whole.log)
        assert play(shape, shuffled(*lengths), stopped.saves[-1]).log == whole.log, limit


@pytest.mark.parametrize("shape", SHAPES)
def test_a_run_that_is_resumed_after_every_save_stays_exact(play, shape):
    run = whole = play(shape, shuffled(10, 7), saving=True)
    done = 0
    while later := [saved for saved in run.saves if len(saved.log) > done]:
        done = len(later[0].log)
        run = play(shape, shuffled(10, 7), later[0], saving=True)
        assert run.log == whole.log
    assert done == len(whole.log)


# With these, a pass depends on how the one before it ended, which a look at the data changes.
SELF_CHANGING = ("buckets", "continuing", "restarting")
LOOKING = (
    *(loops.peeks_before, loops.tutorial_peek, loops.looks_above, loops.held),
    *(loops.validation_above, loops.validation_inside, loops.second_stream_per_epoch),
)


def draw_loader(chance, shape):
    """A function that builds a loader, with another worker count where that may change."""
    length, size = chance.randint(7, 12), chance.randint(2, 3)
    kinds = ["shuffle", "generator", "lazy", "weighted", "distributed", "unbatched", "buffered"]
    kind = chance.choice(kinds + ([] if shape in LOOKING else list(SELF_CHANGING)))
    workers = chance.choice([0] * 6 + [1, 2])
    persistent, drop_last, mixing = (chance.random() < 0.4 for _ in range(3))
    ballast = chance.choice([0, 10_000])

    def build(resumed):
        dataset, options = samples.Noisy(length), {"batch_size": size, "drop_last": drop_last}
        count = (workers + 1) % 3 if resumed and workers else workers
        if kind in ("buffered", "restarting", "continuing"):
            count = workers
            dataset = {
                "buffered": samples.Buffered(length + 3),
                "restarting": samples.Restarting(length + 3, ballast),
                "continuing": samples.Continuing(length + 3),
            }[kind]
        elif kind == "buckets":
            options = {"batch_sampler": samples.Buckets(length)}
        elif kind == "unbatched":
            options = {"batch_size": None, "sampler": samples.Lazy(length // 2)}
        else:
            options |= {
                "shuffle": {"shuffle": True},
                "generator": {
                    "shuffle": True,
                    "generator": torch.Generator().manual_seed(int(resumed)),
                },
                "lazy": {"sampler": samples.Lazy(length)},
                "weighted": {"sampler": WeightedRandomSampler(range(1, length + 1), length)},
                "distributed": {"sampler": DistributedSampler(samples.Noisy(length), 1, 0)},
            }[kind]
        if mixing and kind != "unbatched":
            options["collate_fn"] = samples.mixup
        return DataLoader(
            dataset, num_workers=count, persistent_workers=persistent and count > 0, **options
        )

    return build


@pytest.mark.parametrize("seed", range(60))
def test_drawn_loaders_loops_and_stops_resume_exactly(play, seed):
    chance = random.Random(seed)
    shape = SHAPES[seed % len(SHAPES)]
    builders = draw_loader(chance, shape), draw_loader(chance, shape)

    def first():
        return [build(False) for build in builders]

    def again():
        return [build(True) for build in builders]

    whole = play(shape, first, saving=True)
    resumed = play(shape, again, chance.choice(whole.saves[:-2]), saving=True)
    assert resumed.log == whole.log
    assert play(shape, first, chance.choice(resumed.saves)).log == whole.log
    stopped = play(shape, first, limit=chance.randrange(1, whole.small["step"]))
    assert play(shape, again, stopped.saves[-1]).log == whole.log
