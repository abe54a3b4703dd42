"""``verify``: 0 for sound, 1 for corrupt, 2 for not known."""

import errno
import json
import shutil

import pytest
import safetensors.torch
import torch

import safeckpt
from safeckpt.format.stored import Stored
from safeckpt.storage.local import LocalStore
from tests.cli.runs import at, damage_manifest, damage_weights, flip, from_the_future


def statuses(result):
    return {one["step"]: one["status"] for one in result.json}


def test_a_sound_root_is_verified_whole(cli, root):
    status, out, err = cli("verify", root)
    assert (status, err) == (0, "")
    assert out.endswith("4 of 4 checkpoints verified.\n")


def test_it_names_the_damaged_file_and_tensor_and_goes_on(cli, root):
    file = damage_weights(at(root, 4))
    damage_manifest(at(root, 6))
    status, out, _ = cli("verify", root)
    assert status == 1
    assert f"{file}: tensor 'model/2.bias'" in out
    assert statuses(cli("verify", root, "--json")) == {2: "ok", 4: "corrupt", 6: "corrupt", 8: "ok"}
    picked = [cli("verify", f"{root}@{which}").status for which in (2, "best", 6, "latest")]
    assert picked == [0, 1, 1, 0]


def test_every_file_of_a_checkpoint_counts(cli, root):
    checkpoint = at(root, 2)
    for file in list(checkpoint.iterdir()):
        data = file.read_bytes()
        for damage in (flip, lambda file: file.write_bytes(b""), lambda file: file.unlink()):
            damage(file)
            status, out, _ = cli("verify", checkpoint)
            assert status == 1 and file.name in out
            file.write_bytes(data)


@pytest.mark.parametrize("damage", [damage_manifest, damage_weights])
def test_a_corrupt_latest_is_not_passed_over(cli, root, damage):
    damage(at(root, 8))
    assert cli("verify", f"{root}@latest").status == 1


def test_a_manifest_that_an_editor_reformatted_is_reported_as_changed(cli, root):
    manifest = at(root, 8) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=2))
    status, out, _ = cli("verify", root)
    assert status == 1
    assert "has changed since it was written" in out and "reformatting" in out


def test_a_root_with_nothing_to_verify_is_not_a_success(cli, root, tmp_path):
    (tmp_path / "empty").mkdir()
    assert cli("verify", tmp_path / "empty").status == 2
    for manifest in root.glob("*/manifest.json"):
        manifest.unlink()
    status, out, _ = cli("verify", root)
    assert status == 2 and "holds no checkpoint" in out


def test_a_newer_format_is_not_corruption(cli, root):
    from_the_future(at(root, 4))
    result = cli("verify", root, "--json")
    assert (result.status, statuses(result)) == (2, {2: "ok", 4: "error", 6: "ok", 8: "ok"})


def test_an_io_error_is_not_corruption(cli, root, monkeypatch):
    real = LocalStore.open

    def failing(store, path):
        if "000006" in path and "optimizer" in path:
            raise OSError(errno.EIO, "Input/output error", path)
        return real(store, path)

    monkeypatch.setattr(LocalStore, "open", failing)
    result = cli("verify", root, "--json")
    assert (result.status, statuses(result)) == (2, {2: "ok", 4: "ok", 6: "error", 8: "ok"})


def test_a_checkpoint_that_retention_deletes_meanwhile_is_not_corruption(cli, root, monkeypatch):
    real = Stored.verify

    def late(stored, advance):
        if stored.summary.step == 2:
            shutil.rmtree(at(root, 2))
            shutil.rmtree(at(root, 6))
        real(stored, advance)

    monkeypatch.setattr(Stored, "verify", late)
    result = cli("verify", root, "--json")
    assert (result.status, statuses(result)) == (0, {4: "ok", 8: "ok"})


def test_single_files_are_verified_several_at_a_time(cli, tmp_path):
    files = [tmp_path / name for name in ("sound", "flipped", "short")]
    for file in files:
        safeckpt.save({"w": torch.ones(100)}, file)
    assert cli("verify", *files).status == 0
    flip(files[1])
    files[2].write_bytes(files[2].read_bytes()[:200])
    result = cli("verify", *files, "--json")
    assert result.status == 1
    assert [one["status"] for one in result.json] == ["ok", "corrupt", "corrupt"]
    assert "'w'" in result.json[1]["error"]


def test_a_foreign_file_cannot_be_verified(cli, root, tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "old.pt")
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "plain.safetensors")
    for name in ("old.pt", "plain.safetensors"):
        status, out, _ = cli("verify", tmp_path / name)
        assert status == 2 and "no checksums" in out
    status, out, _ = cli("verify", next(at(root, 2).glob("model-*")))
    assert status == 2 and "Name the directory" in out
