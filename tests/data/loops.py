"""Training loops of many shapes, under a manager that keeps every save."""

import copy
import itertools
import tempfile
from typing import NamedTuple

import torch

import safeckpt
from tests.data.samples import draws, plain, seed_all

EPOCHS = 3
STEPS = 11


class Saved(NamedTuple):
    checkpoint: safeckpt.Checkpoint
    log: list


class Run(safeckpt.Callback):
    """Two loaders, some small state, and a log of all that training saw."""

    def __init__(self, root, build, saved, limit, saving):
        seed_all(0 if saved is None else 1)
        self.a, self.b = build()
        self.limit, self.saved, self.saving, self.log, self.saves = limit, saved, saving, [], []
        self.ckpt = safeckpt.CheckpointManager(
            root,
            loader=self.a,
            objects={"b": self.b},
            save_every=1 if saving else None,
            callbacks=[self],
        )
        self.small = self.ckpt.extra
        self.small.update(step=0, rate=1.0, seen=0)

    def on_save(self, manager, checkpoint):
        self.saves.append(Saved(checkpoint, list(self.log)))

    def restore(self):
        if self.saved is not None:
            self.ckpt.restore(self.saved.checkpoint)
            self.log = list(self.saved.log)

    def save(self):
        if self.saving:
            self.ckpt.save()

    def note(self, *values):
        self.log.append((plain(values), draws(), copy.copy(self.small)))

    def train(self, *values):
        self.small["step"] += 1
        self.small["seen"] += 1
        self.note(*values)
        self.ckpt.step()

    def end(self, epoch):
        self.note("end", epoch)
        self.save()

    @property
    def done(self):
        return self.small["step"] >= (self.limit or STEPS)

    @property
    def stopped(self):
        return self.limit is not None and self.done


def forever(loader):
    while True:
        yield from loader


