"""track, take and set_epoch, and the warnings for loops that need them."""

import threading
import warnings
from functools import partial
from itertools import islice

import pytest
import torch

import safeckpt
from safeckpt import CheckpointWarning, DataLoader
from tests.compatibility.passes import Queue
from tests.data import loops, samples, wrappers
from tests.data.loops import forever
from tests.data.samples import draws, plain, read, seed_all
from tests.data.wrappers import Again, Eager, ahead, threaded

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WRAPPERS = {
    "none": lambda loader: loader,
    "one ahead": ahead,
    "given an iterator": lambda loader: ahead(iter(loader), 2),
    "past the end": partial(ahead, depth=9),
    "eager": Eager,
    "eager past the end": partial(Eager, depth=9),
    "a list": list,
}
LOADERS = {
    "shuffled": lambda: DataLoader(samples.Noisy(10), 3, shuffle=True, seed=0),
    "stream": lambda: DataLoader(samples.Restarting(10), 3, seed=0),
    "sampler with state": lambda: DataLoader(samples.Noisy(22), 2, sampler=Queue(), seed=0),
}


def build():
    return LOADERS["shuffled"]()


def epochs(loader, wrap, saves=None):
    seen = []
    for epoch in loader.epochs(3):
        for batch in wrap(loader):
            seen.append((epoch, loader.position, plain(batch)))
            if saves is not None:
                saves.append(loader.state_dict())
    return seen


def assert_exact(make, wrap, expected):
    saves = []
    assert epochs(make(), wrap, saves) == expected
    for count, state in enumerate(saves, 1):
        resumed = make()
        resumed.load_state_dict(state)
        assert epochs(resumed, wrap) == expected[count:], count


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_batch_counts_when_the_loop_gets_it(make, wrapper):
    assert_exact(make, lambda loader: loader.track(wrapper(loader)), epochs(make(), iter))


def test_it_has_the_wrappers_length_and_serves_every_epoch():
    loader = build()
    tracked = loader.track(Again(loader))
    assert len(tracked) == len(iter(loader.track(Again(build())))) == 4
    assert epochs(loader, lambda _: tracked) == epochs(build(), iter)


def tracked_epochs(run, wrap=Again):
    run.restore()
    for epoch in run.a.epochs(loops.EPOCHS):
        run.small["rate"] *= 0.5
        for batch in run.a.track(wrap(run.a)):
            run.train(run.a.position, batch, read(run.a) if run.small["step"] == 5 else None)
            if run.stopped:
                return
        run.end(epoch)


def eager_after_a_peek(run):
    run.restore()
    for epoch in run.a.epochs(loops.EPOCHS):
        kept = iter(run.a)
        local = plain(next(kept))
        del kept
        for batch in run.a.track(Eager(run.a)):
            run.train(local, batch)
            if run.stopped:
                return
        run.end(epoch)


def tracked_and_capped(run):
    run.restore()
    tracked = run.a.track(Again(run.a))
    for epoch in run.a.epochs(loops.EPOCHS):
        for batch in tracked:
            if run.a.position > 2:
                break
            run.train(batch)
            if run.stopped:
                return
        run.end(epoch)


def cycling_wrapper(run):
    run.restore()
    for batch in () if run.done else run.a.track(ahead(forever(run.a), 3)):
        run.train(run.a.epoch, run.a.position, batch)
        if run.done:
            break


def tracked_second_stream(run):
    run.restore()
    other = iter(run.b.track(Eager(forever(run.b))))
    for epoch in run.a.epochs(loops.EPOCHS):
        for batch in run.a:
            run.train(batch, next(other))
            if run.stopped:
                return
        run.end(epoch)


def taken(run):
    run.restore()
    for epoch in run.a.epochs(loops.EPOCHS):
        for batch in run.a.track(ahead(run.a.take(3))) if epoch else run.a.take(2):
            run.train(batch)
            if run.stopped:
                return
        run.end(epoch)


def numbered_by_a_framework(run):
    """As Lightning: an iterator is made before the epoch is told, and the end is read ahead."""
    run.restore()
    for epoch in range(run.small.get("epoch", 0), loops.EPOCHS):
        batches = iter(run.a.track(Eager(run.a)))
        run.a.set_epoch(10 * epoch)
        run.b.set_epoch(10 * epoch)
        for batch in zip(run.a.track(Eager(run.a)), run.b, strict=False):
            run.train(run.a.epoch, batch)
            if run.stopped:
                return
        del batches
        run.small["epoch"] = epoch + 1
        run.end(epoch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        *(tracked_epochs, eager_after_a_peek, tracked_and_capped, cycling_wrapper),
        *(tracked_second_stream, taken, numbered_by_a_framework),
    ],
)
def test_under_a_manager_every_save_and_every_stop_resumes_exactly(tmp_path, shape):
    play = partial(loops.play, tmp_path, shape, lambda: (build(), LOADERS["stream"]()))
    whole = play(saving=True)
    assert len(whole.log) >= 8
    stopped = [play(limit=limit).saves[-1] for limit in range(1, whole.small["step"])]
    for number, saved in enumerate(whole.saves + stopped):
        assert play(saved).log == whole.log, number


@pytest.mark.parametrize("depth", [2, 9])
def test_a_rollback_drops_what_the_wrapper_holds(depth):
    loader, seen, state = build(), [], None
    for _ in loader.epochs(2):
        for batch in loader.track(Again(loader, depth)):
            seen.append(plain(batch))
            if len(seen) == 1:
                state = loader.state_dict()
            if len(seen) == 3 and state:
                loader.load_state_dict(state)
                seen, state = seen[:1], None
    assert seen == [batch for _, _, batch in epochs(build(), iter)][:8]


