"""The folders of others, and files that are not what they were taken for."""

import gzip
import json
import os
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import safeckpt

pytestmark = pytest.mark.filterwarnings("ignore:.*no checksums", "ignore:torch.distributed is")


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=9, n_positions=4))


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["2KB", "1GB"])
def test_a_hugging_face_folder_loads_and_imports(tmp_path, cli, shard):
    (model := gpt()).save_pretrained(tmp_path / "hub", max_shard_size=shard)
    assert cli("import", tmp_path / "hub", tmp_path / "one").status == 0
    assert cli("diff", tmp_path / "hub", tmp_path / "one").status == 0
    for source in ("hub", "one"):
        safeckpt.load_weights(other := gpt(), tmp_path / source)
        assert_same(model, other)


@pytest.mark.slow
def test_published_files_load_with_their_stale_keys_and_without_the_prefix():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    folder = Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors")).parent
    for other, expected in ((type(model), model), (type(model.transformer), model.transformer)):
        safeckpt.load_weights(other := other(model.config), folder)
        assert_same(expected, other)


@pytest.mark.parametrize(
    ("files", "text"),
    [
        ({"w": "gone.safetensors"}, "is missing"),
        ({"x": "a"}, "lacks x"),
        ({"w": "../a"}, "outside"),
    ],
)
def test_an_index_that_does_not_fit_its_shards_is_refused(tmp_path, files, text):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "a")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(safeckpt.CorruptCheckpointError, match=text):
        safeckpt.load(tmp_path)


class Own:
    pass


def test_a_dcp_folder_gives_its_model_and_its_pickles_only_with_consent(tmp_path, cli):
    model, other = nn.Linear(3, 2), nn.Linear(3, 2)
    state = {"model": model.state_dict(), "lists": [{"a": torch.ones(2)}, 7], "own": Own()}
    dcp.save({"app": state}, checkpoint_id=tmp_path / "dcp")
    safeckpt.load_weights(other, tmp_path / "dcp")
    assert_same(model, other)
    with pytest.raises(safeckpt.UnsupportedTypeError, match="weights_only=False"):
        safeckpt.load(tmp_path / "dcp")
    loaded = safeckpt.load(tmp_path / "dcp", weights_only=False)["app"]
    assert (type(loaded["own"]), loaded["lists"][1]) == (Own, 7)
    flags = ("--trust-pickle", "--name", "model")
    assert cli("import", tmp_path / "dcp", tmp_path / "one", *flags).status == 0
    assert list(safeckpt.load(tmp_path / "one")) == ["weight", "bias"]


def test_nothing_in_dcps_metadata_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "__0_0.distcp").touch()
    with pytest.raises(safeckpt.CorruptCheckpointError, match="did not finish"):
        safeckpt.load(tmp_path)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="DCP folder"):
        safeckpt.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_import_takes_a_submodule_of_the_best(tmp_path, cli):
    model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 1)})
    manager = safeckpt.CheckpointManager(tmp_path / "r", model=model, monitor="v", mode="min")
    manager.save(metrics={"v": 1})
    assert cli("import", tmp_path / "r@best", tmp_path / "one", "--name", "model.body").status == 0
    safeckpt.load_weights(other := nn.Linear(2, 2), tmp_path / "one")
    assert_same(model.body, other)


def cut(save, length):
    def write(path):
        save({"w": torch.ones(4000)}, path)
        os.truncate(path, length)

    return write


def legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


WRONG = [
    (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
    (lambda path: path.write_text("\n<!DOCTYPE html><html>404</html>"), "web page"),
    (lambda path: path.write_bytes(gzip.compress(b"weights")), "gzip"),
    (lambda path: path.write_text('{"metadata": {}, "weight_map": {}}'), "Name the folder"),
    (Path.touch, "is empty"),
    (cut(torch.save, 9000), "cut short"),
    (cut(legacy, 9000), "cut short"),
    (cut(safetensors.torch.save_file, 9000), "cut short"),
    (cut(safetensors.torch.save_file, 20), "cut short"),
]


@pytest.mark.parametrize(("write", "text"), WRONG)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, cli, write, text):
    write(path := tmp_path / "file")
    with pytest.raises(safeckpt.CorruptCheckpointError, match=text):
        safeckpt.load(path)
    assert text in cli("import", path, tmp_path / "out").err


def test_so_is_a_tensor_file_of_a_checkpoint_and_an_lfs_pointer_in_its_place(tmp_path):
    checkpoint = safeckpt.CheckpointManager(tmp_path, model=nn.Linear(2, 2)).save()
    file = next(Path(checkpoint.path).glob("model*"))
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="Name the directory"):
        safeckpt.load(file)
    WRONG[0][0](file)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="LFS pointer"):
        checkpoint.verify()


