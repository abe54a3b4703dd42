"""``rename``, and the ``rename`` and ``skip`` that a ``MismatchError`` proposes."""

import random
import re
from collections import OrderedDict

import pytest
import torch
from torch import nn, optim

import safeckpt
from safeckpt.errors import CheckpointWarning, MismatchError
from tests.state.jobs import bits, loss_of, mlp, seed_all, train


def net(**layers):
    return nn.Sequential(OrderedDict(layers))


def build(body="body", head="head", named=False):
    model = net(**{body: mlp(), head: nn.Linear(2, 3)})
    return model, optim.Adam(model.named_parameters() if named else model.parameters())


def values(model):
    return bits(list(model.state_dict().values()))


def proposal(call):
    """The arguments that the error proposes, as a user would paste them."""
    with pytest.raises(MismatchError) as caught:
        call()
    found = re.search(r"Or pass this.*\n  (.*)", str(caught.value))
    return found and eval(f"dict({found[1]})")


@pytest.mark.parametrize("named", [False, True])
def test_moments_flags_modes_and_pending_gradients_follow(manager, named):
    first, moments = build("trunk", "fc", named)
    ckpt = manager("first", model=first, optimizer=moments)
    train(first, moments)
    first.trunk[1].eval()
    first.fc.bias.requires_grad_(False)
    moments.zero_grad()
    loss_of(first).backward()
    saved = ckpt.save()
    model, optimizer = build(named=named)
    ckpt = manager(model=nn.DataParallel(model), optimizer=optimizer)
    ckpt.restore(saved, rename={"model.fc": "model.head", "model.trunk": "model.body"})
    for each, stepper in ((first, moments), (model, optimizer)):
        seed_all(1)
        stepper.step()
        train(each, stepper)
    assert values(model) == values(first)
    assert not model.body[1].training and not model.head.bias.requires_grad
    ckpt.restore(ckpt.save())


def test_rules_apply_at_once_and_the_longest_wins(manager):
    def twins():
        return net(a=net(x=nn.Linear(4, 4), y=nn.Linear(4, 4)), b=net(x=nn.Linear(4, 4)))

    first, model = twins(), twins()
    rename = {"model.a": "model.b", "model.b": "model.a", "model.a.y": "model.a.y"}
    saved = manager("first", model=first).save()
    manager(model=model).restore(saved, rename=rename)
    assert list(map(values, (model.a.x, model.a.y, model.b.x))) == list(
        map(values, (first.b.x, first.a.y, first.a.x))
    )


def test_whole_objects_and_the_members_and_keys_of_containers(manager):
    first, moments = build()
    train(first, moments)
    critic, shadow = mlp(), {"fc.weight": torch.rand(2)}
    then = {"net": first, "adam": moments, "old": {"d": critic, "n": 5}, "shadow": shadow}
    saved = manager("first", objects=then).save()
    (model, optimizer), nets, now = build(), {"critic": mlp()}, {"head.weight": torch.zeros(2)}
    outer = net(inner=model)
    rename = {"net": "model.inner", "adam": "optimizer", "old": "nets", "old.d": "nets.critic"}
    manager(model=outer, optimizer=optimizer, objects={"nets": nets, "shadow": now}).restore(
        saved, rename=rename | {"shadow.fc": "shadow.head"}
    )
    assert bits([model, optimizer, nets["critic"]]) == bits([first, moments, critic])
    assert nets.keys() == {"critic", "n"}
    assert bits(now) == bits({"head.weight": shadow["fc.weight"]})


def test_the_top_of_an_epoch_is_replayed_under_the_new_names(manager):
    def run(root, head, stop, **options):
        model, optimizer = build(head=head)
        loader, seen = safeckpt.DataLoader(range(3), seed=0), []
        ckpt = manager(root, model=model, optimizer=optimizer, loader=loader)
        ckpt.restore(**options)
        for _ in loader.epochs(2):
            seen.append(model[1].bias.requires_grad)
            model[1].bias.requires_grad_(not seen[-1])
            for _ in loader:
                train(model, optimizer)
                ckpt.step()
                if ckpt.global_step == stop:
                    return ckpt.save(), seen, values(model)
        raise AssertionError

    seed_all(0)
    whole = run("whole", "head", 6)[2]
    seed_all(0)
    saved = run("first", "fc", 4)[0]
    assert run("then", "head", 6, which=saved, rename={"model.fc": "model.head"})[1:] == (
        [False],
        whole,
    )


