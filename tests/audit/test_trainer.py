"""Trainer scripts under the real recorder. To save time, each run is a thread."""

from pathlib import Path

import pytest
from transformers import TrainerCallback

from tests.audit.support import files_under
from tests.audit.test_loops import audit  # noqa: F401
from tests.integrations.transformers.jobs import build

pytestmark = pytest.mark.slow
SHORT = {"max_steps": 6, "checkpoint_options": {"signals": None}}


@pytest.fixture
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("output")


class Smoothed:
    value = 0

    def __call__(self, _):
        self.value += 1
        return {"smooth": self.value}


def test_the_logs_are_compared_at_steps_that_save_too(audit, output):  # noqa: F811
    def script():
        scoring = {"compute_metrics": Smoothed(), "eval_strategy": "steps", "eval_steps": 2}
        build(output, **SHORT, **scoring).train()

    verdict = audit(script, at=3, steps=2)
    assert verdict.difference.step == 4 and "eval_smooth" in verdict.difference.name
    assert [".value in " in each for each in verdict.suspects] == [True]


class Writing(TrainerCallback):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, *_, **__):
        self.steps += 1

    def on_save(self, args, state, *_, **__):
        Path(args.output_dir, f"checkpoint-{state.global_step}", "note").write_text("written")


def test_a_callback_writes_to_no_real_folder_and_its_state_gets_a_note(audit, output):  # noqa: F811
    build(output, **SHORT).train()
    before = files_under(output)

    def script():
        build(output, **SHORT, callbacks=[Writing()]).train(str(output / "checkpoint-6"))

    verdict = audit(script, at=3, steps=2)
    assert (verdict.difference, verdict.last_step) == (None, 5)
    assert [".steps" in each for each in verdict.notes["restarts"]] == [True]
    assert not verdict.notes.get("clock")
    assert files_under(output) == before
