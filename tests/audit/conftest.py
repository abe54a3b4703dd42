"""Runs the command in this process, on scripts in processes of their own."""

import json
import tempfile
from pathlib import Path

import pytest

from safeckpt.cli import main


@pytest.fixture
def scratch(monkeypatch):
    """Where the audit makes its directory. The path is short, since sockets go in there."""
    with tempfile.TemporaryDirectory() as path:
        monkeypatch.setattr(tempfile, "tempdir", path)
        monkeypatch.delenv("PYTHONHASHSEED", raising=False)
        yield Path(path)
        assert not list(Path(path).iterdir())


@pytest.fixture
def root(tmp_path):
    yield tmp_path / "root"
    assert not (tmp_path / "root").exists()


@pytest.fixture
def audit(tmp_path, scratch, capsys):
    def run(*command, options=()):
        status = main(["audit", "--json", *options, "--", *map(str, command)])
        result = json.loads(capsys.readouterr().out)
        assert status == {"exact": 0, "diverged": 1, "failed": 2}[result["result"]]
        return result

    return run
