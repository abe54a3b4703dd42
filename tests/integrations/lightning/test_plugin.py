"""The plugin under a real ``Trainer``."""

import errno
import os
import subprocess
import sys
from fractions import Fraction

import fsspec.config
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

import safeckpt
from safeckpt.cli import main
from safeckpt.integrations.lightning import ReplicaCheck, SafeCheckpointIO, load_from_checkpoint
from safeckpt.storage import local
from tests import servers
from tests.cli.runs import contents_of, flip
from tests.integrations.lightning.modules import Regressor, fit, loader, same, trainer


@pytest.mark.parametrize("save_last", [True, "link"])
def test_model_checkpoint_keeps_the_top_k_and_the_last(tmp_path, save_last):
    keep = ModelCheckpoint(tmp_path, "{epoch}", "score", save_top_k=2, save_last=save_last)
    run = fit(tmp_path, 2, keep)
    assert (tmp_path / "last.ckpt").is_symlink() == (save_last == "link")
    assert same(load_from_checkpoint(Regressor, tmp_path / "last.ckpt"), run)

    keep = ModelCheckpoint(tmp_path, "{epoch}", "step", mode="max", save_top_k=2)
    fit(tmp_path, 5, keep, resume=tmp_path / "last.ckpt")
    names = ["epoch=0.ckpt", "epoch=1.ckpt", "epoch=3.ckpt", "epoch=4.ckpt", "last.ckpt"]
    assert sorted(os.listdir(tmp_path)) == names
    assert main(["verify", *(str(tmp_path / name) for name in names)]) == 0


@pytest.mark.parametrize("resume", ["last", "path"])
def test_a_resume_at_the_end_of_an_epoch_is_exact(tmp_path, resume):
    def hooks():
        return ModelCheckpoint(tmp_path, save_last=True), ReplicaCheck()

    fit(tmp_path, 2, *hooks())
    resumed = fit(
        tmp_path, 4, *hooks(), resume="last" if resume == "last" else tmp_path / "last.ckpt"
    )
    assert same(resumed, fit(tmp_path / "whole", 4))


