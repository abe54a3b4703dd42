"""Many shapes of loop under the real recorder. To save time, each run is a thread."""

import copy
import functools
import itertools
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.audit import runs
from safeckpt.cli import audit_report as report
from tests.audit.scripts import loops
from tests.audit.threads import audit_on_threads

ROOT = "never-created"


@pytest.fixture
def audit(tmp_path):
    with audit_on_threads(tmp_path) as run:
        yield run


def data(size=20):
    return TensorDataset(torch.arange(size * 3.0).view(size, 3).sin())


def parts(size=20):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2))
    return model, safeckpt.DataLoader(data(size), batch_size=4, shuffle=True)


def learn(model, x, rate=0.01):
    model(x).square().mean().backward()
    for weight in model.parameters():
        weight.data -= rate * weight.grad
    model.zero_grad()


def started(root=ROOT, **objects):
    ckpt = CheckpointManager(root, objects=objects)
    ckpt.restore()
    return ckpt


def saves_once_an_epoch():
    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    for epoch in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
        ckpt.save(epoch + 1)


def saves_without_a_step():
    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
        ckpt.save()


def saves_beside_its_steps():
    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    ckpt.save()
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
            ckpt.step()
            ckpt.async_save()


def two_managers(restore_both=True):
    (first, loader), (second, _) = parts(), parts()
    one, other = started(model=first, loader=loader), CheckpointManager("other", model=second)
    if restore_both:
        other.restore()
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(first, x)
            learn(second, x)
            one.step()
            other.step()


def keeps_the_best_elsewhere():
    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    best = CheckpointManager(f"best-{time.time_ns()}", model=model)
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
            best.save(100 + ckpt.global_step)
            ckpt.step()


def accumulates_gradients():
    model, loader = parts()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    ckpt = started(model=model, optimizer=optimizer, loader=loader)
    for _ in loader.epochs(100):
        for (x,) in loader:
            model(x).sum().backward()
            if ckpt.global_step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
            ckpt.step()


def validates_in_another_order():
    model, loader = parts()
    validation = parts()[1]
    ckpt = started(model=model, loader=loader)
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
            ckpt.step()
        assert sum(len(x) for (x,) in validation) == 20


def restores_if_there_is_something():
    model, _ = parts()
    ckpt = CheckpointManager(ROOT, model=model)
    if safeckpt.checkpoints(ROOT):
        ckpt.restore()
    for step in range(ckpt.global_step, 100):
        learn(model, torch.randn(4, 3))
        ckpt.save(step + 1)


def rebuilds_its_schedule():
    model, loader = parts()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "initial_lr": 0.1}], lr=0.1)
    ckpt = started(model=model, optimizer=optimizer, loader=loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n, ckpt.global_step - 1)
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x, optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
            ckpt.step()


def torchdata_loader(kind=StatefulDataLoader):
    model, loader = parts()[0], kind(data(), batch_size=4)
    ckpt = started(model=model, loader=loader)
    while True:
        for (x,) in loader:
            learn(model, x)
            ckpt.step()


class Trainer:
    """Its epochs are long, so that what it counts in one stays different to the last step."""

    def __init__(self):
        self.model, self.loader = parts(800)
        self.ckpt = started(model=self.model, loader=self.loader)
        self.weights = list(self.model.parameters())
        self._steps_here = 0

    def fit(self):
        for _ in self.loader.epochs(3):
            self.epoch()

    def epoch(self):
        total, self.correct = 0, 0
        for self.index, (x,) in enumerate(self.loader):  # noqa: B020
            learn(self.model, x)
            total += len(x)
            self.correct += 1
            self._steps_here += 1
            self.ckpt.step()


@pytest.mark.parametrize(
    ("script", "saved_at", "last_step"),
    [
        (saves_once_an_epoch, 2, 4),
        (saves_without_a_step, 1, 3),
        (saves_beside_its_steps, 8, 18),
        (two_managers, 8, 18),
        (keeps_the_best_elsewhere, 8, 18),
        (accumulates_gradients, 8, 18),
        (validates_in_another_order, 8, 18),
        (restores_if_there_is_something, 7, 17),
        (rebuilds_its_schedule, 8, 18),
        (torchdata_loader, 8, 18),
        (lambda: Trainer().fit(), 7, 17),
    ],
)
@pytest.mark.slow
def test_a_sound_loop_is_exact(audit, script, saved_at, last_step):
    verdict = audit(script)
    assert verdict.difference is None, report.verdict_text(verdict)
    assert (verdict.saved_at, verdict.last_step) == (saved_at, last_step)


