"""Loops that mix track, set_epoch, peeks and loaders are exact, or are told that they are not."""

import itertools
import warnings
from functools import partial

import pytest
import torch

from safeckpt import CheckpointWarning, DataLoader
from tests.compatibility.passes import Queue
from tests.data import loops, samples
from tests.data.loops import EPOCHS, forever
from tests.data.wrappers import Again, Eager, ahead

pytestmark = pytest.mark.slow


def shuffled():
    return [DataLoader(samples.Noisy(length), 3, shuffle=True) for length in (10, 7)]


def queued():
    return [DataLoader(samples.Noisy(22), size, sampler=Queue()) for size in (2, 3)]


def rebound(run):
    """The new iterator is made while the old one lives."""
    run.restore()
    tracked = run.a.track(Again(run.a, 1))
    if not run.small["step"]:
        batches = iter(tracked)
        next(batches)
    while not run.done:
        batches = iter(tracked)
        while not run.done and (batch := next(batches, None)) is not None:
            run.train(batch)


def eager_cycle(run):
    run.restore()
    batches = iter(run.a.track(Eager(forever(run.a), 3)))
    while not run.done:
        run.train(next(batches))


def numbered_in_the_wrapper(run):
    def cycle(first):
        for epoch in itertools.count(first):
            run.a.set_epoch(epoch)
            yield from run.a

    run.restore()
    batches = iter(run.a.track(ahead(cycle(run.a.epoch), 2)))
    while not run.done:
        run.train(next(batches), run.a.epoch)


def numbered_at_the_end(run):
    run.restore()
    for epoch in range(run.a.epoch, EPOCHS):
        for batch in run.a:
            run.train(batch)
        run.a.set_epoch(epoch + 1)
        run.end(epoch)


def numbered_twice(run):
    """A framework sets itself up before it knows the epoch."""
    run.restore()
    first = run.a.epoch
    run.a.set_epoch(0)
    for epoch in range(first, EPOCHS):
        run.a.set_epoch(epoch)
        for batch in run.a:
            run.train(batch)
        run.end(epoch)


def zipped_in_the_wrapper(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        for batches in run.a.track(run.b.track(ahead(zip(run.a, run.b, strict=False), 2))):
            run.train(batches)
        run.end(epoch)


def taken_and_numbered(run):
    run.restore()
    for epoch in range(run.a.epoch, EPOCHS):
        run.a.set_epoch(epoch)
        for batch in run.a.track(Eager(run.a.take(3))):
            run.train(batch, samples.read(run.b.track(ahead(run.b.take(2)))))
        run.end(epoch)


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        *((shape, shuffled) for shape in (rebound, eager_cycle, numbered_twice)),
        *((shape, shuffled) for shape in (zipped_in_the_wrapper, taken_and_numbered)),
        *((shape, queued) for shape in (numbered_in_the_wrapper, numbered_at_the_end)),
    ],
)
def test_a_run_that_is_resumed_after_every_save_stays_exact(tmp_path, shape, build):
    play = partial(loops.play, tmp_path, shape, build, saving=True)
    run = whole = play()
    done = 0
    while later := [saved for saved in run.saves if len(saved.log) > done]:
        done = len(later[0].log)
        run = play(later[0])
        assert run.log == whole.log, done
    assert done >= 9


def read_whole(run):
    run.restore()
    for _ in run.a.epochs(2):
        for batch in list(run.a):
            run.train(batch)


def one_loader_after_the_other(run, order=1):
    run.restore()
    for _ in run.a.epochs(2):
        for loader in (run.a, run.b)[::order]:
            for batch in loader:
                run.train(batch)


def peek_after_the_restore(run):
    run.restore()
    next(iter(run.a), None)
    while not run.done:
        for batch in run.a:
            run.train(batch)


def peek_after_set_epoch(run):
    run.restore()
    for epoch in range(run.small.get("epoch", 0), 2):
        run.small["epoch"] = epoch
        run.a.set_epoch(epoch)
        next(iter(run.a), None)
        for batch in run.a:
            run.train(batch)


def evaluated_first(run):
    run.restore()
    batches = forever(run.a)
    while not run.done:
        if run.small["step"] % 3 == 0:
            with torch.no_grad():
                run.note(list(run.a.take(2)))
        run.train(next(batches))


def held_across_its_epochs(run):
    run.restore()
    batches = forever(run.a)
    for epoch in run.a.epochs(2):
        while run.small["step"] < 3 * (epoch + 1):
            run.train(next(batches))


def epochs_in_the_wrapper(run):
    run.restore()
    for batch in run.a.track(ahead(batch for _ in run.a.epochs(2) for batch in run.a)):
        run.train(batch)


def listed_epochs(run):
    run.restore()
    for _ in list(run.a.epochs(2)):
        for batch in run.a:
            run.train(batch)


def in_chunks(run, then=loops.Run.end):
    run.restore()
    for epoch in run.a.epochs(2):
        batches = iter(run.a)
        while chunk := list(itertools.islice(batches, 3)):
            run.train(chunk)
        then(run, epoch)


def steps_after_epochs(run):
    run.restore()
    for _ in run.a.epochs(1):
        for batch in run.a:
            run.train(batch)
    batches = forever(run.a)
    while not run.done:
        run.train(next(batches))


def steps_before_epochs(run):
    run.restore()
    batches = forever(run.a)
    while run.small["step"] < 3:
        run.train(next(batches))
    del batches
    for _ in run.a.epochs(2):
        for batch in run.a:
            run.train(batch)


def test_a_loop_over_chunks_with_nothing_to_skip_after_it_is_exact_and_not_warned_of(tmp_path):
    play = partial(loops.play, tmp_path, partial(in_chunks, then=lambda *_: None), shuffled)
    whole = play(saving=True)
    assert [play(saved).log for saved in whole.saves[:4]] == [whole.log] * 4


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (read_whole, "outside the loop"),
        (one_loader_after_the_other, "outside the loop"),
        (partial(one_loader_after_the_other, order=-1), "outside the loop"),
        (peek_after_the_restore, "peek"),
        (peek_after_set_epoch, "set_epoch"),
        (evaluated_first, "no_grad"),
        (held_across_its_epochs, "anew in each epoch"),
        (epochs_in_the_wrapper, "anew in each epoch"),
        (listed_epochs, "no epoch left"),
        (in_chunks, "the loop, which changes rng"),
        (steps_after_epochs, "before or after"),
        (steps_before_epochs, "before or after"),
    ],
)
def test_a_resume_that_cannot_be_exact_is_warned_of(tmp_path, shape, words):
    play = partial(loops.play, tmp_path, shape, shuffled)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whole = play(saving=True)
        assert any(play(saved).log != whole.log for saved in whole.saves)
    assert any(words in str(w.message) for w in caught if w.category is CheckpointWarning)
