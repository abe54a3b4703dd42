"""The audit on the examples of each framework."""

import sys
from pathlib import Path

import pytest

from tests.audit.support import python

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["transformers", "accelerate", "lightning"])
def test_it_is_exact_and_no_real_checkpoint_is_written(audit, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    result = audit(
        sys.executable, EXAMPLES / f"with_{name}.py", options=["--at", "17", "--steps", "5"]
    )
    assert (result["result"], result.get("last_step")) == ("exact", 22), result
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_lightning_modules_own_count_is_named(audit, root):
    result = audit(*python("lightning_warm_up", root), options=["--at", "5", "--steps", "2"])
    assert result["result"] == "diverged" and "model.seen" in result["suspects"][0], result
