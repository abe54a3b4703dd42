"""Hyperparameters keep their types, and a file cannot use that to run code."""

import argparse
import dataclasses
import enum
import pathlib
import sys
from typing import NamedTuple

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.trainer.states import TrainerFn
from omegaconf import DictConfig, OmegaConf

import safeckpt
from safeckpt.cli import main
from safeckpt.integrations.lightning import SafeCheckpointIO, load_from_checkpoint
from tests.format import traps
from tests.integrations.lightning.modules import Regressor, loader, trainer


class Mode(enum.Enum):
    FAST = "fast"
    WIDE = (1, 2)


class Span(NamedTuple):
    low: int
    mode: Mode


@dataclasses.dataclass(frozen=True)
class Settings:
    span: Span
    sizes: list = dataclasses.field(default_factory=lambda: [1, 2])


@dataclasses.dataclass
class Derived:
    width: int

    def __post_init__(self):
        self.double = 2 * self.width


def released():
    """What release 0.1.0 wrote to tests/compatibility/lightning/plugin.ckpt."""
    return {
        "state_dict": {"weight": torch.ones(1)},
        "hyper_parameters": {
            "enums": [Mode.FAST, Mode.WIDE, TrainerFn.FITTING],
            "by mode": {Mode.FAST: AttributeDict(depth=2)},
            "settings": (Settings(Span(1, Mode.FAST)), Derived(3)),
            "config": OmegaConf.create({"sizes": [1, {"mode": Mode.FAST}], "later": "???"}),
        },
        "hparams_type": DictConfig,
    }


class Configured(Regressor):
    def __init__(self, config):
        super().__init__()
        self._hparams = AttributeDict()
        self.save_hyperparameters(config)


def saved(model, tmp_path, data=None):
    run = trainer(tmp_path, max_steps=1, enable_checkpointing=False)
    run.fit(model, data or loader())
    run.save_checkpoint(tmp_path / "a.ckpt")
    return tmp_path / "a.ckpt"


def test_values_come_back_in_their_types(tmp_path):
    options = {
        "enums": [Mode.FAST, Mode.WIDE, TrainerFn.FITTING],
        "by mode": {Mode.FAST: AttributeDict(depth=2, inner=AttributeDict(mode=Mode.WIDE))},
        "settings": Settings(Span(1, Mode.FAST)),
        "config": OmegaConf.create({"sizes": [1, {"mode": Mode.FAST}], "path": pathlib.Path("x")}),
        "others": (pathlib.Path("data"), argparse.Namespace(n=1), np.float32(0.5), torch.bfloat16),
    }
    path = saved(Regressor(options=options), tmp_path)
    found = load_from_checkpoint(Regressor, path).hparams.options
    assert found == options and repr(found) == repr(options)
    assert found["by mode"][Mode.FAST].inner.mode is Mode.WIDE
    assert isinstance(found["config"], DictConfig) and found["config"].sizes[1].mode is Mode.FAST
    assert safeckpt.load(path)["hyper_parameters"]["options"]["enums"] == ["fast", (1, 2), "fit"]


def test_a_file_of_the_first_release_loads_and_is_what_the_plugin_still_writes(
    tmp_path, monkeypatch
):
    then = "tests.integrations.test_hyperparameters"  # where the file says that its classes are
    monkeypatch.setitem(sys.modules, then, sys.modules[__name__])
    for cls in (Mode, Span, Settings, Derived):
        monkeypatch.setattr(cls, "__module__", then)
    old = pathlib.Path(__file__).parents[2] / "compatibility/lightning/plugin.ckpt"
    found = SafeCheckpointIO().load_checkpoint(old)
    assert found == released() and repr(found) == repr(released())
    assert found["hyper_parameters"]["settings"][1].double == 6
    SafeCheckpointIO().save_checkpoint(released(), tmp_path / "a")
    assert safeckpt.load(tmp_path / "a") == safeckpt.load(old)


