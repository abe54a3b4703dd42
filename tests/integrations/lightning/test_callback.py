"""``SafeCheckpoint`` beside the rest of Lightning, which is the oracle."""

import re
from collections import OrderedDict, defaultdict
from importlib import import_module
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torchmetrics import MeanMetric, SumMetric

import safeckpt
from safeckpt.integrations.lightning import SafeCheckpoint, load_from_checkpoint
from safeckpt.integrations.pl import limits, private
from tests.integrations.lightning.jobs import DATA, Regressor, Tuning, outcome, trainer_for
from tests.test_docs import ROOT

pytestmark = pytest.mark.slow


def steady(folder, *callbacks, resume=None, act=torch.nn.Tanh, **changes):
    """A run with no randomness, which the stock trainer can be compared with."""
    torch.manual_seed(0)
    trainer = trainer_for(folder, *callbacks, **changes)
    model = Regressor(dropout=0, act=act)
    trainer.fit(model, DATA["plain"](), DATA["plain"](), ckpt_path=resume, weights_only=False)
    return trainer


def test_it_trains_and_logs_as_the_stock_trainer_and_model_checkpoints_files_stay_stock(tmp_path):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3, "enable_checkpointing": True}
    files = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)
    ours = steady(tmp_path, SafeCheckpoint(tmp_path / "run"), files, **options)
    stock = steady(tmp_path / "stock", **options)
    assert ours.logger.rows == stock.logger.rows
    assert outcome(ours)["weights"] == outcome(stock)["weights"]
    assert [each.step for each in safeckpt.checkpoints(tmp_path / "run")] == [4, 8, 12]
    assert steady(tmp_path, resume=tmp_path / "step=6.ckpt", **options).global_step > 6
    assert "run" not in vars(ours.fit_loop)


@pytest.mark.parametrize("every", [{"every_n_epochs": 1}, {"every_n_train_steps": 10}])
def test_a_stock_file_is_taken_over_and_the_argument_can_stay(tmp_path, every):
    files = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    whole = outcome(steady(tmp_path, files, enable_checkpointing=True))["weights"]
    file = tmp_path / f"step={every.get('every_n_train_steps', 7)}.ckpt"
    crash = crash_at(16)
    warns = pytest.warns(safeckpt.CheckpointWarning, match="this one resume is not exact")
    with warns, pytest.raises(ZeroDivisionError):
        steady(tmp_path, SafeCheckpoint(tmp_path / "run", save_every=1), crash, resume=file)
    last = steady(tmp_path, SafeCheckpoint(tmp_path / "run"), resume=file)
    assert (len(last.lightning_module.seen), outcome(last)["weights"]) == (5, whole)


def test_a_second_fit_of_one_trainer_forgets_the_validation_that_broke_off(tmp_path):
    def crash(trainer, _, outputs, batch, index):
        if (trainer.global_step, index) == (14, 3) and left:
            raise left.pop()

    left, options = [MemoryError], {"num_sanity_val_steps": 0}
    whole = steady(tmp_path, SafeCheckpoint(tmp_path / "whole"), **options).logger.rows
    safe = SafeCheckpoint(tmp_path / "run", save_on_error=True)
    trainer = trainer_for(tmp_path, safe, LambdaCallback(on_validation_batch_end=crash), **options)
    torch.manual_seed(0)
    arguments = Regressor(dropout=0), DATA["plain"](), DATA["plain"]()
    with pytest.raises(MemoryError):
        trainer.fit(*arguments)
    trainer.fit(*arguments)
    assert trainer.logger.rows == whole


def test_a_second_fit_and_a_third_trainer_go_on_with_what_hooks_have_set(tmp_path):
    def build(name, *more):
        safe = SafeCheckpoint(tmp_path / name, save_on_error=True)
        return trainer_for(tmp_path, safe, Tuning(), *more)

    def fit(trainer):
        torch.manual_seed(0)
        trainer.fit(Regressor(), DATA["plain"]())
        return outcome(trainer)["weights"]

    def crash(trainer, *_):
        if left and trainer.fit_loop.total_batch_idx == left[0]:
            raise MemoryError(left.pop(0))

    left, crashing = [4, 10], build("run", LambdaCallback(on_train_batch_start=crash))
    for _ in range(2):
        with pytest.raises(MemoryError):
            fit(crashing)
    assert fit(build("run")) == fit(build("whole"))


