"""The config that identifies a run."""

import dataclasses
import enum
import functools
import re
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf

from safeckpt.errors import MismatchError, UnsupportedTypeError
from tests.format import samples
from tests.state.jobs import bits, mlp


@dataclasses.dataclass
class Data:
    lr: float
    net: dict


class Model(pydantic.BaseModel):
    lr: float
    net: dict


class Named(NamedTuple):
    lr: float
    net: dict


KINDS = [dict, Namespace, Data, Model, Named, lambda **values: OmegaConf.create(values)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sweeps_second_run_is_refused_with_the_differences(manager, kind):
    saved = manager(model=mlp(), config=kind(lr=0.001, net={"sizes": (4, 8), "act": "relu"})).save()
    assert saved.config == {"lr": 0.001, "net": {"sizes": [4, 8], "act": "relu"}}
    model = mlp()
    before = bits(model)
    ckpt = manager(model=model, config=kind(lr=0.0003, net={"sizes": (4, 8), "drop": 0.1}))
    with pytest.raises(MismatchError) as raised:
        ckpt.restore()
    assert str(raised.value).splitlines()[1:4] == [
        "  lr: 0.001 in the checkpoint, 0.0003 now",
        "  net.act: 'relu' in the checkpoint, absent now",
        "  net.drop: absent in the checkpoint, 0.1 now",
    ]
    assert bits(model) == before
    assert ckpt.restore(skip=["config"]) == saved
    assert ckpt.save().config["lr"] == 0.0003


def test_the_kind_of_object_and_the_order_of_keys_do_not_matter(manager):
    saved = manager(config={"net": {"a": float("nan"), "b": (1,)}, "lr": 1}).save()
    for kind in KINDS:
        assert manager(config=kind(lr=1.0, net={"b": [1], "a": float("nan")})).restore() == saved


def test_ignored_keys_may_differ_come_and_go_and_hold_anything(manager):
    ignore = ["log.*", "*.workers", "device"]
    config = {"lr": 1, "log": {"dir": "a"}, "sets": [{"workers": 2}], "device": object()}
    saved = manager(config=config, config_ignore=ignore).save()
    assert saved.config["log"] == {"dir": "a"}
    assert manager(config={"lr": 1, "sets": [{"workers": 8}]}, config_ignore=ignore).restore()
    with pytest.raises(MismatchError, match="lr: 1 in"):
        manager(config={"lr": 2, "sets": [{}]}, config_ignore=ignore).restore()


def test_an_ignored_item_of_a_list_may_differ_and_the_others_keep_their_places(manager):
    def build(gpus, *args):
        config = {"gpus": gpus, "log": functools.partial(print, *args)}
        return manager(config=config, config_ignore=["gpus.*", "log.args.0"])

    build([0, 1], "a", 1).save()
    assert build([2], "b", 1).restore()
    for args in (("a", 2), (1,), ("a", 1, 1)):
        with pytest.raises(MismatchError, match=r"log\.args"):
            build([0, 1], *args).restore()


def test_common_values_become_plain_data(manager):
    mode = enum.Enum("Mode", {"FAST": "fast"}).FAST
    values = [mode, Path("a"), torch.bfloat16, np.float32(0.5), np.arange(2), {2, 1}, mlp]
    assert manager(config={"values": values}).save().config["values"] == [
        *("fast", "a", "torch.bfloat16", 0.5, [0, 1], [1, 2], "tests.state.jobs.mlp")
    ]


def test_omegaconf_is_resolved_and_may_have_missing_values(manager):
    config = OmegaConf.create({"width": 4, "net": {"width": "${width}", "path": "???"}})
    assert manager(config=config).save().config["net"] == {"width": 4, "path": "???"}


def test_the_config_is_as_it_was_at_construction(manager):
    config = {"sizes": [1]}
    ckpt = manager(config=config)
    config["sizes"].append(2)
    assert ckpt.save().config == {"sizes": [1]}


def test_a_manager_with_no_config_accepts_any_but_not_the_reverse(manager):
    manager(config={"lr": 1}).save()
    ckpt = manager()
    ckpt.restore()
    ckpt.save()
    with pytest.raises(MismatchError, match="lr: absent in the checkpoint"):
        manager(config={"lr": 1}).restore()


@pytest.mark.parametrize(
    ("config", "message"),
    [("a.yaml", "Pass a mapping"), ({"a": {"b": object()}}, r"a\.b is a object.*config_ignore")],
)
def test_a_config_that_is_not_data_is_refused_at_construction(manager, config, message):
    with pytest.raises(UnsupportedTypeError, match=message):
        manager(config=config)


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (lambda n: functools.partial(torch.nn.LayerNorm, 4, eps=n), r"keywords\.eps: 1 in"),
        (lambda n: functools.partial([None, abs, len][n]), r"partial: 'builtins\.abs' in"),
        (lambda n: re.compile("x" * 300 + str(n)), "pattern: "),
        (lambda n: re.compile("x", [0, 0, re.I][n]), "flags: "),
        (lambda n: [None, np.tanh, np.exp][n], r"'numpy\.tanh' in"),
        (lambda n: samples.Box(n), "content: 1 in"),
    ],
)
def test_partials_patterns_and_registered_objects_identify_a_run(manager, make, line):
    manager(config={"setting": make(1)}).save()
    assert manager(config={"setting": make(1)}).restore()
    with pytest.raises(MismatchError, match=rf"setting.*{line}"):
        manager(config={"setting": make(2)}).restore()


def test_an_ignored_omegaconf_key_is_not_resolved(manager):
    unset = "${oc.env:SAFECKPT_TEST_UNSET}"
    fields = {
        "lr": 1,
        "same": "${lr}",
        "out": unset,
        "log": {"to": [unset]},
        "jobs": [{"at": unset}],
    }
    config = OmegaConf.create(fields)
    saved = manager(config=config, config_ignore=["out", "log", "jobs.*.at"]).save()
    assert saved.config == fields | {"same": 1}
    with pytest.raises(Exception, match="SAFECKPT_TEST_UNSET"):
        manager(config=config, config_ignore=["out", "log"])
