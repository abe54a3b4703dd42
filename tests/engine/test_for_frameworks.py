"""What the manager offers to a framework that owns the loop."""

import torch

import safeckpt
from safeckpt.manager import mark, replay, step_to


def saved(root):
    return [(each.step, each.metrics) for each in safeckpt.checkpoints(root)]


def test_a_count_that_jumps_or_stands_still_saves_once_for_each_multiple(tmp_path):
    manager = safeckpt.CheckpointManager(tmp_path, save_every=5)
    for step in (0, 2, 4, 6, 6, 8, 10, 10, 12):
        step_to(manager, step)
    assert saved(tmp_path) == [(6, {}), (10, {})]


def test_metrics_make_a_save_due_and_go_with_it(tmp_path):
    manager = safeckpt.CheckpointManager(tmp_path)
    for step in range(1, 6):
        step_to(manager, step, {"loss": 0.5} if step == 4 else None)
    assert saved(tmp_path) == [(4, {"loss": 0.5})]


def test_a_replay_draws_as_from_the_mark_and_is_undone(tmp_path):
    manager = safeckpt.CheckpointManager(tmp_path)
    manager.extra["epochs"] = 1
    marked, first = mark(manager), torch.rand(())
    manager.extra["epochs"], state = 2, torch.get_rng_state()
    undo = replay(manager, marked)
    assert (torch.rand(()), manager.extra) == (first, {"epochs": 1})
    torch.rand(())
    undo()
    assert torch.get_rng_state().equal(state) and manager.extra == {"epochs": 2}