def crash_at(step):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: 1 / (trainer.global_step - step))


@pytest.mark.filterwarnings("ignore:.*ckpt_path=.last", "ignore:Checkpoint directory")
def test_a_script_that_resumes_from_the_last_stock_file_needs_no_change(tmp_path):
    def job(*more):
        files, safe = ModelCheckpoint(tmp_path, save_last=True), SafeCheckpoint(tmp_path / "run")
        return steady(tmp_path, safe, files, *more, resume="last", enable_checkpointing=True)

    for step in (9, 16):
        with pytest.raises(ZeroDivisionError):
            job(crash_at(step))
    assert outcome(job())["weights"] == outcome(steady(tmp_path))["weights"]


@pytest.mark.filterwarnings("ignore:.*ckpt_path=.last", "ignore:Checkpoint directory")
def test_a_file_that_is_ahead_of_the_root_is_not_loaded(tmp_path):
    """At the last step, it would make Lightning skip the loop. Only another run's is warned of."""

    def job(name, *more, resume="last"):
        files = ModelCheckpoint(tmp_path, save_last=True, every_n_train_steps=7)
        options = {"resume": resume, "enable_checkpointing": True, "max_steps": 21}
        return steady(tmp_path, SafeCheckpoint(tmp_path / name), files, *more, **options)

    at_the_end = LambdaCallback(on_validation_start=lambda t, _: 1 / (t.global_step - 21))
    with pytest.raises(ZeroDivisionError):
        job("run", at_the_end)
    assert outcome(job("run")) == outcome(steady(tmp_path, SafeCheckpoint(tmp_path / "whole")))
    steady(tmp_path, SafeCheckpoint(tmp_path / "other"), max_epochs=1)
    with pytest.warns(safeckpt.CheckpointWarning, match="ckpt_path is at step 21, ahead of"):
        assert len(job("other", resume=tmp_path / "last.ckpt").lightning_module.seen) == 14


def test_a_new_argument_holds_over_a_hooks_value_in_all_later_jobs(tmp_path):
    def shorten(trainer, _):
        if trainer.current_epoch == 0:
            trainer.limit_train_batches = 3

    def job(limit, *more):
        callbacks = (
            SafeCheckpoint(tmp_path, save_every=1),
            LambdaCallback(on_train_epoch_end=shorten),
        )
        options = {"limit_train_batches": limit, "reload_dataloaders_every_n_epochs": 1}
        return steady(tmp_path, *callbacks, *more, **options)

    with pytest.raises(ZeroDivisionError):
        job(7, crash_at(8))
    warns = pytest.warns(safeckpt.CheckpointWarning, match="7 in the checkpoint, 6 now")
    with warns, pytest.raises(ZeroDivisionError):
        job(6, crash_at(9))
    assert job(6).global_step == 7 + 6 + 6


def test_metrics_are_found_in_nested_containers_and_data_is_not_searched(tmp_path):
    class Endless(list):
        def __iter__(self):
            yield from [{"sample": [1, 2]}] * 1000
            raise AssertionError("the search has read the data")

    def job(*more):
        def hold(trainer, module, stage):
            a, b, c, d, e = metrics
            module.held = {"data": Endless(), "train": OrderedDict(x=[("a", a)]), "b": b}
            module.held["self"] = module.held
            next(module.children()).held = defaultdict(list, c=[None, c])
            counting.held = torch.nn.ModuleDict({"d": d}), SimpleNamespace(e=e)

        metrics = [SumMetric() for _ in range(5)]
        counting = LambdaCallback(hold, on_train_batch_end=lambda *_: [x(1) for x in metrics])
        steady(tmp_path, SafeCheckpoint(tmp_path, save_every=3), counting, *more, max_epochs=1)
        return [each.compute() for each in metrics]

    with pytest.raises(ZeroDivisionError):
        job(crash_at(4))
    assert job() == [7] * 5


