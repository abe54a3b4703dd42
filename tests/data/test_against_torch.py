"""Where nothing is random, the batches are torch's, and a resume from any step gives the rest."""

import itertools
import random

import pytest
from torch.utils import data

from safeckpt import DataLoader
from tests.data import shapes
from tests.data.samples import plain

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

EPOCHS = 3
MOST = 8  # torch's BatchSampler rewinds a self-iterator at every batch, and so never ends
ROLES = ["stream", "sampler", "batch sampler"]


def draw(chance, role, protocol, order, workers):
    """A function that gives the arguments of a loader."""
    length, size = chance.randint(4, 7), chance.choice([None, 2, 3])
    options = {"num_workers": workers, "persistent_workers": workers > 0 and chance.random() < 0.7}
    if role != "batch sampler":
        options |= {"batch_size": size, "drop_last": bool(size) and chance.random() < 0.5}
    if role == "sampler" and protocol.__name__ == "GivesOnlyNext":
        options |= {"batch_size": None, "drop_last": False}  # or torch refuses it
    rows = chance.choice(shapes.MAPS)

    def arguments():
        if role == "stream":
            stream = shapes.combined(protocol, order, data.IterableDataset)
            return {**options, "dataset": stream(list(range(length)))}
        items = list(range(length)) if role == "sampler" else [[0, 3], [1], [length - 1, 2, 0]]
        sampler = shapes.combined(protocol, order)(items)
        return {**options, "dataset": rows(length), role.replace(" ", "_"): sampler}

    return arguments


def torchs(arguments):
    options = arguments()
    loader = data.DataLoader(**options)
    if not loader.num_workers or isinstance(loader.dataset, data.IterableDataset):
        return [plain(batch) for _ in range(EPOCHS) for batch in itertools.islice(loader, MOST)]
    # With workers torch calls iter(sampler) twice and reads past a break, which moves a sampler's
    # count. Ours gives the order that torch gives without workers, so its workers get that here.
    is_batched, current, found = loader.batch_sampler is not None, [], []
    source = loader.batch_sampler if is_batched else loader.sampler
    sampling = (
        {"batch_sampler": current} if is_batched else {"sampler": current, "batch_size": None}
    )
    kept = {name: options[name] for name in ("dataset", "num_workers", "persistent_workers")}
    loader = data.DataLoader(**kept, **sampling)
    for _ in range(EPOCHS):
        current[:] = map(next, itertools.repeat(iter(source), MOST))
        found += map(plain, loader)
    return found


def check(arguments):
    loader, seen, saves = (
        DataLoader(**arguments(), fingerprint=not arguments()["num_workers"]),
        [],
        [],
    )
    for epoch in loader.epochs(EPOCHS):
        for batch in loader.take(MOST):
            seen.append(plain(batch))
            saves.append((epoch, len(seen), loader.state_dict()))
        saves.append((epoch, len(seen), loader.state_dict()))
    assert seen == torchs(arguments)
    ends = {epoch: count for epoch, count, _ in saves}
    for epoch, count, state in saves:
        resumed = DataLoader(**arguments(), fingerprint=not loader.num_workers)
        resumed.load_state_dict(state)
        last = min(epoch + 1, EPOCHS - 1) if loader.num_workers else EPOCHS - 1
        rest = [plain(batch) for _ in resumed.epochs(last + 1) for batch in resumed.take(MOST)]
        assert rest == seen[count : ends[last]], f"saved after batch {count}, in epoch {epoch}"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", shapes.PROTOCOLS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("role", ROLES)
def test_without_workers(role, protocol):
    for order in shapes.ORDERS:
        chance = random.Random(role + protocol.__name__ + order.__name__)
        check(draw(chance, role, protocol, order, 0))


@pytest.mark.parametrize("role", ["sampler", "batch sampler"])
def test_a_samplers_state_that_only_state_dict_shows(role):
    check(draw(random.Random(0), role, shapes.Generator, shapes.Hidden, 0))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18))
def test_with_workers(seed):
    chance = random.Random(seed)
    role = "stream" if seed < 9 else ROLES[1 + seed % 2]
    protocol, order = shapes.PROTOCOLS[seed % 9], shapes.ORDERS[1 + seed % 6]
    check(draw(chance, role, protocol, order, chance.randint(1, 2)))
