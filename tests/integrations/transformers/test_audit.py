"""Trainer scripts under the audit's real recorder."""

from pathlib import Path

from tests.audit.support import files_under
from tests.audit.threads import audit_on_threads
from tests.integrations.transformers.support import forked, jobs

SHORT = {"max_steps": 6, "checkpoint_options": {"signals": None}}


def audited(script, tmp_path):
    (home := tmp_path / "home").mkdir()
    with audit_on_threads(home) as audit:
        return audit(script, at=3, steps=2)


class Smoothed:
    value = 0

    def __call__(self, _):
        self.value += 1
        return {"smooth": self.value}


@forked
def test_the_logs_are_compared_at_steps_that_save_too(tmp_path):
    def script():
        scoring = {"compute_metrics": Smoothed(), "eval_strategy": "steps", "eval_steps": 2}
        jobs.build(tmp_path / "output", **SHORT, **scoring).train()

    verdict = audited(script, tmp_path)
    assert verdict.difference.step == 4 and "eval_smooth" in verdict.difference.name
    assert [".value in " in each for each in verdict.suspects] == [True]


@forked
def test_a_callback_writes_to_no_real_folder_and_its_state_gets_a_note(tmp_path):
    class Writing(jobs.TrainerCallback):
        def __init__(self):
            self.steps = 0

        def on_step_end(self, *_, **__):
            self.steps += 1

        def on_save(self, args, state, *_, **__):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "note").write_text("written")

    def script():
        jobs.build(output, **SHORT, callbacks=[Writing()]).train(str(output / "checkpoint-6"))

    jobs.build(output := tmp_path / "output", **SHORT).train()
    before = files_under(output)
    verdict = audited(script, tmp_path)
    assert (verdict.difference, verdict.last_step) == (None, 5)
    assert [".steps" in each for each in verdict.notes["restarts"]] == [True]
    assert not verdict.notes.get("clock")
    assert files_under(output) == before
