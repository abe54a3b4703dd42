"""The real root holds another run. The audit stands in for it, or stops the script before it."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt import hooks
from safeckpt.audit.recording.observer import Recorder
from safeckpt.audit.recording.roots import Roots
from safeckpt.audit.records import Folder, Plan, Status, Tally
from tests.audit.support import files_under, python

PACKAGE = Path(safeckpt.__file__).parent


@pytest.fixture
def script(tmp_path):
    root, touched = tmp_path / "real", tmp_path / "touched"
    with safeckpt.CheckpointManager(root, model=torch.nn.Linear(1, 1)) as other:
        other.save(1000)
    safeckpt.save({"weight": torch.zeros(1)}, root / "best.safetensors")
    before = files_under(root)
    yield python("uses_its_root", root, touched)
    assert not touched.exists(), touched.read_text()
    assert files_under(root) == before


def test_no_call_reads_or_writes_the_real_root(audit, script):
    result = audit(*script, options=["--at", "2", "--steps", "2"])
    assert result["result"] == "exact", result


def test_the_lightning_plugin_replaces_and_removes_no_real_file(script, tmp_path, monkeypatch):
    from safeckpt.integrations.lightning import SafeCheckpointIO

    root, folder, plugin = script[2], Folder(tmp_path), SafeCheckpointIO()
    first = Status(managers=[Tally(root=str(root), scratch="scratch")])
    folder.plan.write_text(Plan(first={0: first}).model_dump_json())
    monkeypatch.setattr(hooks, "observer", Recorder(Roots(folder), pytest.fail))
    for file in (root / "best.safetensors", root / "nested" / "last.ckpt"):
        plugin.remove_checkpoint(file)
        plugin.save_checkpoint({"epoch": 3}, file)
        assert plugin.load_checkpoint(file) == {"epoch": 3}
        plugin.remove_checkpoint(file)
    assert [each.name for each in (folder.roots / "scratch").rglob("*")] == ["nested"]


def without(file, text, instead=""):
    def change(package):
        source = (package / file).read_text()
        assert text in source
        (package / file).write_text(source.replace(text, instead))

    return change


def first_release(package):
    """It had no hooks, and its audit lay elsewhere."""
    shutil.rmtree(package / "audit")
    without("storage/__init__.py", "if hooks.observer", "if None")(package)


OTHER_PACKAGES = {
    "a module has moved": lambda p: (p / "audit/recording").rename(p / "audit/moved"),
    "the first release": first_release,
    "another version": without("version.py", safeckpt.__version__, "0.0.1"),
    "resolve asks no observer": without("storage/__init__.py", "if hooks.observer", "if None"),
    "the root is not declared": without("storage/root.py", 'Use = "root"', 'Use = "read"'),
}


@pytest.mark.parametrize("change", OTHER_PACKAGES.values(), ids=OTHER_PACKAGES)
def test_a_script_that_cannot_be_watched_is_stopped(audit, script, change, tmp_path, monkeypatch):
    package = tmp_path / "site" / "safeckpt"
    change(shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__")))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    result = audit("sh", "-c", f'"$@"; touch "{tmp_path}/published"', "sh", *script, "careless")
    assert "would use the real root" in result["explanation"], result
    assert str(package) in result["explanation"]
    assert not (tmp_path / "published").exists()


def test_a_python_without_the_boot_code_opens_no_location(audit, script):
    """It loads no torch, so nothing outside it can tell that it is a danger."""
    lists = "import safeckpt, sys; print(safeckpt.checkpoints(sys.argv[1]))"
    wrapper = "env", f"PYTHONPATH={os.fspath(PACKAGE.parent)}"
    result = audit(*wrapper, sys.executable, "-c", lists, script[2])
    assert "would use the real root" in result["output"], result
