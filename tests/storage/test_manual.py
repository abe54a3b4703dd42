"""The cloud example runs, and the tests that the guarantees point to exist."""

import json
import re
import runpy
from pathlib import Path

from tests.storage.places import on_servers

REPOSITORY = Path(__file__).parents[2]


@on_servers
def test_the_example_resumes_from_a_bucket(place, tmp_path, monkeypatch, capsys):
    def run(root, epochs):
        arguments = [root, "--options", json.dumps(place.options), "--epochs", str(epochs)]
        monkeypatch.setattr("sys.argv", ["cloud.py", *arguments])
        runpy.run_path(str(REPOSITORY / "examples/cloud.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    assert run(place.url(), 1)[0] == "Starting a new run"
    resumed = run(place.url(), 2)
    assert resumed[0].startswith(f"Resumed from {place.url()}/step-000000016")
    assert resumed[1:] == run(str(tmp_path), 2)[2:]


def test_the_guarantees_name_real_tests():
    text = (REPOSITORY / "docs/contributing/testing.md").read_text()
    named = re.findall(r"`([\w/]+\.py)(?:::(\w+))?`", text.split("behind the guarantees")[1])
    assert len(named) > 30
    for file, test in named:
        source = (REPOSITORY / "tests" / file).read_text()
        assert not test or f"def {test}(" in source, f"{file} has no {test}"