@pytest.mark.parametrize("kind", ["file", "dcp"])
def test_import_checks_the_crcs(tmp_path, cli, kind):
    state, source = {"w": torch.ones(10_000)}, tmp_path / "old"
    torch.save(state, source) if kind == "file" else dcp.save(state, checkpoint_id=source)
    file = source if kind == "file" else next(source.glob("*.distcp"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x40
    file.write_bytes(data)
    result = cli("import", source, tmp_path / "new")
    assert result.status == 1 and "CRC" in result.err and not (tmp_path / "new").exists()


def test_a_file_that_was_saved_without_crcs_imports(tmp_path, cli):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(9)}, tmp_path / "old")
    finally:
        torch.serialization.set_crc32_options(True)
    assert cli("import", tmp_path / "old", tmp_path / "new").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ViTForImageClassification", "MixtralForCausalLM"])
def test_files_whose_class_converts_them_load_also_under_a_new_head(tmp_path, name):
    import transformers

    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "image_size": 16}
    (model := kind(kind.config_class(**sizes))).save_pretrained(tmp_path)
    safeckpt.load_weights(other := kind(model.config), tmp_path)
    assert_same(model, other)
    if name.startswith("ViT"):
        other = kind(kind.config_class(**sizes, num_labels=7))
        with pytest.raises(safeckpt.MismatchError, match=r"classifier\.weight: shape"):
            safeckpt.load_weights(other, tmp_path)
        safeckpt.load_weights(other, tmp_path, skip="classifier")
        assert_same(model.vit, other.vit)


@pytest.mark.slow
def test_a_head_that_the_config_does_not_know_gets_its_stored_values(tmp_path, cli):
    import transformers

    def build():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16}
        config = transformers.ViTConfig(**sizes, num_attention_heads=2)
        (model := transformers.ViTForImageClassification(config)).classifier = nn.Linear(8, 5)
        return model

    (model := build()).save_pretrained(folder := tmp_path / "folder")
    cli("import", folder, tmp_path / "file")
    for source in (folder, tmp_path / "file"):
        safeckpt.load_weights(other := build(), source)
        assert_same(model, other)
    (other := build()).head = other.classifier
    del other.classifier
    safeckpt.load_weights(other, folder, rename={"classifier": "head"})
    assert_same(model.vit, other.vit), assert_same(model.classifier, other.head)


@pytest.mark.slow
def test_a_head_that_the_script_untied_is_missing_and_stays():
    state = {k: v for k, v in gpt().state_dict().items() if "lm_head" not in k}
    model = gpt()
    model.lm_head.weight = nn.Parameter(torch.ones_like(model.lm_head.weight))
    result = safeckpt.load_weights(model, state | {"more": torch.ones(1)}, strict=False)
    assert result.missing_keys == ["lm_head.weight"] and model.lm_head.weight.eq(1).all()


@pytest.mark.slow
def test_a_file_may_lack_what_the_class_says():
    state = {k: v for k, v in gpt().state_dict().items() if "wpe" not in k}
    with pytest.raises(safeckpt.MismatchError, match="wpe"):
        safeckpt.load_weights(model := gpt(), state)
    model._keys_to_ignore_on_load_missing = ["wpe"]
    before = model.transformer.wpe.weight.clone()
    with pytest.warns(safeckpt.CheckpointWarning, match="stay as they are"):
        safeckpt.load_weights(model, state)
    assert model.transformer.wpe.weight.equal(before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_nested_values_of_a_dcp_folder_are_read(tmp_path):
    for k in (1, 3):
        dcp.save({"G": {"w": [torch.ones(2) * k]}, "n": k}, checkpoint_id=tmp_path / str(k))
    assert safeckpt.average([tmp_path / "1", tmp_path / "3"])["G"]["w"][0].tolist() == [2, 2]


@pytest.mark.parametrize("save", [torch.save, safeckpt.save])
def test_a_config_under_the_key_model_is_not_taken_for_the_weights(tmp_path, cli, save):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    save({"model": {"width": 2}, "state_dict": model.state_dict()}, tmp_path / "file")
    safeckpt.load_weights(other, tmp_path / "file")
    assert_same(model, other)
    cli("export", tmp_path / "file", tmp_path / "out.pt", "--dtype", "bf16")
    assert list(torch.load(tmp_path / "out.pt")) == ["weight", "bias"]


def test_a_key_that_a_lightning_module_has_too_does_not_hide_its_model():
    model, other = (nn.ModuleDict({"a": nn.Linear(2, 2), "fc": nn.Linear(2, 2)}) for _ in "12")
    outer = nn.ModuleDict({"model": model, "fc": nn.Linear(2, 2)})
    safeckpt.load_weights(other, {"state_dict": outer.state_dict()})
    assert_same(model, other)


def test_a_buffer_may_be_under_one_of_its_names():
    model = nn.Sequential(nn.Identity(), nn.Identity())
    model[0].mask = model[1].mask = nn.Buffer(torch.zeros(2))
    safeckpt.load_weights(model, {"0.mask": torch.ones(2)})
    assert model[1].mask.tolist() == [1, 1]
