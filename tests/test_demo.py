import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parent.parent / "examples" / "demo.py"


def test_a_run_that_is_killed_and_damaged_ends_with_the_bits_of_one_left_alone():
    done = subprocess.run([sys.executable, DEMO], capture_output=True, text=True)
    report = done.stdout + done.stderr
    assert done.returncode == 0, report
    assert "The final weights are the same" in report

    def numbers(pattern):
        return [float(found) for found in re.findall(pattern, report)]

    # Every restart goes on from the latest checkpoint, but for the one that was damaged.
    latest = numbers(r"(?:checkpoint is of|It finished) step (\d+)")
    resumed = numbers(r"starting at step (\d+)")[1:-1]
    (damaged,) = numbers(r"Flipped one bit .* of step (\d+)")
    assert len(latest) == len(resumed) == 4
    for had, took in zip(latest, resumed, strict=True):
        assert 0 < took < had if had == damaged else took == had, report
    assert re.findall(r"\w+Warning", report) == ["CorruptCheckpointWarning"]
    assert numbers(r"accuracy ([\d.]+)")[-1] > 0.85