def recommended(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        for batch in run.a:
            run.train(epoch, run.a.position, batch)
            if run.stopped:
                return
        run.end(epoch)


def code_above(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        run.small["rate"] *= 0.5
        run.small["seen"] = 0
        local = draws(), run.small["rate"]
        for batch in run.a:
            run.train(local, batch)
            if run.stopped:
                break
        if run.stopped:
            break
        run.end(epoch)


def limit_first(run):
    """The step limit is tested when a batch has been taken already."""
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        run.small["rate"] *= 0.5
        for batches in zip(run.a, run.b, strict=False):
            if run.stopped:
                return
            run.train(epoch, batches)
        run.end(epoch)


def saved_first(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        if run.a.position == 0:
            run.save()
        run.small["rate"] *= 0.5
        for batch in run.a:
            run.train(epoch, batch)
            if run.stopped:
                return


def ranged(run):
    run.restore()
    for epoch in range(run.a.epoch, EPOCHS):
        for batch in run.a:
            run.train(epoch, batch)
            if run.stopped:
                return
        run.end(epoch)


def step_counted(run):
    run.restore()
    while not run.done:
        for batch in run.a:
            run.train(run.a.epoch, batch)
            if run.done:
                break


def held(run):
    batches = iter(run.a)  # even before the restore
    run.restore()
    while not run.done:
        if (batch := next(batches, None)) is None:
            batches = iter(run.a)
            batch = next(batches)
        run.train(batch)


def cycled(run):
    run.restore()
    a, b = forever(run.a), forever(run.b)
    while not run.done:
        run.train(next(a), next(b))


def random_batches(run):
    run.restore()
    while run.small["step"] < 2 or not run.done:
        run.train(next(iter(run.a)))


def capped(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        for batch in run.a:
            if run.a.position > 2:
                break
            run.train(batch)
            if run.stopped:
                return
        run.end(epoch)


def capped_range(run):
    run.restore()
    for epoch in range(run.a.epoch, EPOCHS):
        for batch in run.a:
            if run.a.position > 2:
                break
            run.train(batch)
            if run.stopped:
                return
        run.end(epoch)


def zipped(run, order=1, epochs=None):
    run.restore()
    for epoch in epochs(run.a) if epochs else run.a.epochs(EPOCHS):
        for batches in zip(*(run.a, run.b)[::order], strict=False):
            run.train(batches)
            if run.stopped:
                return
        run.end(epoch)


def zipped_backwards(run):
    zipped(run, order=-1)


def zipped_range(run):
    zipped(run, epochs=lambda loader: range(loader.epoch, EPOCHS))


def zipped_epochs(run):
    run.restore()
    for epoch, _ in zip(run.a.epochs(EPOCHS), run.b.epochs(EPOCHS), strict=True):
        run.small["rate"] *= 0.5
        for batches in zip(run.a, run.b, strict=False):
            run.train(batches)
            if run.stopped:
                return
        run.end(epoch)


def second_stream(run):
    """A second loader that runs on across the epochs of the first."""
    run.restore()
    other = forever(run.b)
    for epoch in run.a.epochs(EPOCHS):
        for batch in run.a:
            run.train(batch, next(other))
            if run.stopped:
                return
        run.end(epoch)


def second_stream_per_epoch(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        others = iter(run.b)
        for batch in run.a:
            if (other := next(others, None)) is None:
                others = iter(run.b)
                other = next(others)
            run.train(batch, other)
            if run.stopped:
                return
        run.end(epoch)


def peeks_before(run):
    next(iter(run.a))
    run.restore()
    kept = iter(run.a)
    next(kept, None)
    next(iter(run.b), None)
    for epoch in run.a.epochs(EPOCHS):
        for batches in zip(run.a, run.b, strict=False):
            run.train(epoch, batches)
            if run.stopped:
                return
        run.end(epoch)


def tutorial_peek(run):
    kept = iter(run.a)
    next(kept)
    run.limit = run.limit and max(run.limit, 2)  # one batch looks like another peek
    step_counted(run)


def looks_above(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        local = plain(next(iter(run.a)))
        with torch.no_grad():
            local = local, plain(list(run.a))
        for batch in run.a:
            run.train(local, batch)
            if run.stopped:
                return
        run.end(epoch)


def validation_above(run):
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        local = plain(list(run.b))
        for batch in run.a:
            run.train(local, batch, list(run.b) if run.small["step"] % 3 == 0 else None)
            if run.stopped:
                return
        run.note(list(run.b))
        run.end(epoch)


def validation_inside(run):
    """On the training loader itself, too."""
    run.restore()
    for epoch in run.a.epochs(EPOCHS):
        for batch in run.a:
            run.train(batch, list(run.b), list(run.a) if run.small["step"] % 2 else None)
            if run.stopped:
                return
        run.end(epoch)


def two_passes(run):
    run.restore()
    for epoch in run.a.epochs(2):
        batches = itertools.chain(iter(run.a), forever(run.a))
        while run.small["step"] < 7 * (epoch + 1):
            run.train(epoch, next(batches))
            if run.stopped:
                return
        del batches
        run.end(epoch)


def phases(run):
    run.restore()
    for loader, epochs in (run.a, 1), (run.b, 2), (run.a, 3):
        for epoch in loader.epochs(epochs):
            for batch in loader:
                run.train(epoch, batch)
                if run.stopped:
                    return
            run.end(epoch)


SHAPES = [
    *(recommended, code_above, saved_first, ranged, step_counted, held, cycled, random_batches),
    *(capped, capped_range, zipped, zipped_backwards, zipped_range, zipped_epochs),
    *(second_stream, second_stream_per_epoch, peeks_before, tutorial_peek, looks_above),
    *(limit_first, validation_above, validation_inside, two_passes, phases),
]


def play(folder, shape, build, saved=None, limit=None, saving=False):
    """Without ``saving``, the only save is that at the end of the ``with`` block."""
    run = Run(tempfile.mkdtemp(dir=folder), build, saved, limit, saving)
    with run.ckpt:
        shape(run)
    return run
