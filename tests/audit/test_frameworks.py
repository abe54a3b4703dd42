"""The audit on the examples of each framework."""

import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["transformers", "accelerate", "lightning"])
def test_it_is_exact_and_no_real_checkpoint_is_written(audit, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    result = audit(
        sys.executable, EXAMPLES / f"with_{name}.py", options=["--at", "17", "--steps", "5"]
    )
    assert (result["result"], result.get("last_step")) == ("exact", 22), result
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