def counter_sets_the_rate():
    model, loader = parts()
    ckpt, step = started(model=model, loader=loader), 0
    for _ in loader.epochs(100):
        for (x,) in loader:
            step += 1
            learn(model, x, 0.001 * step)
            ckpt.step()


def index_sets_the_rate():
    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    for _ in loader.epochs(100):
        for index, (x,) in enumerate(loader):
            learn(model, x, 0.001 * index)
            ckpt.step()


def saves_under_its_own_count():
    model, loader = parts()
    ckpt, step = started(model=model, loader=loader), 0
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
            step += 1
            ckpt.save(step)


def epochs_start_over():
    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    for epoch in range(100):  # noqa: B007
        for (x,) in loader:
            learn(model, x)
            ckpt.step()


def trains_for_too_long():
    model, _ = parts()
    ckpt = started(model=model)
    for _ in range(10):
        learn(model, torch.randn(4, 3))
        ckpt.step()


def average_in_a_dict():
    model, loader = parts()
    shadow = copy.deepcopy(model.state_dict())
    ckpt = started(model=model, loader=loader)
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
            shadow = {name: 0.9 * shadow[name] + 0.1 * w for name, w in model.state_dict().items()}
            ckpt.step()


def starts_an_average_late():
    model, ema = parts()[0], None
    ckpt = started(model=model)
    for count in range(100):  # noqa: B007
        learn(model, torch.randn(4, 3))
        ema = copy.deepcopy(model) if ckpt.global_step == 3 else ema
        ckpt.step()


def forgets_the_optimizer():
    model, loader = parts()
    optimizer = torch.optim.Adam(model.parameters())
    ckpt = started(model=model, loader=loader)
    for _ in loader.epochs(100):
        for (x,) in loader:
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            ckpt.step()


def schedule_steps_once_an_epoch():
    model, loader = parts()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)
    ckpt = started(model=model, optimizer=optimizer, loader=loader)
    for _ in loader.epochs(100):
        for _ in loader:
            optimizer.step()
            ckpt.step()
        scheduler.step()


def plain_loader():
    model, loader = parts()[0], torch.utils.data.DataLoader(data(), batch_size=4)
    ckpt = started(model=model)
    while True:
        for (x,) in loader:
            learn(model, x)
            ckpt.step()


class Rewinding(StatefulDataLoader):
    def load_state_dict(self, state):
        pass


def plain_loader_on_a_thread():
    model, batches = parts()[0], iter(torch.utils.data.DataLoader(data(800), batch_size=4))
    ckpt = started(model=model)
    with ThreadPoolExecutor(1) as pool:
        while True:
            learn(model, *pool.submit(next, batches).result())
            ckpt.step()


def unseeded_generator():
    model, noise = parts()[0], np.random.default_rng()
    ckpt = started(model=model)
    while True:
        learn(model, torch.tensor(noise.random((4, 3))).float())
        ckpt.step()


def unseeded_projection():
    model, projection = parts()[0], torch.randn(5, 3)
    ckpt = started(model=model)
    while True:
        learn(model, torch.randn(4, 5) @ projection)
        ckpt.step()


def seeds_after_restore():
    model, _ = parts()
    ckpt = started(model=model)
    torch.manual_seed(0)
    while True:
        learn(model, torch.randn(4, 3))
        ckpt.step()


def steps_too_early():
    ckpt = started()
    while True:
        ckpt.step()
        ckpt.extra["done"] = ckpt.extra.get("done", 0) + 1


class Forgetful:
    scale = 1.0

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        pass


def loads_nothing():
    forgetful = Forgetful()
    ckpt = started(forgetful=forgetful)
    while True:
        forgetful.scale *= 0.9
        ckpt.step()


