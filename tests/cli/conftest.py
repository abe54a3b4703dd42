"""Runs the command line in this process, and gives it runs to look at."""

import json
import shutil
from typing import NamedTuple

import pytest

from safeckpt.cli import main
from tests.cli.runs import train


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def cli(capsys):
    def cli(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return cli


@pytest.fixture(scope="session")
def pristine_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pristine") / "run"
    train(root)
    return root


@pytest.fixture
def root(pristine_root, tmp_path):
    """A run with checkpoints of the steps 2, 4, 6 and 8, of which 4 is the best."""
    return shutil.copytree(pristine_root, tmp_path / "run")