def test_the_best_is_loaded_for_validation(tmp_path):
    run = fit(tmp_path, 3, ModelCheckpoint(tmp_path, monitor="score"))
    run.validate(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert same(run, fit(tmp_path / "short", 2))


def test_a_link_is_replaced_or_removed_and_never_its_target(tmp_path):
    plugin, target, link = SafeCheckpointIO(), tmp_path / "best.ckpt", tmp_path / "last.ckpt"
    plugin.save_checkpoint({"epoch": 1}, target)
    link.symlink_to(target.name)
    plugin.remove_checkpoint(link)
    plugin.remove_checkpoint(link)
    link.symlink_to(target.name)
    plugin.save_checkpoint({"epoch": 2}, link)
    assert [plugin.load_checkpoint(path) for path in (target, link)] == [{"epoch": 1}, {"epoch": 2}]
    assert sorted(os.listdir(tmp_path)) == ["best.ckpt", "last.ckpt"]


POISONS = {
    "state_dict/net.1.running_var: 8 NaN": lambda run: run.model.net[1].running_var.fill_(
        torch.nan
    ),
    "state_dict/net.3.weight: 8 infinite": lambda run: run.model.net[3].weight.fill_(torch.inf),
    "optimizer_states/0/state/0/exp_avg_sq: 32 infinite": lambda run: (
        run.optimizers[0].state[run.model.net[0].weight]["exp_avg_sq"].fill_(torch.inf)
    ),
}


@pytest.mark.parametrize("fault", POISONS)
def test_a_dead_state_is_not_saved_and_the_older_file_stays(tmp_path, fault):
    @torch.no_grad()
    def poison(run, module):
        if run.current_epoch == 1:
            POISONS[fault](run)

    hooks = (
        callbacks.LambdaCallback(on_train_epoch_end=poison),
        ModelCheckpoint(tmp_path, "{epoch}"),
    )
    with pytest.raises(safeckpt.NonFiniteError, match=fault):
        fit(tmp_path, 2, *hooks)
    assert os.listdir(tmp_path) == ["epoch=0.ckpt"]


def test_a_bare_state_dict_keeps_its_metadata(tmp_path):
    """The spawn strategies pass one through the plugin, from rank 0 to the main process."""
    state = Regressor().state_dict()
    SafeCheckpointIO().save_checkpoint(state, tmp_path / "a")
    found = SafeCheckpointIO().load_checkpoint(tmp_path / "a")
    assert repr(found) == repr(state) and found._metadata == state._metadata


def test_the_guard_can_be_turned_off(tmp_path):
    checkpoint = {"state_dict": {"w": torch.tensor(torch.nan)}}
    SafeCheckpointIO(allow_nonfinite=True).save_checkpoint(checkpoint, tmp_path / "a")
    assert safeckpt.load(tmp_path / "a")["state_dict"]["w"].isnan()


def test_the_state_of_lightnings_callbacks_comes_back_as_from_torch_save(tmp_path):
    def hooks():
        return (
            ModelCheckpoint(tmp_path, monitor="score", save_top_k=3),
            callbacks.EarlyStopping("absent", strict=False),
            callbacks.Timer("00:01:00:00"),
            callbacks.WeightAveraging(use_buffers=False),
        )

    run = fit(tmp_path, 2, *hooks(), precision="bf16-mixed")
    expected = run._checkpoint_connector.dump_checkpoint(False)
    SafeCheckpointIO().save_checkpoint(expected, tmp_path / "ours")
    found = SafeCheckpointIO().load_checkpoint(tmp_path / "ours")
    assert repr(found) == repr(expected)
    assert "tensor(inf)" in repr(found["callbacks"])
    assert fit(tmp_path, 3, *hooks(), resume=tmp_path / "ours").global_step == 12


def test_a_full_disk_leaves_the_last_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = fit(tmp_path, 1, ModelCheckpoint(tmp_path, save_last=True))
    before = contents_of(tmp_path)
    monkeypatch.setattr(local, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        run.save_checkpoint(tmp_path / "last.ckpt")
    assert contents_of(tmp_path) == before


def test_a_damaged_or_missing_file_stops_the_resume(tmp_path):
    fit(tmp_path, 1, ModelCheckpoint(tmp_path, save_last=True))
    flip(tmp_path / "last.ckpt")
    with pytest.raises(safeckpt.CorruptCheckpointError, match="does not match its checksum"):
        fit(tmp_path, 2, resume=tmp_path / "last.ckpt")
    with pytest.raises(FileNotFoundError, match="typo"):
        fit(tmp_path, 2, resume=tmp_path / "typo.ckpt")


def test_an_old_file_resumes_with_a_warning(tmp_path):
    fit(tmp_path, 2, ModelCheckpoint(tmp_path, save_last=True), plugins=None)
    with pytest.warns(safeckpt.CheckpointWarning, match="no checksums"):
        resumed = fit(tmp_path, 3, resume=tmp_path / "last.ckpt")
    assert same(resumed, fit(tmp_path / "whole", 3))


def test_an_old_file_unpickles_objects_only_on_request(tmp_path):
    model, path = Regressor(options=Fraction(1, 3)), tmp_path / "last.ckpt"
    fit(tmp_path, 1, ModelCheckpoint(tmp_path, save_last=True), model=model, plugins=None)
    with pytest.raises(safeckpt.UnsupportedTypeError, match="weights_only=False"):
        load_from_checkpoint(Regressor, path)
    with pytest.warns(safeckpt.CheckpointWarning):
        assert same(load_from_checkpoint(Regressor, path, weights_only=False), model)
    with pytest.warns(safeckpt.CheckpointWarning):
        trainer(tmp_path).validate(Regressor(), loader(), ckpt_path=path, weights_only=False)


def test_each_way_to_load_for_inference(tmp_path):
    keep = ModelCheckpoint(tmp_path, "model", save_weights_only=True)
    model, path = fit(tmp_path, 1, keep, model=Regressor(width=3)).model, tmp_path / "model.ckpt"
    built = load_from_checkpoint(Regressor, path, dropout=0.5, map_location="cpu")
    assert same(built, model) and (built.hparams.width, built.hparams.dropout) == (3, 0.5)
    whole, part = Regressor(width=3), Regressor(width=3).net
    safeckpt.load_weights(whole, path)
    safeckpt.load_weights(part, path, name="net")
    assert same(whole, model) and same(part, model.net)
    assert main(["export", str(path), str(tmp_path / "plain.ckpt")]) == 0
    assert same(Regressor.load_from_checkpoint(tmp_path / "plain.ckpt"), model)


def test_it_works_behind_lightnings_background_writer(tmp_path):
    plugins = [AsyncCheckpointIO(SafeCheckpointIO())]
    run = fit(tmp_path, 2, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), plugins=plugins)
    assert same(load_from_checkpoint(Regressor, tmp_path / "epoch=1.ckpt"), run)


def test_it_keeps_and_resumes_on_s3(tmp_path, monkeypatch):
    with servers.moto() as server:
        # ModelCheckpoint makes clients of its own, which only fsspec's configuration reaches.
        monkeypatch.setitem(fsspec.config.conf, "s3", server.options)
        url = server.url("run")
        fit(tmp_path, 2, ModelCheckpoint(url, "{epoch}", save_last=True))
        names = [path.rpartition("/")[2] for path in server.filesystem().ls(url)]
        assert names == ["epoch=1.ckpt", "last.ckpt"]
        resumed = fit(tmp_path, 3, resume=f"{url}/last.ckpt")
        monkeypatch.delitem(fsspec.config.conf, "s3")
        resumed.save_checkpoint(f"{url}/end.ckpt", storage_options=server.options)
        loaded = load_from_checkpoint(Regressor, f"{url}/end.ckpt", storage_options=server.options)
    assert same(loaded, fit(tmp_path / "whole", 3))


def test_without_lightning_the_error_names_the_extra():
    script = "import sys; sys.modules['lightning'] = None; import safeckpt.integrations.lightning"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'safeckpt[lightning]'" in done.stderr.splitlines()[-1]