class Annealed(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


def module_counts_its_calls():
    model = Annealed(3, 2)
    ckpt = started(model=model)
    while True:
        learn(model, torch.randn(4, 3))
        ckpt.step()


def peeks_after_restore():
    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    next(iter(loader))
    while True:
        for (x,) in loader:
            learn(model, x)
            ckpt.step()


def thread_reads_ahead():
    model, loader = parts(800)
    ckpt, batches = started(model=model, loader=loader), iter(loader)
    ready = queue.Queue()
    while True:
        while ready.qsize() < 3:
            thread = threading.Thread(target=lambda: ready.put(next(batches)))
            thread.start()
            thread.join()
        learn(model, *ready.get())
        ckpt.step()


def noisy_beside_an_average():
    model, _ = parts()
    ema, ckpt = copy.deepcopy(model), started(model=model)
    while True:
        learn(model, torch.randn(4, 3) + random.SystemRandom().random())
        for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)
        ckpt.step()


@pytest.mark.parametrize(
    ("script", "kind", "cause", "suspect"),
    [
        (counter_sets_the_rate, "tensor", "unregistered", "step in counter_sets_the_rate()"),
        (index_sets_the_rate, "tensor", "missing-state", "index in index_sets_the_rate()"),
        (saves_under_its_own_count, "step", "unregistered", "step in saves_under_its_own_count()"),
        (trains_for_too_long, "end", "length", None),
        (forgets_the_optimizer, "tensor", "unregistered", "optimizer in forgets_the_optimizer()"),
        (plain_loader, "foreign batch", "unregistered", "a loader of TensorDataset"),
        (plain_loader_on_a_thread, "foreign batch", "unregistered", "a loader of TensorDataset"),
        (lambda: torchdata_loader(Rewinding), "batch", "missing-state", None),
        (unseeded_generator, "tensor", "unregistered", "noise in unseeded_generator()"),
        (unseeded_projection, "tensor", "unseeded", "projection in unseeded_projection()"),
        (seeds_after_restore, "random", "random", None),
        (steps_too_early, "value", "missing-state", None),
        (loads_nothing, "value", "not-restored", "forgetful['scale']"),
        (
            module_counts_its_calls,
            "tensor",
            "unregistered",
            "model.calls in module_counts_its_calls()",
        ),
        (peeks_after_restore, "batch", "loop", "loader"),
        (thread_reads_ahead, "batch", "read-ahead", "loader"),
        (noisy_beside_an_average, "tensor", "nondeterministic", "ema in noisy_beside_an_average()"),
    ],
)
@pytest.mark.slow
def test_a_fault_is_found_with_its_cause(audit, script, kind, cause, suspect):
    verdict = audit(script)
    text = report.verdict_text(verdict)
    assert verdict.difference is not None, text
    assert (verdict.difference.kind, verdict.cause) == (kind, cause), text
    assert list(verdict.suspects) == ([suspect] if suspect else []), text
    assert "{" not in text.replace("={", "")


def decays_every_third_epoch():
    model, loader = parts()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ckpt = started(model=model, optimizer=optimizer, loader=loader)
    for epoch in loader.epochs(100):
        for _ in loader:
            ckpt.step()
        ckpt.save()
        optimizer.param_groups[0]["lr"] /= 2 if epoch % 3 == 2 else 1


def saves_through_a_helper():
    def checkpoint():
        ckpt.save()

    model, loader = parts()
    ckpt = started(model=model, loader=loader)
    for _ in loader.epochs(100):
        for (x,) in loader:
            learn(model, x)
            ckpt.step()
            if ckpt.global_step % 3 == 0:
                checkpoint()
        checkpoint()
        model[0].bias.data.zero_()


@pytest.mark.parametrize(
    ("script", "step"), [(decays_every_third_epoch, 15), (saves_through_a_helper, 5)]
)
def test_each_kind_of_a_lines_saves_is_resumed_from(audit, script, step):
    verdict = audit(script)
    assert (verdict.cause, verdict.saved_at, len(verdict.saves)) == ("early-save", step, 3)


def validates_after_step():
    model, loader = parts(800)
    ckpt = CheckpointManager(ROOT, model=model, loader=loader, save_every=10)
    ckpt.restore()
    for (x,) in loader:
        learn(model, x)
        ckpt.step()
        if ckpt.global_step % 10 == 0:
            with torch.no_grad():
                list(torch.utils.data.DataLoader(data()))  # which draws a seed


@pytest.mark.parametrize("loop", loops.FAULTS)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::safeckpt.CheckpointWarning")
def test_the_culprit_is_proven(audit, loop):
    verdict = audit(lambda: loops.train(loop, ROOT), steps=99)
    cause, suspect = loops.FAULTS[loop]
    assert verdict.cause == cause
    assert [suspect in each for each in verdict.suspects] == [True] * bool(suspect)