def test_a_frozen_base_that_was_left_out_is_checked_under_its_new_name(manager):
    def tuned(body, seed):
        seed_all(seed)
        model = build(body)[0]
        model[0].requires_grad_(False)
        return model

    saved = manager("first", model=tuned("trunk", 0), save_frozen=False).save()
    manager(model=tuned("body", 0)).restore(saved, rename={"model.trunk": "model.body"})
    safeckpt.load_weights(tuned("body", 0)[0], saved, name="model.trunk")
    with pytest.raises(MismatchError, match=r"  model\.body\.0\.weight: other values"):
        manager(model=tuned("body", 1)).restore(saved, rename={"model.trunk": "model.body"})
    with pytest.raises(MismatchError, match=r"  body\.0\.weight: other values"):
        safeckpt.load_weights(tuned("body", 1), saved, rename={"trunk": "body"})


@pytest.mark.parametrize(
    ("rename", "error", "words"),
    [
        ({"model.hea": "model.x"}, MismatchError, r"(?s)'model\.hea', which.*rename only once"),
        ({"model.*": "model.x"}, MismatchError, "no globs"),
        ({"head": "x"}, MismatchError, "one of model, other"),
        ({"model.head": "model.body.0"}, MismatchError, r"one name, model\.body\.0\.weight"),
        ({"model": "other"}, MismatchError, "one name, other"),
        ({"model.head": "other.head"}, MismatchError, "cannot split or join"),
        ({"model.head": "model.tail"}, MismatchError, r"model\.tail\.weight: only in the"),
        (["model.head"], TypeError, "Pass a dict"),
        ({"model.head": None}, TypeError, "Pass a dict"),
    ],
)
def test_a_wrong_rename_is_an_error_and_changes_nothing(manager, rename, error, words):
    model = build()[0]
    ckpt = manager(model=model, objects={"other": mlp()})
    saved = ckpt.save()
    model.head.bias.data.add_(1)
    before = bits(model)
    with pytest.raises(error, match=words):
        ckpt.restore(saved, rename=rename)
    assert bits(model) == before


def test_a_list_is_not_reordered(manager):
    ckpt = manager(objects={"nets": [mlp(), mlp()]})
    with pytest.raises(MismatchError, match="reorder a list"):
        ckpt.restore(ckpt.save(), rename={"nets.0": "nets.1", "nets.1": "nets.0"})


def blocks(count=6, norm="norm", width=4):
    return nn.Sequential(
        *(net(mix=nn.Linear(4, 4), **{norm: nn.LayerNorm(width)}) for _ in range(count))
    )


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda: net(body=blocks(), fc=nn.Linear(4, 9)), {"skip": ["fc"]}),
        (lambda: net(body=blocks(), head=nn.Linear(4, 3)), {"rename": {"fc": "head"}}),
        (lambda: net(body=blocks(), head=nn.Linear(5, 3)), {"skip": ["fc", "head"]}),
        (lambda: net(body=blocks()), {"skip": ["fc"]}),
        (lambda: net(body=blocks(8), fc=nn.Linear(4, 3)), {"skip": ["body.6", "body.7"]}),
        (lambda: net(body=blocks(width=2), fc=nn.Linear(4, 3)), {"skip": ["body.*.norm"]}),
        (lambda: net(all=net(body=blocks(), fc=nn.Linear(4, 3))), {"rename": {"": "all"}}),
        (
            lambda: net(trunk=blocks(), fc=nn.Linear(4, 9)),
            {"rename": {"body": "trunk"}, "skip": ["fc"]},
        ),
        (
            lambda: net(body=blocks(norm="ln"), fc=nn.Linear(4, 3)),
            {"rename": {f"body.{at}.norm": f"body.{at}.ln" for at in range(6)}},
        ),
        (lambda: net(other=nn.Linear(1, 1)), None),
    ],
)
def test_the_error_proposes_what_fits(manager, now, expected):
    first, model = net(body=blocks(), fc=nn.Linear(4, 3)), now()
    moments = optim.Adam(first.parameters())
    train(first, moments)
    saved = manager("first", model=first, optimizer=moments).save()
    assert proposal(lambda: safeckpt.load_weights(model, saved)) == expected
    ckpt = manager(model=model, optimizer=optim.Adam(model.parameters()))
    options = proposal(lambda: ckpt.restore(saved))
    assert bool(options) == bool(expected)
    if expected:
        ckpt.restore(saved, **options)
        other = now()
        assert safeckpt.load_weights(other, saved, **expected) == ([], [])
        for each in (model, other):
            assert torch.equal(next(each.parameters()), next(first.parameters()))