@pytest.mark.parametrize("reload", [0, 2])
def test_an_epoch_that_a_hook_has_shortened_stays_so_until_a_reload(tmp_path, reload):
    def shorten(trainer, _):
        if trainer.current_epoch == 0:
            trainer.fit_loop.max_batches = trainer.val_check_batch = 3

    def job(*more):
        callbacks = (
            SafeCheckpoint(tmp_path, save_every=1),
            LambdaCallback(on_train_epoch_end=shorten),
        )
        return steady(tmp_path, *callbacks, *more, reload_dataloaders_every_n_epochs=reload)

    for step in 7, 9, 11:
        with pytest.raises(ZeroDivisionError):
            job(crash_at(step))
    assert job().global_step == 7 + 3 + (7 if reload else 3)


@pytest.mark.parametrize("step", [3, 7], ids=["in mid-epoch", "between epochs"])
def test_a_metric_that_is_built_on_first_use_is_warned_of(tmp_path, step):
    def build(trainer, module, *_):
        module.late = MeanMetric()

    callbacks = SafeCheckpoint(tmp_path, save_every=1), LambdaCallback(on_train_batch_end=build)
    with pytest.raises(ZeroDivisionError):
        steady(tmp_path, *callbacks, crash_at(step))
    with pytest.warns(safeckpt.CheckpointWarning, match="had the metric late"):
        steady(tmp_path, *callbacks)


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_a_model_checkpoint_that_follows_the_loggers_version_is_warned_of(tmp_path):
    def job(*more):
        callbacks = SafeCheckpoint(tmp_path / "run"), ModelCheckpoint(monitor="val"), *more
        steady(tmp_path, *callbacks, logger=CSVLogger(tmp_path), enable_checkpointing=True)

    with pytest.raises(ZeroDivisionError):
        job(crash_at(9))
    with pytest.warns(safeckpt.CheckpointWarning, match="forgets its best val.*version_0"):
        job()


def test_max_time_counts_all_jobs(tmp_path):
    def job(**limit):
        return steady(tmp_path, SafeCheckpoint(tmp_path / "run"), age, max_time=limit).global_step

    def add_an_hour(trainer, *_):
        next(each for each in trainer.callbacks if isinstance(each, Timer))._offset += 3600

    age = LambdaCallback(on_train_batch_start=add_an_hour)
    assert job(hours=3) == 3
    with pytest.warns(safeckpt.CheckpointWarning, match="used up its max_time"):
        assert job(hours=3) == 3
    assert job(hours=5) == 5


def test_a_loader_keeps_what_the_script_has_added_to_it(tmp_path):
    class Labelled(torch.utils.data.DataLoader):
        def labels(self):
            return self.names

    loader = Labelled(DATA["plain"]().dataset, 4, in_order=False)
    loader.names = ["a", "b"]
    trainer = trainer_for(tmp_path, SafeCheckpoint(tmp_path / "run"), max_steps=1)
    trainer.fit(Regressor(), loader)
    assert isinstance(ours := trainer.train_dataloader, safeckpt.DataLoader)
    assert ours.labels() is ours.names is loader.names and not hasattr(ours, "classes")


def test_the_best_is_kept_and_loads_for_inference(tmp_path):
    safe = SafeCheckpoint(tmp_path / "run", keep_best=1, monitor="val", mode="max", save_every="1h")
    rows = steady(tmp_path, safe, val_check_interval=3, act=torch.nn.ReLU).logger.rows
    scores = [row["val"] for _, row in rows if "val" in row]
    best, last = safeckpt.checkpoints(tmp_path / "run")
    assert (len(scores), best.metrics["val"], last.step) == (6, max(scores), 21)
    with pytest.warns(safeckpt.CheckpointWarning, match="lacks the hyperparameters act"):
        load_from_checkpoint(Regressor, best)
    module = load_from_checkpoint(Regressor, f"{tmp_path}/run@best", act=torch.nn.ReLU)
    assert module.hparams.dropout == 0
    assert trainer_for(tmp_path).validate(module, DATA["plain"]())[0]["val"] == max(scores)


