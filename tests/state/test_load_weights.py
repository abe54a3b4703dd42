"""``load_weights``: one model's weights from anything that holds them."""

import io
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import safeckpt
from safeckpt.errors import CheckpointWarning, CorruptCheckpointError, MismatchError
from tests.state.jobs import bits, mlp, train
from tests.state.module_scripts import Counting, tied

WRITERS = {
    "ours": safeckpt.save,
    "torch": torch.save,
    "safetensors": safetensors.torch.save_file,
}


def weights(model):
    return bits([*model.parameters(), *model.buffers()])


@pytest.fixture
def load(tmp_path):
    """Writes a file, and loads it into a model."""

    def run(writer, content, model, **options):
        WRITERS[writer](content, tmp_path / "file")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*carries no checksums")
            return safeckpt.load_weights(model, tmp_path / "file", **options)

    return run


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def compiled_inside(model):
    model[0] = torch.compile(model[0], backend="eager")
    return nn.DataParallel(model)


WRAPPINGS = [lambda model: model, nn.DataParallel, compiled_inside]


def test_from_a_root_a_checkpoint_its_path_and_a_stream(manager, tmp_path):
    model, critic = nn.DataParallel(mlp()), mlp()
    ckpt = manager(model=model, objects={"nets": {"critic": critic}})
    older, expected = ckpt.save(1), weights(model)
    train(model, optim.Adam(model.parameters()))
    ckpt.save(2)
    safeckpt.save(model.state_dict(), stream := io.BytesIO())
    stream.seek(0)
    for source, name, result in [
        (tmp_path / "run", "model", weights(model)),
        (stream, "model", weights(model)),
        (older, "model", expected),
        (older.path, "model", expected),
        (older, "nets.critic", weights(critic)),
    ]:
        target = mlp()
        assert safeckpt.load_weights(target, source, name=name) == ([], [])
        assert weights(target) == result
    with pytest.raises(MismatchError, match=r"no object 'ema'.*model, nets\.critic"):
        safeckpt.load_weights(mlp(), older, name="ema")


@pytest.mark.parametrize("writer", WRITERS)
def test_saved_with_any_wrapping_and_loaded_with_any_other(load, writer):
    for then in WRAPPINGS:
        for now in WRAPPINGS:
            source, target = then(mlp()), now(mlp())
            load(writer, source.state_dict(), target)
            assert weights(target) == weights(source)


@pytest.mark.parametrize("writer", ["ours", "torch"])
@pytest.mark.parametrize(
    ("nest", "name"),
    [
        (lambda m: {"state_dict": prefixed("module.", m), "epoch": 3}, "model"),
        (lambda m: {"model": m.state_dict(), "optimizer": {"state": {}}}, "model"),
        (lambda m: {"model_state_dict": m.state_dict()}, "model"),
        (lambda m: {"model": {"state_dict": m.state_dict()}}, "model"),
        (lambda m: {"model": mlp().state_dict(), "ema": m.state_dict()}, "ema"),
        (lambda m: {"state_dict": prefixed("model.", m) | prefixed("loss.", mlp())}, "model"),
        (lambda m: {"state_dict": prefixed("module.model._orig_mod.", m)}, "model"),
        (lambda m: {"state_dict": prefixed("g.", mlp()) | prefixed("d.net.", m)}, "d.net"),
    ],
)
def test_the_usual_nestings_and_prefixes(load, writer, nest, name):
    source, target = mlp(), mlp()
    load(writer, nest(source), target, name=name)
    assert weights(target) == weights(source)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("wrap", WRAPPINGS[:2])
@pytest.mark.parametrize("own_weights", [False, True])
def test_a_real_attribute_called_module_is_not_taken_for_a_wrapper(load, writer, wrap, own_weights):
    def build():
        model = nn.Linear(2, 2) if own_weights else nn.Module()
        model.module = nn.Linear(2, 2)
        return model

    source, target = build(), build()
    load(writer, wrap(source).state_dict(), target)
    assert weights(target) == weights(source)


def test_a_tied_weight_that_the_file_holds_once_is_not_missing(load):
    source, target = tied(), tied()
    state = {key: value for key, value in source.state_dict().items() if key != "0.weight"}
    assert load("safetensors", state, target) == ([], [])
    assert weights(target) == weights(source) and target[0].weight is target[2].weight


def test_weights_that_differ_are_not_loaded_into_one_tied_weight(load):
    source = tied()
    source[2].weight = nn.Parameter(torch.randn(4, 4))
    with pytest.raises(MismatchError, match=r"2\.weight: tied to 0\.weight now"):
        load("ours", source.state_dict(), tied())


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("writer", WRITERS)
def test_matching_no_key_is_always_an_error(load, writer, strict):
    with pytest.raises(MismatchError, match=r"No key .* has 'net\..*Pass name="):
        load(writer, prefixed("net.", mlp()), mlp(), strict=strict)


def test_a_name_that_the_file_lacks_does_not_load_another_model(load):
    with pytest.raises(MismatchError, match="No key"):
        load("torch", {"model": mlp().state_dict()}, mlp(), name="ema")


