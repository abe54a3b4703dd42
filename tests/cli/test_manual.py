"""The examples of docs/commands.md give the output that they show."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import torch

import safeckpt
from tests.cli.runs import at, build, damage_weights

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"


def steady(text):
    """Less what changes from run to run, and from one torch to the next."""
    for pattern in ("-w1-[0-9a-f]{16}", r"\d+ (s|min) ", r"[\d.]+ kB", r"(max|relative) [\d.]+"):
        text = re.sub(pattern, "? ", text)
    return " ".join(text.split())


def test_the_examples_run_in_order(cli, root, monkeypatch):
    monkeypatch.chdir(root.parent)
    damage_weights(shutil.copytree(at(root, 8), Path("damaged")))
    model, optimizer, _ = build()
    torch.save(model.state_dict(), "old.pt")
    blocks = re.findall(r"```(\w*)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert {language for language, _ in blocks} == {"console", "python"}
    for language, block in blocks:
        if language == "python":
            exec(block, {"model": model, "optimizer": optimizer})
            continue
        for example in block.split("$ safeckpt ")[1:]:
            command, _, shown = example.partition("\n")
            _, out, err = cli(*shlex.split(command))
            out = out.replace(str(root.parent), "/home/me")
            checker = doctest.OutputChecker()
            assert checker.check_output(steady(shown), steady(out), doctest.ELLIPSIS), out
            assert not err
    assert model[2].weight.equal(safeckpt.load(root)["model"]["2.weight"])