def test_a_proposal_keeps_what_was_passed_and_covers_whole_objects(manager):
    saved = manager("first", objects={"net": build(head="fc")[0], "log": [1]}).save()
    ckpt = manager(model=net(body=mlp(), head=nn.Linear(2, 5)))
    options = proposal(lambda: ckpt.restore(saved, skip="rng"))
    assert options == {"rename": {"net": "model"}, "skip": ["rng", "log"]}
    options = proposal(lambda: ckpt.restore(saved, **options))
    assert options == {"rename": {"net": "model"}, "skip": ["rng", "log", "model.fc", "model.head"]}
    ckpt.restore(saved, **options)


def test_layers_that_cannot_be_told_apart_are_not_paired_by_a_guess():
    state = net(a=nn.Linear(2, 2), b=nn.Linear(2, 2), c=nn.Linear(1, 1)).state_dict()
    model = net(x=nn.Linear(2, 2), y=nn.Linear(2, 2), c=nn.Linear(1, 1))
    assert proposal(lambda: safeckpt.load_weights(model, state)) == {"skip": [*"abxy"]}


def test_whatever_is_proposed_fits():
    def grown(draw, depth):
        if not depth or draw.random() < 0.3:
            return nn.Linear(1, draw.randint(1, 3), bias=draw.random() < 0.8)
        names = draw.sample(["0", "1", "2", "a", "b"], draw.randint(1, 3))
        return nn.ModuleDict({name: grown(draw, depth - 1) for name in names})

    def shapes(state):
        return {key: value.shape for key, value in state.items()}

    renames = 0
    for seed in range(400):
        first, model = (nn.ModuleDict({"m": grown(random.Random(seed), 3)}) for _ in range(2))
        draw = random.Random(-seed)
        for _ in range(2):
            owner = draw.choice([m for m in model.modules() if isinstance(m, nn.ModuleDict)])
            moved = owner.pop(draw.choice(list(owner)))
            owner[draw.choice("01ab")] = draw.choice([moved, net(a=moved), grown(draw, 2)])
        state = first.state_dict()
        if shapes(state) == shapes(model.state_dict()):
            continue
        if options := proposal(lambda: safeckpt.load_weights(model, state)):  # noqa: B023
            assert safeckpt.load_weights(model, state, **options) == ([], []), seed
            renames += "rename" in options
    assert renames > 50


@pytest.mark.parametrize(
    ("nest", "rename"),
    [
        (lambda state: state, {"fc": "head"}),
        (lambda state: {f"module.{k}": v for k, v in state.items()}, {"fc": "head"}),
        (lambda state: {f"module.{k}": v for k, v in state.items()}, {"module.fc": "head"}),
        (lambda state: {"state_dict": {f"model.{k}": v for k, v in state.items()}}, {"fc": "head"}),
        (lambda state: {f"q.{k}": v for k, v in state.items()}, {"q.": "", "q.fc": "head"}),
    ],
)
def test_load_weights_renames_with_or_without_the_wrappers_part(tmp_path, nest, rename):
    first = build(head="fc")[0]
    safeckpt.save(nest(first.state_dict()), tmp_path / "file")
    for source in (tmp_path / "file", nest(first.state_dict())):
        safeckpt.load_weights(model := build()[0], source, rename=rename)
        assert values(model) == values(first)
        with pytest.raises(MismatchError, match="rename has 'fcc'"):
            safeckpt.load_weights(model, source, rename=rename | {"fcc": "x"}, strict=False)


def test_a_models_own_state_dict_can_swap_its_layers():
    model = net(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    before = [values(model.b), values(model.a)]
    safeckpt.load_weights(model, model.state_dict(), rename={"a": "b", "b": "a"})
    assert [values(model.a), values(model.b)] == before


def test_skip_sees_the_new_names_and_still_warns_in_the_runs_own_root(manager):
    manager(model=build(head="fc")[0]).save()
    with pytest.warns(CheckpointWarning, match="every resume"):
        manager(model=build()[0]).restore(rename={"model.fc": "model.head"}, skip="model.head")