def test_a_scheduled_save_is_resumed_from(audit):
    verdict = audit(validates_after_step)
    assert (verdict.cause, verdict.saves[-1]) == ("random", "the scheduled save in step 10")


def test_a_kind_of_save_by_the_clock_is_waited_for(audit):
    """Only a save in each fourth step is early, and later runs take longer to make one."""
    periods = itertools.chain([2], itertools.repeat(3))

    def script():
        ckpt, period = started(), next(periods)
        while True:
            ckpt.step()
            if ckpt.global_step % period == 0:
                ckpt.save()
            if ckpt.global_step % 4 == 0:
                ckpt.extra["decays"] = ckpt.extra.get("decays", 0) + 1

    verdict = audit(script, at=1)
    assert (verdict.cause, verdict.saved_at) == ("early-save", 12)
    assert verdict.saves[-1].endswith("in step 12")


def test_a_script_that_only_saves_and_by_the_clock_is_told_to_call_step(audit):
    periods = itertools.count(2)

    def script():
        model, period = parts()[0], next(periods)
        ckpt = started(model=model)
        for step in itertools.count(ckpt.global_step + 1):
            learn(model, torch.randn(4, 3))
            if step % period == 0:
                ckpt.save(step)

    with pytest.raises(runs.CannotAudit, match="saves at other steps in each run"):
        audit(script)


def test_saves_that_are_alike_are_resumed_from_once(audit):
    assert len(audit(saves_beside_its_steps).saves) == 3


def test_two_managers_get_a_note(audit):
    assert len(audit(two_managers).notes["managers"]) == 2
    assert "managers" not in audit(keeps_the_best_elsewhere).notes


def test_a_second_manager_that_is_never_restored_is_named(audit):
    with pytest.raises(runs.CannotAudit, match=r"never restored from .*other"):
        audit(functools.partial(two_managers, restore_both=False))


def test_a_scheduler_that_has_not_moved_yet_gets_a_note(audit):
    verdict = audit(schedule_steps_once_an_epoch, at=2, steps=2)
    assert (verdict.difference, verdict.last_step) == (None, 4)
    assert verdict.notes["scheduler"] == ["scheduler in schedule_steps_once_an_epoch()"]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (epochs_start_over, "epoch"),
        (average_in_a_dict, "shadow"),
        (schedule_steps_once_an_epoch, "scheduler"),
    ],
)
def test_what_starts_over_and_has_had_no_effect_yet_gets_a_note(audit, script, name):
    verdict = audit(script)
    assert verdict.difference is None
    assert verdict.notes["restarts"] == [f"{name} in {script.__name__}()"]


def test_what_a_resume_never_makes_gets_a_note_before_any_count(audit):
    names = audit(starts_an_average_late).notes["restarts"]
    assert [name.split()[0] for name in names] == ["ema", "count"]


def test_what_an_epoch_counts_gets_a_note(audit):
    notes = audit(lambda: Trainer().fit()).notes
    assert sorted(notes["restarts"]) == [
        "self._steps_here in fit()",
        "self.correct in fit()",
        "self.index in fit()",
        "total in epoch()",
    ]


def test_a_root_with_a_new_name_in_each_run_gets_a_note(audit):
    names = itertools.count()

    def script():
        ckpt = started(f"run-{next(names)}")
        while True:
            ckpt.step()

    verdict = audit(script)
    assert verdict.difference is None
    assert verdict.notes["root"][0].endswith("run-1")


@pytest.mark.parametrize("which", ["", "/step-000000500-w1-0123456789abcdef-1"])
@pytest.mark.parametrize("root", [ROOT, "no-such-store://bucket/run"])
def test_a_path_into_the_real_root_means_the_latest(audit, root, which):
    def script():
        ckpt = CheckpointManager(root)
        ckpt.restore(root + which)
        while True:
            ckpt.step()

    assert audit(script).difference is None


def test_a_resume_that_is_refused_shows_the_error(audit):
    def script():
        ckpt = CheckpointManager(ROOT, config={"started": time.time_ns()})
        ckpt.restore()
        while True:
            ckpt.step()

    with pytest.raises(runs.CannotAudit, match="The resume failed") as caught:
        audit(script)
    assert "another config" in caught.value.output
