"""Hugging Face's models and schedules, Accelerate, Fabric and torchdata."""

import shutil

import pytest
import transformers
from torch import optim

from safeckpt.errors import CheckpointWarning, MismatchError
from tests.state import library_scripts
from tests.state.jobs import Job, Outcomes, mlp, train


@pytest.mark.slow
def test_resumes_are_exact_with_distilgpt2_and_other_libraries(tmp_path):
    outcomes = Outcomes(library_scripts, tmp_path, saves=(2,))
    shutil.rmtree(tmp_path / "distilgpt2", ignore_errors=True)  # a gigabyte
    for name in library_scripts.SCRIPTS:
        outcomes.assert_exact(name)


@pytest.mark.parametrize("name", ["accelerate", "fabric"])
@pytest.mark.slow
def test_proxies_get_the_care_of_what_they_wrap_and_give_no_warning(tmp_path, name):
    job = Job(tmp_path, saves=(2, 3))
    end = job.run(library_scripts.SCRIPTS[name], 0)
    assert not isinstance(end, str), end
    assert all(key.startswith("model.") for key in job.ckpt.restore().load("optimizer")["state"])


def test_the_length_of_a_hugging_face_schedule_is_a_hyperparameter(manager):
    def start(length):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), lr=1)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, length)
        run = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        return manager(**run), run

    def next_rate(run):
        train(**run)
        return run["scheduler"].get_last_lr()[0]

    ckpt, run = start(4)
    next_rate(run)
    ckpt.save()
    ckpt, run = start(8)
    with pytest.warns(CheckpointWarning, match="num_training_steps: 4 in the checkpoint, 8 now"):
        ckpt.restore()
    assert next_rate(run) == 1 - 2 / 4
    ckpt.restore(new_hyperparameters=True)
    assert next_rate(run) == 1 - 2 / 8


def test_hugging_face_configs_identify_a_run(manager):
    manager(config=transformers.GPT2Config(n_layer=2, task="a")).save()
    assert manager(config=transformers.GPT2Config(n_layer=2, task="a")).restore()
    with pytest.raises(MismatchError, match=r"(?s)n_layer: 2 in.*task: 'a' in"):
        manager(config=transformers.GPT2Config(n_layer=3, task="b")).restore()
