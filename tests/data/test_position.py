"""Where a save resumes, and what may change on the way."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

from safeckpt import CheckpointWarning, DataLoader, FormatVersionError, MismatchError
from tests.data import loops, samples
from tests.data.samples import draws, ids, read, seed_all


def build(length=12, size=3, **options):
    return DataLoader(samples.Noisy(length), size, **{"shuffle": True, "seed": 0, **options})


def advanced(loader, batches):
    """The batches that were taken, and the state then."""
    iterator = iter(loader)
    return read(itertools.islice(iterator, batches)), loader.state_dict()


def at(loader, stopping=False):
    resumed = build()
    resumed.load_state_dict(loader._capture(stopping=stopping))
    return resumed.epoch, resumed.position


def test_a_save_inside_the_inner_loop_resumes_in_that_pass_and_one_after_it_in_the_next():
    loader, seen = build(6), []
    for _ in loader.epochs(2):
        seen.append((loader.epoch, loader.position))
        seen += [(loader.epoch, loader.position) for _ in loader]
        seen.append((loader.epoch, loader.position))
    assert seen == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 0), (1, 1), (1, 2), (2, 0)]


def test_a_break_ends_the_epoch_unless_training_stops():
    loader = build()
    for _ in loader.epochs(5):
        for _ in loader:
            if loader.position == 2:
                break
        assert at(loader) == (1, 0)
        assert at(loader, stopping=True) == (0, 2)
        break
    assert at(loader) == (0, 2)
    assert [len(read(loader)) for _ in loader.epochs(2)] == [2, 4]


def test_a_finished_run_trains_no_further_and_looks_after_it_do_not_count():
    loader, resumed = build(), build()
    for _ in loader.epochs(2):
        next(iter(loader))
    read(loader)
    resumed.load_state_dict(loader._capture(stopping=True))
    assert list(resumed.epochs(2)) == []
    assert list(resumed.epochs(4)) == [2, 3]


def test_a_peek_changes_nothing_even_if_a_save_follows_it():
    calm, peeked, resumed = build(), build(), build()
    next(iter(peeked))
    resumed.load_state_dict(peeked.state_dict())
    expected = [read(calm) for _ in calm.epochs(2)]
    assert [read(peeked) for _ in peeked.epochs(2)] == expected
    assert [read(resumed) for _ in resumed.epochs(2)] == expected


def test_only_the_first_iter_after_a_restore_continues():
    loader = build()
    loader.load_state_dict(advanced(build(), 3)[1])
    assert [len(read(loader)) for _ in range(2)] == [1, 4]


def test_a_state_from_a_plain_loop_resumes_under_epochs_and_back():
    whole, first, second, third = build(), build(), build(), build()
    expected = read(whole) + read(whole)
    seen = read(first)
    taken, state = advanced(first, 1)
    second.load_state_dict(state)
    for epoch in second.epochs(2):
        more, state = advanced(second, 1)
        assert epoch == 1
    third.load_state_dict(state)
    assert seen + taken + more + read(third) == expected


def test_without_a_manager_the_code_above_runs_under_its_old_random_state():
    seed_all(0)
    loader = build()
    for _ in loader.epochs(1):
        above = draws()
        state = advanced(loader, 1)[1]
    resumed = build()
    resumed.load_state_dict(state)
    seed_all(1)
    inside = draws()
    seed_all(1)
    for _ in resumed.epochs(1):
        assert draws() == above
        assert next(draws() for _ in resumed) == inside


@pytest.mark.parametrize("leave", [False, True])
def test_a_rollback_inside_the_loop_goes_back(leave):
    whole, loader, seen, state, rolled = build(), build(), [], None, False
    for _ in loader.epochs(3):
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) == 2:
                state = loader.state_dict()
            if len(seen) == 7 and not rolled:
                loader.load_state_dict(state)
                seen, rolled = seen[:2], True
                if leave:
                    break
    assert seen == [batch for _ in whole.epochs(3) for batch in read(whole)]


def test_a_look_that_is_not_repeated_on_resume_is_reported():
    loader, resumed = build(), build()
    for _ in loader.epochs(1):
        next(iter(loader))
        state = advanced(loader, 2)[1]
    resumed.load_state_dict(state)
    with pytest.warns(CheckpointWarning, match="did not resume exactly"):
        [read(resumed) for _ in resumed.epochs(1)]


def test_two_passes_at_once_both_resume():
    loader, resumed = build(), build()
    pairs = zip(loader, loader, strict=True)
    next(pairs)
    resumed.load_state_dict(loader.state_dict())
    assert read(zip(resumed, resumed, strict=True)) == read(pairs)


def test_a_resume_reads_no_skipped_sample():
    asked = []

    class Counting(data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            asked.append(index)
            return index

    first, resumed = (DataLoader(Counting(), 10, True, fingerprint=False) for _ in range(2))
    resumed.load_state_dict(advanced(first, 60)[1])
    read(resumed)
    assert sorted(asked) == list(range(1000))


@pytest.mark.parametrize("size", [1, 2, 5, 50])
def test_another_batch_size_gives_each_remaining_sample_once(size):
    taken, state = advanced(build(20), 3)
    resumed = build(20, size)
    resumed.load_state_dict(state)
    assert ids(taken) + ids(resumed) == ids(build(20))


def test_a_batch_sampler_goes_on_from_the_same_sample_and_keeps_its_empty_batches():
    def loader(batches):
        return DataLoader(range(9), batch_sampler=batches, collate_fn=list)

    batches = [[0, 1], [], [], [2, 3, 4], [], [5]]
    for count in range(len(batches) + 1):
        resumed = loader(batches)
        resumed.load_state_dict(advanced(loader(batches), count)[1])
        assert read(resumed) == batches[count:]
    resumed = loader([[0, 1, 2], [3, 4, 5]])
    resumed.load_state_dict(advanced(loader(batches), 1)[1])
    assert read(resumed) == [[2], [3, 4, 5]]


def world(size, length, states=None, batch=2, drop_last=False):
    loaders = []
    for rank in range(size):
        sampler = data.DistributedSampler(range(length), size, rank)
        loader = DataLoader(range(length), batch, sampler=sampler, drop_last=drop_last)
        samples.on_rank(loader, rank, size)
        if states:
            loader.load_state_dict(states[rank % len(states)])
        loaders.append(loader)
    return loaders


def flat(ranks):
    return sorted(index for batches in ranks for batch in batches for index in batch)


@pytest.mark.parametrize("sizes", [(2, 3, 4), (4, 2, 1), (1, 4, 3), (3, 2, 2)])
def test_other_world_sizes_give_each_remaining_sample_once(sizes):
    seen, states = [], None
    for size in sizes[:-1]:
        taken, states = zip(*(advanced(one, 3) for one in world(size, 60, states)), strict=True)
        seen += taken
    assert flat(seen + [read(one) for one in world(sizes[-1], 60, states, 30)]) == list(range(60))


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_equally_many_batches_in_a_world_of_another_size(drop_last):
    for length, steps, size in itertools.product((12, 13), range(1, 5), (3, 4)):
        if 4 * (steps - 1) >= length:
            continue
        taken, states = zip(*(advanced(one, steps) for one in world(2, length)), strict=True)
        rest = [read(one) for one in world(size, length, states, drop_last=drop_last)]
        assert len(set(map(len, rest))) == 1
        assert len(flat(rest)) < max(length - 4 * steps, 0) + 2 * size - 1
        assert drop_last or set(flat([*taken, *rest])) == set(range(length))
        assert 4 * steps < length or not flat(rest)


def test_another_length_in_mid_pass_is_refused_before_anything_changes():
    state, other = advanced(build(12), 1)[1], build(15, seed=4)
    with pytest.raises(MismatchError, match=r"12 samples.*15 now"):
        other.load_state_dict(state)
    assert read(other) == read(build(15, seed=4))


def test_a_dataset_that_the_loop_resizes_is_checked_when_its_pass_resumes():
    loader = build(6)
    loader.dataset.length = 12
    taken, state = advanced(loader, 1)
    resumed, forgetful = build(6, fingerprint=False), build(6, fingerprint=False)
    resumed.load_state_dict(state)
    resumed.dataset.length = 12
    assert sorted(ids(taken) + ids(resumed)) == list(range(12))
    forgetful.load_state_dict(state)
    with pytest.raises(MismatchError, match=r"12 samples.*6 now"):
        read(forgetful)


@pytest.mark.parametrize("state", [{}, None, {"version": 1}, {"_num_yielded": 3}])
def test_a_foreign_state_is_refused(state):
    with pytest.raises(MismatchError, match=r"not that of a safeckpt\.DataLoader"):
        build().load_state_dict(state)


def test_a_newer_state_is_refused():
    with pytest.raises(FormatVersionError, match="Upgrade"):
        build().load_state_dict({**build().state_dict(), "version": 3})


def leaves(tree):
    if type(tree) not in (dict, list, tuple):
        return [tree]
    parts = list(tree.values() if type(tree) is dict else tree)
    if type(tree) is not tuple:
        tree.clear()  # which must not reach the loader
    return [leaf for part in parts for leaf in leaves(part)]


def test_states_are_fresh_trees_of_plain_values_and_taking_them_changes_nothing(
    tmp_path, monkeypatch
):
    def loaders():
        a = DataLoader(samples.Noisy(), batch_sampler=samples.Buckets(10))
        return a, DataLoader(samples.Restarting(), 2)

    found, note = [], loops.Run.note

    def note_and_take(run, *values):
        note(run, *values)
        found.extend(leaves([one.state_dict() for one in (run.a, run.b)]))

    expected = loops.play(tmp_path, loops.zipped, loaders).log
    monkeypatch.setattr(loops.Run, "note", note_and_take)
    assert loops.play(tmp_path, loops.zipped, loaders).log == expected
    plain = {str, int, float, bool, bytes, type(None), np.ndarray, torch.Tensor}
    assert set(map(type, found)) <= plain
    assert all(len(leaf) == 0 for leaf in found if type(leaf) is bytes)  # no pickle


def test_a_samplers_saved_order_is_not_forced_on_a_sampler_that_is_built_otherwise():
    def loader(length):
        return DataLoader(range(length), batch_sampler=samples.Buckets(length), fingerprint=False)

    old, new = loader(9), loader(10)
    read(old)
    new.load_state_dict(old.state_dict())
    assert flat([read(new)]) == list(range(10))
