"""Each script ends with the same bits undisturbed, saving, and resumed in a new process."""

import pytest
from torch.optim import lr_scheduler, swa_utils

import safeckpt
from tests.state import scripts
from tests.state.jobs import Job, Outcomes
from tests.state.optimizer_scripts import OPTIMIZERS, SCHEDULERS, subclasses


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return Outcomes(scripts, tmp_path_factory.mktemp("exact"), saves=(2, 3, 4, 7))


@pytest.mark.parametrize("name", scripts.SCRIPTS)
@pytest.mark.slow
def test_resume_is_exact_and_saving_changes_nothing(outcomes, name):
    outcomes.assert_exact(name)


def test_the_scripts_cover_all_of_torch_optim():
    assert set(SCHEDULERS) == set(subclasses(lr_scheduler.LRScheduler, lr_scheduler, swa_utils))
    assert {"Adam", "LBFGS", "SparseAdam", "Adafactor"} <= set(OPTIMIZERS) <= set(scripts.SCRIPTS)
    assert {"Adam-fused", "SGD-fused", "RAdam-foreach"} <= set(scripts.SCRIPTS)


@pytest.mark.parametrize("lost", ["model", "optimizer", "scheduler", "rng"])
def test_the_comparison_notices_a_lost_object(tmp_path, monkeypatch, lost):
    script, restore = scripts.SCRIPTS["StepLR"], safeckpt.CheckpointManager.restore
    end = Job(tmp_path, saves=[3]).run(script, 0)
    monkeypatch.setattr(
        safeckpt.CheckpointManager, "restore", lambda self, which: restore(self, which, skip=lost)
    )
    other = Job(tmp_path, source=tmp_path).run(script, 1)
    assert isinstance(other, list) and other != end
