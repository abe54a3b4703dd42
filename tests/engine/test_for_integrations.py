"""What the core offers to integrations alone."""

import torch

import safeckpt
from safeckpt.manager import forgo_last_save
from safeckpt.state.modules.frozen import always_store


def test_the_last_save_can_be_forgone_for_the_steps_so_far(tmp_path):
    manager = safeckpt.CheckpointManager(tmp_path)
    with manager:
        manager.step()
        forgo_last_save(manager)
    assert safeckpt.checkpoints(tmp_path) == []
    with manager:
        forgo_last_save(manager)
        manager.step()
    assert [each.step for each in safeckpt.checkpoints(tmp_path)] == [2]


def test_a_frozen_parameter_that_cannot_be_rebuilt_is_stored(tmp_path):
    def build():
        model = torch.nn.Linear(3, 3).requires_grad_(False)
        model.weight.fill_(1)
        always_store([model.bias])
        return model, safeckpt.CheckpointManager(tmp_path, model=model, save_frozen=False)

    (first, saver), (second, loader) = build(), build()
    saver.save()
    assert not torch.equal(first.bias, second.bias)
    saver.close()
    loader.restore()
    assert torch.equal(first.bias, second.bias)