def test_strict_false_allows_other_keys_and_no_other_shapes(load):
    source, target = mlp(), mlp()[:3].append(nn.ReLU()).append(nn.Linear(6, 5))
    before = weights(target)
    with pytest.raises(MismatchError, match=r"4\.weight: missing"):
        load("ours", source.state_dict(), target)
    assert weights(target) == before
    result = load("ours", source.state_dict(), target, strict=False)
    assert result == (["4.weight", "4.bias"], ["3.weight", "3.bias"])
    assert weights(target[0]) == weights(source[0])
    with pytest.raises(MismatchError, match=r"3\.weight: shape"):
        load("ours", source.state_dict(), mlp()[:3].append(nn.Linear(6, 5)), strict=False)


def test_a_cast_is_done_and_warned_of(load):
    source, target = mlp(), mlp().bfloat16()
    with pytest.warns(CheckpointWarning, match=r"torch\.float32 to torch\.bfloat16"):
        load("ours", source.state_dict(), target)
    assert weights(target) == weights(source.bfloat16())


def test_lazy_modules_and_extra_state_load_and_modes_and_flags_stay(load):
    source = nn.Sequential(nn.Linear(4, 4), Counting())
    source(torch.ones(1, 4))
    target = nn.Sequential(nn.LazyLinear(4), Counting().requires_grad_(False)).eval()
    load("ours", source.state_dict(), target)
    assert bits(dict(target.state_dict())) == bits(dict(source.state_dict()))
    assert not target.training and not target[1].weight.requires_grad


def test_only_that_models_bytes_are_read_from_a_checkpoint(manager):
    model, target = mlp(), mlp()
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer, objects={"critic": mlp()})
    train(model, optimizer)
    saved = ckpt.save()
    for file in Path(saved.path).glob("*.safetensors"):
        if not file.name.startswith("model"):
            file.unlink()
    safeckpt.load_weights(target, saved)
    assert weights(target) == weights(model)
    with pytest.raises(CorruptCheckpointError):
        saved.verify()


def test_only_that_models_bytes_are_read_from_a_file_and_those_are_verified(tmp_path):
    models, path, target = {"model": mlp(), "ema": mlp()}, tmp_path / "file", mlp()
    safeckpt.save({name: model.state_dict() for name, model in models.items()}, path)
    data = models["ema"][3].weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(data, data[::-1]))
    safeckpt.load_weights(target, path)
    with pytest.raises(CorruptCheckpointError):
        safeckpt.load_weights(target, path, name="ema")
    assert weights(target) == weights(models["model"])


def test_a_name_goes_on_into_a_submodule_and_nothing_else_is_read(manager, tmp_path):
    net = nn.ModuleDict({"back": nn.ModuleList([mlp()]), "backbone": mlp()})
    saved, file = manager(model=net, objects={"ema": net}).save(), tmp_path / "file"
    safeckpt.save({"model": mlp().state_dict(), "ema": net.state_dict()}, file)
    data = net.backbone[3].weight.detach().numpy().tobytes()
    for path in (file, *Path(saved.path).glob("*.safetensors")):
        path.write_bytes(path.read_bytes().replace(data, data[::-1]))
    for source, name in [
        (saved, "model.back.0"),
        (file, "ema.back.0"),
        (net.state_dict(), "back.0"),
        (net.state_dict(), "model.back.0"),
    ]:
        assert safeckpt.load_weights(target := mlp(), source, name=name) == ([], [])
        assert weights(target) == weights(net.back)
    safeckpt.load_weights(net, saved, skip="backbone")
    with pytest.raises(CorruptCheckpointError):
        safeckpt.load_weights(mlp(), saved, name="model.backbone")
    with pytest.raises(MismatchError, match=r"nothing under 'model\.bac'.*back, backbone"):
        safeckpt.load_weights(mlp(), saved, name="model.bac")


def test_a_dict_is_loaded_and_left_as_it_was():
    source, target = mlp().double(), mlp()
    state, parameters = nn.DataParallel(source).state_dict(), list(target.parameters())
    nn.DataParallel(mlp()).load_state_dict(state, assign=True)
    before = bits([dict(state), state._metadata])
    with pytest.warns(CheckpointWarning, match="cast"):
        safeckpt.load_weights(target, {"epoch": 1, "state_dict": state})
    assert bits([dict(state), state._metadata]) == before
    assert weights(target) == weights(source.float())
    assert list(map(id, target.parameters())) == list(map(id, parameters))
    with pytest.raises(MismatchError, match=r"no values for 0\.weight"):
        safeckpt.load_weights(target, mlp().to("meta").state_dict())


def test_bad_arguments_say_what_is_wanted(load, tmp_path):
    with pytest.raises(MismatchError, match="holds a list, not a state dict"):
        load("ours", [torch.ones(1)], mlp())
    with pytest.raises(TypeError, match="takes a module first"):
        safeckpt.load_weights(tmp_path / "file", mlp())
