"""One W&B run for each root. All of it runs offline."""

import json
import os
import shutil
import signal

import pytest
import torch

import safeckpt
from tests.integrations.trackers import records


@pytest.fixture(autouse=True)
def safe_wandb(tmp_path, monkeypatch):
    import wandb

    from safeckpt.integrations import wandb as safe_wandb

    monkeypatch.chdir(tmp_path)
    for name in "DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    yield safe_wandb
    wandb.teardown()


@pytest.fixture
def job(safe_wandb):
    """Saves once for each loss. Returns its run's id and the step that it started from."""

    def run(root, losses=(1,), *, run=None, stop=None, mirror=None, **options):
        run = run or safe_wandb.init(root, mirror=mirror, config={"lr": 0.1})
        callbacks = [safe_wandb.WandbCallback(run)]
        options = {"config": run.config, "mirror": mirror, "callbacks": callbacks, **options}
        try:
            with safeckpt.CheckpointManager(root, model=torch.nn.Linear(1, 1), **options) as ckpt:
                ckpt.restore()
                start = ckpt.global_step
                for loss in losses:
                    ckpt.save(ckpt.global_step + 1, metrics={"loss": loss})
                if stop:
                    signal.raise_signal(stop)
                    ckpt.step()
        finally:
            run.finish()
        return run.id, start

    return run


@pytest.fixture
def trial(monkeypatch):
    """Sets the process up for a trial, as a sweep's agent does."""
    import wandb

    def begin(run_id):
        monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
        monkeypatch.setenv("WANDB_RUN_ID", run_id)
        wandb.teardown()

    return begin


def aliases(job):
    return [sorted(artifact.aliases) for artifact in job.get("artifact", ())]


def test_a_preempted_run_is_marked_so_and_the_next_job_continues_it(job):
    with pytest.raises(safeckpt.Preempted) as stopped:
        job("root", stop=signal.SIGTERM)
    run_id, start = job("root")
    first, second = records.jobs(".")
    assert (stopped.value.code, start) == (143, 2)
    assert first["run"][0].run_id == second["run"][0].run_id == run_id != job("other")[0]
    assert (len(first["artifact"]), first["exit"][0].exit_code) == (2, 143)
    assert "preempting" in first
    assert "preempting" not in second and second["exit"][0].exit_code == 0


def test_ctrl_c_does_not_have_a_sweep_requeue_the_run(job, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # `&` has it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        job("root", stop=signal.SIGINT)
    assert "preempting" not in records.jobs(".")[0]


def test_checkpoints_are_references_and_the_best_outlasts_a_lost_disk(job):
    options = {"monitor": "loss", "mode": "min", "mirror": "far"}
    run_id, _ = job("a root #1", [3, 1, float("inf"), float("nan")], **options)
    paths = [each.path for each in safeckpt.checkpoints("a root #1")]
    shutil.rmtree("a root #1")
    assert job("a root #1", [2, 1, 0.5], **options) == (run_id, 4)
    first, second = records.jobs(".")
    best, other = ["best", "latest"], ["latest"]
    assert aliases(first) + aliases(second) == [best, best, other, other, other, other, best]
    for path, step, artifact in zip(paths, range(1, 5), first["artifact"], strict=True):
        (entry,) = artifact.manifest.contents
        assert entry.ref == "file://" + path.replace(" ", "%20").replace("#", "%23")
        assert not entry.local_path and artifact.name == f"safeckpt-{run_id}"
        assert json.loads(artifact.metadata).items() >= {"path": path, "step": step}.items()


def test_a_root_may_be_a_url_and_saves_may_run_in_the_background(safe_wandb, tmp_path):
    root = f"memory://{tmp_path.name}/root"
    run = safe_wandb.init(root)
    callbacks = safe_wandb.WandbCallback(run)
    with safeckpt.CheckpointManager(root, save_every=1, background=True, callbacks=callbacks) as c:
        c.step(), c.step()
    run.finish()
    refs = [each.manifest.contents[0].ref for each in records.jobs(".")[0]["artifact"]]
    assert refs == [each.path for each in safeckpt.checkpoints(root)] and len(refs) == 2
    assert safe_wandb.init(root).id == run.id


def test_a_trial_resumes_itself_and_never_another(job, trial):
    import wandb

    safeckpt.CheckpointManager("unknown", model=torch.nn.Linear(1, 1), config={"lr": 0.1}).save()
    trial("one")
    assert [job("root"), job("root")] == [("one", 0), ("one", 1)]
    trial("two")
    for root, whose in ("root", "the W&B run one"), ("unknown", "an earlier run"):
        for begin in lambda: None, wandb.init:
            with pytest.raises(safeckpt.ConflictError, match=f"{whose}.*trial two.*its own"):
                job(root, run=begin())
    assert [each.step for each in safeckpt.checkpoints("root")] == [1, 2]
    assert job("two") == ("two", 0)


def test_a_run_that_is_not_the_roots_is_warned_of_unless_it_was_chosen(job, safe_wandb):
    import wandb

    first, _ = job("root", run=wandb.init())
    with pytest.warns(safeckpt.CheckpointWarning, match=f"belongs to the W&B run {first}"):
        job("root", run=wandb.init())
    assert job("root", run=safe_wandb.init("root"))[0] == first
    assert job("root", run=safe_wandb.init("root", id="chosen"))[0] == "chosen"
    assert safe_wandb.init("root", fork_from=f"{first}?_step=1").id == "chosen"


@pytest.mark.parametrize("variable", ["RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"])
def test_other_ranks_get_the_config_and_write_nothing(job, safe_wandb, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    job("root")
    assert safeckpt.open_checkpoint("root").config == {"lr": 0.1}
    assert records.jobs(".") == [] and "wandb-run-id" not in os.listdir("root")
    if variable == "RANK":
        assert not safe_wandb.init("root", rank=0).disabled


def test_its_config_is_compared_but_for_the_keys_that_the_server_brings_back(safe_wandb):
    def restore(config):
        run = safe_wandb.init("root", config=config, mode="disabled")
        manager = safeckpt.CheckpointManager("root", config=run.config)
        run.finish()
        return manager.restore() or manager.save()

    assert restore({"lr": 0.1, "net": {"width": 2}}).config == {"lr": 0.1, "net": {"width": 2}}
    restore({"lr": 0.1, "net": {"width": 2}, "parameters": 17})
    for other in {"lr": 0.2, "net": {"width": 2}}, {"lr": 0.1, "net": {"width": 2, "a": 1}}, {}:
        with pytest.raises(safeckpt.MismatchError, match="another config"):
            restore(other)


def test_trouble_in_wandb_is_a_warning_and_leaves_the_exit_status(safe_wandb):
    run = safe_wandb.init("root")
    ckpt = safeckpt.CheckpointManager("root", callbacks=safe_wandb.WandbCallback(run))
    run.finish()
    warned = pytest.warns(safeckpt.CheckpointWarning, match="W&B could not")
    with warned as caught, pytest.raises(safeckpt.Preempted), ckpt:
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    assert len(caught) == 2


def test_bad_arguments_and_an_unknown_wandb_are_refused_by_name(safe_wandb, monkeypatch):
    from wandb.sdk.artifacts import artifact_manifest_entry

    with pytest.raises(TypeError, match="takes a W&B run, and got a str"):
        safe_wandb.WandbCallback("root")
    monkeypatch.delattr(artifact_manifest_entry, "ArtifactManifestEntry")
    with pytest.raises(safeckpt.UnsupportedTypeError, match=r"artifacts of wandb \d"):
        safe_wandb.WandbCallback(None)
