"""The examples of adding things, from the manual, work as they are printed."""

import re
import sys
from array import array
from pathlib import Path
from types import ModuleType

import pytest

import safeckpt
from safeckpt import cli
from safeckpt.state import kinds
from tests.test_docs import ROOT, run_page


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, modules = (ROOT / "docs/architecture.md").read_text(), []
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        modules.append(ModuleType("example"))
        exec(block, vars(modules[-1]))
    return modules


def test_a_callback_a_kind_of_object_and_a_command_take_one_file_each(
    examples, monkeypatch, capsys
):
    callback, kind, command = examples
    monkeypatch.setattr(kinds, "BY_TYPE", [*kinds.BY_TYPE, (array, kind.ArrayAdapter)])
    monkeypatch.setitem(sys.modules, "safeckpt.cli.latest", command)
    monkeypatch.setitem(cli._COMMANDS, "latest", "latest")

    counts = array("i", [1, 2])
    ckpt = safeckpt.CheckpointManager("run", objects={"n": counts}, callbacks=[callback.Announce()])
    ckpt.save(7)
    counts.append(3)
    ckpt.restore()

    assert counts == array("i", [1, 2])
    assert cli.main(["latest", "run"]) == 0
    assert capsys.readouterr().out == "step 7 is safe\n7\n"


def test_the_log_of_the_callbacks_page_has_each_step_once_after_a_crash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StopIteration):
        run_page("docs/callbacks.md", train_step=lambda x, y, five=iter(range(5)): next(five))  # noqa: B008
    run_page("docs/callbacks.md")
    assert Path("train.log").read_text() == "".join(f"step {step}\n" for step in range(8))
