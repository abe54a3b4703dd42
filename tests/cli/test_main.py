"""What all commands share: arguments, exit statuses, clean text, and starting without torch."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest
import torch

import safeckpt
from safeckpt.cli import main, output
from safeckpt.storage.local import LocalStore
from tests.cli.runs import at, steps_in

COMMANDS = ["list", "show", "verify", "diff", "export", "import", "prune"]


def every_command(source):
    return [
        *(["list", source], ["show", source], ["verify", source], ["diff", source, source]),
        *(["export", source, "out.pt"], ["import", source, "out.safetensors"]),
        ["prune", source, "--keep-last", "1"],
    ]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(cli, command):
    assert command in cli("--help").out
    status, out, _ = cli(command, "--help")
    assert status == 0
    assert out.startswith(f"usage: safeckpt {command}") and "--json" in out


@pytest.mark.parametrize(
    "arguments", [[], ["frobnicate"], ["list"], ["list", "x", "--js"], ["diff", "a"], ["list", ""]]
)
def test_wrong_arguments_are_could_not_run(cli, arguments):
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "")
    assert "safeckpt" in err


@pytest.mark.parametrize("arguments", every_command("nowhere") + every_command("nosuch://a/b"))
def test_a_place_that_does_not_exist_is_one_line(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert arguments[1].partition(":")[0] in err
    assert not os.listdir()


def test_storage_options_that_are_not_json_are_not_repeated(cli, root):
    status, _, err = cli("list", root, "--storage-options", "{secret: hunter2}")
    assert status == 2
    assert "JSON object" in err and "hunter2" not in err


def test_paths_work_as_people_type_them(cli, root, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    monkeypatch.setenv("USERPROFILE", str(root.parent))
    monkeypatch.chdir(root.parent)
    shutil.copytree(at(root, 6), "my copy [1] é")
    shutil.copytree(at(root, 2), "run@8")
    steps = {
        **dict.fromkeys(["run", "run/", "~/run", "./run/.", f"file://{root}", "run@latest"], 8),
        **dict.fromkeys(["run@best", "run/@best", "~/run@4", f"{at(root, 4)}/"], 4),
        **dict.fromkeys(["my copy [1] é", "my copy [1] é/manifest.json"], 6),
        "run@8": 2,
    }
    assert {text: cli("show", text, "--json").json["step"] for text in steps} == steps
    assert {cli("verify", text).status for text in steps} == {0}


def test_a_pick_that_is_not_there_says_what_is(cli, root):
    for command in ("show", "verify"):
        result = cli(command, f"{root}@5")
        assert result.status == 2
        assert "2, 4, 6, 8" in result.out + result.err
    status, _, err = cli("show", f"{at(root, 2)}@best")
    assert status == 2 and "not a root" in err


def test_text_from_a_checkpoint_never_reaches_the_terminal_as_codes(cli, tmp_path):
    evil = "a\x1b[2J\x9b1m\r\x07\u202e\nforged"
    root = tmp_path / "run\x1b[31m"
    objects = {"table": {evil: torch.ones(2), "text": evil}}
    with safeckpt.CheckpointManager(root, objects=objects, config={evil: evil}) as ckpt:
        ckpt.save(1, metrics={evil: 1.0})
        objects["table"][evil] += 1
        objects["table"]["text"] += evil
        ckpt.save(2)
    runs = [["list", root], ["show", f"{root}@1"], ["diff", f"{root}@1", root], ["verify", root]]
    runs += [["prune", root, "--keep-last", "1"], ["show", root, "--name", "\x1b[0m"]]
    for arguments in runs:
        for flags in ([], ["--json"]):
            _, out, err = cli(*arguments, *flags)
            assert (out + err).replace("\n", "").isprintable()
            assert "\nforged" not in out + err
    assert r"a\x1b[2J" in cli("list", root).out
    assert cli("list", root, "--json").json[0]["metrics"] == {evil: 1.0}


def test_text_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch):
    safeckpt.save({"größe": torch.ones(1)}, tmp_path / "file")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["show", str(tmp_path / "file")]) == 0
    assert rb"gr\xf6\xdfe" in sys.stdout.buffer.getvalue()


def test_a_table_is_aligned_and_drops_empty_columns():
    rows = [["", "a", 1, ""], ["", "b\tc", 200, "x"]]
    assert output.table(rows, right=[2]).split("\n") == ["a       1", r"b\tc  200  x"]


def test_ctrl_c_gives_no_traceback(cli, root, monkeypatch):
    monkeypatch.setattr(LocalStore, "names", lambda *_: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert cli("verify", root) == (130, "", "safeckpt: interrupted\n")
    finally:
        signal.signal(signal.SIGINT, previous)


def test_the_installed_command_is_quiet_about_a_closed_pipe(root):
    program = shutil.which("safeckpt", path=sysconfig.get_path("scripts"))
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as closed:
        done = subprocess.run([program, "list", root], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_python_dash_m_gives_the_exit_status(tmp_path):
    command = [sys.executable, "-m", "safeckpt", "verify", tmp_path / "none"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, f"safeckpt: {tmp_path / 'none'} does not exist.\n")


def test_list_show_verify_and_prune_import_no_torch(root, tmp_path):
    safeckpt.save({"w": torch.ones(2), "dtype": torch.bfloat16}, tmp_path / "ours")
    torch.save({}, tmp_path / "foreign")
    runs = [
        [command, str(source), *flags]
        for command in ("list", "show", "verify")
        for source in (root, tmp_path / "ours", tmp_path / "foreign")
        for flags in ([], ["--json"])
    ]
    runs.append(["prune", str(root), "--keep-best", "1", "--yes"])
    script = (
        "import json, sys; from safeckpt.cli import main\n"
        "statuses = [main(arguments) for arguments in json.loads(sys.argv[1])]\n"
        "print(json.dumps([statuses, sorted({'torch', 'numpy'} & set(sys.modules))]))"
    )
    command = [sys.executable, "-c", script, json.dumps(runs)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [[0, 0, 0, 0, 2, 2] * 3 + [0], []]
    assert steps_in(root) == [4, 8]