def test_the_older_package_has_the_callback_and_the_plugin(tmp_path):
    import pytorch_lightning as old

    ours = import_module("safeckpt.integrations.pytorch_lightning")

    class Old(old.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, width))

        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(root, steps):
        torch.manual_seed(0)
        options = {"package": old, "logger": False, "plugins": [ours.SafeCheckpointIO()]}
        trainer = trainer_for(
            tmp_path, ours.SafeCheckpoint(tmp_path / root), max_steps=steps, **options
        )
        trainer.fit(Old(3), DATA["augmented"]())
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return outcome(trainer)["weights"]

    fit("parts", 9)
    assert fit("parts", 12) == fit("whole", 12)
    safeckpt.open_checkpoint(tmp_path / "last.ckpt").verify()
    assert ours.load_from_checkpoint(Old, tmp_path / "last.ckpt").hparams.width == 3


def test_the_tuner_and_a_fast_dev_run_save_nothing(tmp_path):
    trainer, model = (
        trainer_for(tmp_path, SafeCheckpoint(tmp_path / "run")),
        Regressor(act=torch.nn.Tanh),
    )
    model.hparams.pop("act")
    Tuner(trainer).lr_find(model, DATA["plain"](), num_training=4, update_attr=False)
    steady(tmp_path, SafeCheckpoint(tmp_path / "run"), fast_dev_run=True)
    assert safeckpt.checkpoints(tmp_path / "run") == []
    trainer.fit(model, DATA["plain"]())
    assert [each.step for each in safeckpt.checkpoints(tmp_path / "run")] == [7, 14, 21]


class Replace(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.strategy.setup_optimizers(trainer)


def test_what_may_not_resume_exactly_is_named(tmp_path, monkeypatch):
    def warns(text, name, *callbacks, options=None, **changes):
        with pytest.warns(safeckpt.CheckpointWarning) as caught:
            steady(
                tmp_path, SafeCheckpoint(tmp_path / name, **options or {}), *callbacks, **changes
            )
        assert any(text in str(each.message) for each in caught)

    warns("were replaced", "a", Replace())
    warns(
        "gradient_clip_val: None in the checkpoint, 1 now", "a", gradient_clip_val=1, max_epochs=4
    )
    warns("StochasticWeightAveraging", "b", StochasticWeightAveraging(0.1))
    warns("nearest name is 'val'", "c", options={"monitor": "vall", "mode": "min"})
    monkeypatch.setattr(L.pytorch, "__version__", "2.9.0")
    warns("not tested with Lightning 2.9.0", "d")
    monkeypatch.setattr(private, "MEMBERS", ("fit_loop._gone",))
    with pytest.raises(safeckpt.UnsupportedTypeError, match="_gone"):
        warns("", "e")


def test_what_cannot_be_stored_and_mistakes_are_refused_at_once(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer._accelerator_connector.strategy = L.pytorch.strategies.FSDPStrategy()
    with pytest.raises(safeckpt.UnsupportedTypeError, match="FSDP1"):
        limits.check(trainer)
    with pytest.raises(TypeError, match="'save_top_k'"):
        SafeCheckpoint(tmp_path, save_top_k=1)
    with pytest.raises(ValueError, match="keep_best=1 has no metric"):
        SafeCheckpoint(tmp_path, keep_best=1)


def test_one_file_has_the_private_members_and_the_extras_have_the_known_versions():
    for file in (ROOT / "safeckpt/integrations/pl").glob("*.py"):
        foreign = re.findall(r"(?<!self)\._[a-z]\w*", file.read_text())
        assert file.name == "private.py" or not foreign, file
    assert (ROOT / "pyproject.toml").read_text().count(f'lightning{limits.VERSIONS}"') == 2