def test_one_wrapper_may_be_read_in_parts():
    loader = build()
    wrapper = ahead(forever(loader), 2)
    seen = [plain(batch) for _ in range(4) for batch in islice(loader.track(wrapper), 3)]
    assert seen == read(islice(forever(build()), 12))
    assert (
        read(islice(loader.track(wrapper), 1)) and loader._capture(stopping=True)["position"] == 1
    )


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda loader: (row for batch in loader for row in batch), "more items"),
        (lambda loader: build(), "more items"),
        (lambda loader: islice(loader, 0, None, 2), "fewer items"),
    ],
)
def test_a_wrapper_that_is_not_one_to_one_is_warned_of(wrap, words):
    loader = build()
    with pytest.warns(CheckpointWarning, match=words) as caught:
        read(loader.track(wrap(loader)))
    assert len(caught) == 1


def warnings_of(root, wrap, loader=None, step_when=lambda loader: True):
    loader = loader or DataLoader(range(12), 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with safeckpt.CheckpointManager(root, loader=loader, save_every=1) as ckpt:
            for _ in loader.epochs(2):
                for _ in wrap(loader):
                    if step_when(loader):
                        ckpt.step()
    return [str(each.message) for each in caught if each.category is CheckpointWarning]


@pytest.mark.parametrize("wrap", [ahead, partial(ahead, depth=3), Eager])
def test_a_loop_that_reads_ahead_without_track_gets_one_warning(tmp_path, wrap):
    [text] = warnings_of(tmp_path, wrap)
    assert "loader.track(wrapper)" in text


def test_a_thread_that_reads_without_track_gets_that_warning_too(tmp_path):
    [text] = warnings_of(tmp_path, threaded, DataLoader(range(40), num_workers=1))
    assert "loader.track(wrapper)" in text


def test_accumulation_with_a_short_last_step_is_not_taken_for_reading_ahead(tmp_path):
    assert not warnings_of(tmp_path, iter, step_when=lambda loader: loader.position in (4, 6))


def test_a_thread_with_workers_is_exact_and_leaves_the_loops_random_numbers_alone():
    def run(wrap, state=None):
        loader = DataLoader(samples.Noisy(12), 3, shuffle=True, num_workers=1, seed=0)
        if state:
            loader.load_state_dict(state)
        seed_all(0)
        return [(plain(batch), draws(), loader.state_dict()) for batch in wrap(loader)]

    expected, found = run(iter), run(lambda loader: loader.track(threaded(loader)))
    assert [each[:2] for each in found] == [each[:2] for each in expected]
    rest = run(lambda loader: loader.track(threaded(loader)), found[0][2])
    assert [each[0] for each in rest] == [each[0] for each in expected[1:]]


def test_a_thread_that_runs_the_dataset_is_warned_of_and_under_track_disturbs_nothing():
    inside, go = threading.Event(), threading.Event()

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            if index:
                inside.set()
                assert go.wait(60)
            return index

    loader, found = DataLoader(Slow(), seed=0, fingerprint=False), []
    seed_all(0)
    expected = [draws(), draws()]
    seed_all(0)
    with pytest.warns(CheckpointWarning, match="num_workers=1") as caught:
        for _ in loader.track(wrappers.threaded(loader)):
            assert inside.wait(60)
            found.append(draws())  # at first, while the thread is in the dataset
            go.set()
    assert (found, len(caught)) == (expected, 1)


def test_a_whole_loop_on_another_thread_is_exact_and_not_warned_of():
    loader, found = build(), []
    thread = threading.Thread(target=lambda: found.extend(epochs(loader, iter)))
    thread.start()
    thread.join()
    assert found == epochs(build(), iter)


@pytest.mark.parametrize("count", [0, 2, 4, 9])
def test_take_ends_each_pass_at_the_same_batch_after_any_resume(count):
    expected = [each for each in epochs(build(), iter) if each[1] <= count]
    assert len(build().take(count)) == len(iter(build().take(count))) == min(count, 4)
    assert_exact(build, lambda loader: loader.take(count), expected)


def test_take_reads_no_index_beyond_its_last_batch_even_with_workers():
    loader = DataLoader(range(22), 2, sampler=Queue(), num_workers=1, fingerprint=False)
    assert sorted(index for _ in range(11) for index in read(loader.take(1))[0]) == list(range(22))


def test_set_epoch_gives_that_epochs_pass_and_continues_only_a_restored_one_of_the_same():
    whole = build()
    passes = [read(whole) for _ in range(4)]
    loader = build()
    for epoch in 2, 2, 0, 1:
        loader.set_epoch(epoch)
        assert (loader.epoch, loader.position) == (epoch, 0)
        assert read(loader) == passes[epoch]
    batches = iter(loader)
    next(batches)
    for epoch, expected in (2, passes[2][1:]), (3, passes[3]), (0, passes[0]):
        resumed = build()
        resumed.load_state_dict(loader.state_dict())
        next(iter(resumed))  # as a framework's sanity check
        early = iter(resumed)
        resumed.set_epoch(epoch)
        resumed.set_epoch(epoch)
        assert read(early if epoch else resumed) == expected


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda loader: loader.take(-1), ValueError, "must not be negative"),
        (lambda loader: loader.take(1.5), TypeError, "must be an integer"),
        (lambda loader: loader.set_epoch(None), TypeError, "epoch must be an integer"),
        (lambda loader: loader.track(ahead), TypeError, "function is not"),
        (lambda loader: len(DataLoader(samples.Buffered()).take(3)), TypeError, "has no len"),
        (lambda loader: [loader.set_epoch(1) for _ in loader.epochs(1)], ValueError, "one of the"),
    ],
)
def test_bad_arguments_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call(build())