def test_registered_classes_and_tensor_subclasses_come_back_too(tmp_path):
    from tests.format import samples, support

    options = [samples.Box(Mode.FAST), samples.Window([1]), samples.scaled()]
    SafeCheckpointIO().save_checkpoint({"options": options}, tmp_path / "a")
    support.assert_identical(SafeCheckpointIO().load_checkpoint(tmp_path / "a")["options"], options)


@pytest.mark.parametrize("name", ["Finalized", "Described", "Watched"])
def test_a_class_whose_code_a_load_would_run_comes_back_plain(tmp_path, name):
    note = {"items": {"a": {"type": ["dataclass", traps.__name__, name]}}}
    safeckpt.save({"a": {"x": 1}, "safeckpt.types": note}, tmp_path / "a")
    traps.CALLS.clear()
    with pytest.warns(safeckpt.CheckpointWarning, match=rf"plain dict.*register_type\({name}\)"):
        assert SafeCheckpointIO().load_checkpoint(tmp_path / "a") == {"a": {"x": 1}}
    assert traps.CALLS == []


def test_an_omegaconf_config_is_stored_resolved_and_comes_back_as_one(tmp_path):
    fields = {"lr": 0.1, "head": {"lr": "${lr}", "later": "???"}, "text": r"\${not.a.key}"}
    path = saved(Configured(OmegaConf.create(fields)), tmp_path)
    config = load_from_checkpoint(Configured, path).hparams
    assert isinstance(config, DictConfig) and OmegaConf.is_missing(config.head, "later")
    assert (config.head.lr, config.text) == (0.1, "${not.a.key}")
    assert main(["export", str(path), str(tmp_path / "plain.ckpt")]) == 0
    assert Configured.load_from_checkpoint(tmp_path / "plain.ckpt").hparams.head["lr"] == 0.1


def test_an_interpolation_that_fails_stays_text(tmp_path, monkeypatch):
    config = OmegaConf.create({"home": "${oc.env:SAFECKPT_TEST_UNSET}"})
    SafeCheckpointIO().save_checkpoint({"config": config}, tmp_path / "a")
    monkeypatch.setenv("SAFECKPT_TEST_UNSET", "read by the file")
    found = SafeCheckpointIO().load_checkpoint(tmp_path / "a")["config"]
    assert found.home == "${oc.env:SAFECKPT_TEST_UNSET}"


class Data(L.LightningDataModule):
    def __init__(self, mode):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()


def test_a_data_module_loads_too(tmp_path):
    assert load_from_checkpoint(Data, saved(Regressor(), tmp_path, Data(Mode.WIDE))).hparams == {
        "mode": Mode.WIDE
    }


@pytest.mark.parametrize(
    "value", [torch.nn.ReLU, torch.relu, torch.nn.ReLU()], ids=["class", "function", "module"]
)
def test_code_among_them_is_refused_with_the_remedy(tmp_path, value):
    with pytest.raises(safeckpt.UnsupportedTypeError) as error:
        saved(Regressor(options={"activation": value}), tmp_path)
    assert "checkpoint['hyper_parameters']['options']['activation']" in str(error.value)
    assert "save_hyperparameters(ignore=" in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "named",
    [
        ["enum", "tabnanny", "Whitespace"],
        ["enum", "builtins", "print"],
        ["enum", "builtins", "str"],
        ["dataclass", "builtins", "dict"],
        ["enum", __name__, "Mode"],
    ],
)
def test_a_class_is_never_imported_and_must_be_of_its_kind(tmp_path, named):
    safeckpt.save(
        {"x": "gone", "safeckpt.types": {"items": {"x": {"type": named}}}}, tmp_path / "a"
    )
    with pytest.warns(safeckpt.CheckpointWarning, match="comes back as a plain str"):
        assert SafeCheckpointIO().load_checkpoint(tmp_path / "a") == {"x": "gone"}
    assert "tabnanny" not in sys.modules


def test_a_malformed_note_is_corruption(tmp_path):
    safeckpt.save({"x": 1, "safeckpt.types": {"items": [3]}}, tmp_path / "a")
    with pytest.raises(safeckpt.CorruptCheckpointError):
        SafeCheckpointIO().load_checkpoint(tmp_path / "a")
