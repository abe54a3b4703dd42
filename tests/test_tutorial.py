"""docs/tutorial.md: its commands give the output that they show, and its code is the example's."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import safeckpt

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def steady(text):
    """Less what changes from run to run, and from one machine to the next."""
    changing = r"step-\d+-w[\w-]+|\d+ (s|min) |[\d.]+ kB|accuracy[ =][\d.]+"
    return " ".join(re.sub(changing, "? ", text).split())


def matches(shown, actual):
    return doctest.OutputChecker().check_output(steady(shown), steady(actual), doctest.ELLIPSIS)


@pytest.mark.parametrize("block", blocks("python"), ids=lambda block: block[:20])
def test_the_code_is_quoted_from_the_example(block):
    assert matches(f"...{block}...", (ROOT / "examples/train_digits.py").read_text())


def test_the_commands_run_in_order(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    accuracies = {}
    for example in re.split(r"^\$ ", "".join(blocks("console")), flags=re.M)[1:]:
        command, _, shown = example.partition("\n")
        done = subprocess.run(
            ["bash", "-c", f"exec {command}"],
            cwd=tmp_path,
            env={**os.environ, "PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        out = done.stdout.replace(str(tmp_path), "/home/me")
        if done.returncode == -9:
            out += "Killed"  # as the user's shell would
        else:
            assert done.returncode == ("Diverged" in shown), out
        assert matches(shown, out), out
        assert "Exact" not in out or "Not registered" not in out, out
        accuracies |= {int(s): float(a) for s, a in re.findall(r"(\d+), accuracy (.*)", out)}

    best = safeckpt.open_checkpoint(tmp_path / "runs/digits", "best")
    assert best.step == max(accuracies, key=accuracies.get)
    with pytest.warns(safeckpt.CheckpointWarning, match="no checksums"):
        exported = safeckpt.load(tmp_path / "digits.safetensors")
    assert exported["0.weight"].equal(best.load("model")["0.weight"])
