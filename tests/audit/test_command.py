"""The audit from end to end: planted faults, sound scripts, and scripts that misbehave."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import safeckpt
from safeckpt.cli import main
from tests.audit.support import SCRIPTS, files_under, python


@pytest.mark.parametrize(
    ("script", "kind", "name", "cause", "suspect"),
    [
        (
            "forgotten_scheduler",
            "rate",
            "optimizer['param_groups'][0]['lr']",
            "unregistered",
            "scheduler",
        ),
        ("set_vocabulary", "batch", "loader", "hash-order", "vocabulary"),
    ],
)
def test_a_planted_fault_is_named_with_its_cause(audit, root, script, kind, name, cause, suspect):
    result = audit(*python(script, root))
    assert result["cause"] == cause, result
    found = result["difference"]
    assert (found["step"], found["rank"], found["kind"], found["name"]) == (16, 0, kind, name)
    assert suspect in result["suspects"]


def test_what_is_lost_and_never_feeds_back_is_a_note(audit, root):
    result = audit(*python("unregistered_ema", root))
    assert result["result"] == "exact"
    assert "different after a resume: ema" in result["notes"][0]


def test_the_scripts_own_save_is_resumed_from(audit, root):
    script = python("loops", "save_before_the_scheduler", root)
    result = audit(*script, options=["--steps", "99"])
    assert (result["result"], result["cause"]) == ("diverged", "early-save")
    assert ["save() at" in each for each in result["suspects"]] == [True]


@pytest.mark.parametrize("steps", [5, 10**9])
def test_a_script_with_no_manager_is_stopped_and_replaces_no_file(audit, tmp_path, steps):
    safeckpt.save({"step": -1}, file := tmp_path / "last.safetensors")
    script = f"""
import torch, safeckpt
optimizer = torch.optim.SGD([torch.zeros(1)])
for step in range({steps}):
    optimizer.step()
    safeckpt.save({{"step": step}}, {str(file)!r})
    assert safeckpt.load({str(file)!r})["step"] == step
"""
    result = audit(sys.executable, "-c", script)
    assert "needs a script that trains with one" in result["explanation"]
    assert safeckpt.load(file) == {"step": -1}


def test_a_sound_unseeded_script_is_exact_and_leaves_its_real_root_alone(audit, tmp_path):
    """Restoring from the real root would fail, since it holds another model."""
    real, warm = tmp_path / "real", tmp_path / "warm"
    safeckpt.CheckpointManager(real, model=torch.nn.Linear(1, 1)).save(1000)
    layers = torch.nn.Linear(6, 8), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    earlier = safeckpt.CheckpointManager(warm, model=torch.nn.Sequential(*layers))
    earlier.extra["warm"] = True
    earlier.save()
    before = files_under(tmp_path)

    result = audit(*python("sound", real, warm))

    assert (result["result"], result["saved_at"], result["last_step"]) == ("exact", 15, 27), result
    assert "extra['spent']" in result["notes"][0]
    assert files_under(tmp_path) == before


def test_under_torchrun_the_rank_is_named(audit, root, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = audit(*torchrun, SCRIPTS / "two_ranks.py", root, options=["--at", "3", "--steps", "2"])
    assert (result.get("ranks"), result.get("last_step")) == (2, 5), result
    found = result["difference"]
    assert (found["step"], found["rank"], found["name"]) == (4, 1, "extra['noise']")
    assert (result["cause"], result["suspects"]) == ("unregistered", ["noise"])


def test_a_script_that_only_saves_is_audited_through_a_shell(audit, root, tmp_path, monkeypatch):
    """The environment's own sitecustomize runs too, and what follows the script does not."""
    (tmp_path / "sitecustomize.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    wrapper = f'"$@"; touch "{tmp_path}/published"'
    result = audit("sh", "-c", wrapper, "sh", *python("bare", root, "only-saves"))
    assert (result["result"], result["saved_at"], result["last_step"]) == ("exact", 10, 20), result
    assert (tmp_path / "ran").exists()
    assert not (tmp_path / "published").exists()


def test_the_default_step_gives_way_to_a_short_script(audit, root):
    result = audit(*python("bare", root, "short"))
    assert (result["result"], result["saved_at"], result["last_step"]) == ("exact", 2, 4), result


def test_a_script_that_ends_before_the_chosen_step_is_told_which_to_choose(audit, root):
    result = audit(*python("bare", root, "short"), options=["--at", "9"])
    assert "ended at step 4" in result["explanation"]
    assert "--at 2" in result["explanation"]


def test_a_script_that_never_restores_is_told_so(audit, root):
    result = audit(*python("bare", root, "never-restores"))
    assert f"never restored from {root}" in result["explanation"]


def test_a_crash_is_reported_with_the_tail_of_the_output_as_text(root, scratch, capsys):
    assert main(["audit", "--", *map(str, python("bare", root, "crashes"))]) == 2
    output = capsys.readouterr()
    assert "failed with exit status 1" in output.err
    assert "RuntimeError: the loss \\x1b[31mexploded" in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], "No command"),
        (["no-such-script.py"], "Try: python no-such-script.py"),
        ([sys.executable, "-X", "dev", "-uI", "train.py"], "With -uI"),
        ([sys.executable, "-c", "pass", "-I"], "before any CheckpointManager"),
    ],
)
def test_a_command_that_cannot_be_audited_is_explained(audit, command, words):
    assert words in audit(*command)["explanation"]


@pytest.mark.parametrize("option", ["--at=0", "--steps=-1", "--at=ten"])
def test_steps_must_be_positive_numbers(option, capsys):
    assert main(["audit", option, "--", "python"]) == 2
    assert "whole number above 0" in capsys.readouterr().err


def test_a_wrapper_that_shuts_the_audit_out_is_stopped_before_the_real_root(audit, root):
    script = "import sys, time, torch, os; time.sleep(60); os.mkdir(sys.argv[1])"
    result = audit("sh", "-c", 'PYTHONPATH= "$@"; true', "sh", sys.executable, "-c", script, root)
    assert "would use the real root" in result["explanation"]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def test_an_audit_that_is_ended_leaves_no_process_and_no_file(root, tmp_path, scratch):
    ids = tmp_path / "ids"
    command = [sys.executable, "-m", "safeckpt", "audit", "--", *python("bare", root, "hangs", ids)]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        while not ids.exists() and process.poll() is None:
            time.sleep(0.05)
        started = ids.read_text().split()
        assert all(map(is_running, started))
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert not any(map(is_running, started))
