"""docs/recipes.md, as it is printed."""

import re
import shlex
from collections import OrderedDict

import gymnasium
import pytest
import torch
from torch import nn

import safeckpt
from tests.test_docs import ROOT, elsewhere  # noqa: F401

_, *PARTS = re.split(r"^## (.*)\n", (ROOT / "docs/recipes.md").read_text(), flags=re.M)
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


def network(body="body", outputs=1):
    return nn.Sequential(OrderedDict({body: nn.Linear(4, 8), "head": nn.Linear(8, outputs)}))


def follow(*starts, on_batch=lambda x: 0, **more):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.utils.data.TensorDataset(*torch.linspace(0, 1, 60).view(12, 5).split(4, 1))
    loader = safeckpt.DataLoader(data, batch_size=4, shuffle=True)

    def train_step(x, y):
        optimizer.zero_grad()
        (
            loss := nn.functional.mse_loss(model(x), y) + on_batch(loader) * model.head.bias.exp()
        ).backward()
        optimizer.step()
        return loss

    names = {**locals(), "safeckpt": safeckpt, "gymnasium": gymnasium, **more}
    for start in starts:
        (text,) = [text for title, text in SECTIONS.items() if title.startswith(start)]
        for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
            exec(block, names)
    return names


def test_a_new_head_is_skipped_only_once():
    old = network("encoder", 5)
    safeckpt.CheckpointManager("runs/pretrained", model=old, monitor="v", mode="min").save(
        metrics={"v": 1}
    )
    first = follow("Fine-tune")
    assert torch.equal(first["model"].body.weight, old.encoder.weight)
    first["model"].head.bias.data.fill_(7)
    first["ckpt"].save()
    assert follow("Fine-tune")["model"].head.bias == 7


def test_the_evaluator_scores_each_and_the_last_five_are_averaged():
    names = follow("An evaluator", "Average", validate=lambda model: model.head.bias)
    last = safeckpt.checkpoints("runs/a")
    assert [each.step for each in last] == [22, 24, 26, 28, 30]
    mean = sum(each.metrics["val_loss"] for each in last) / 5
    assert names["model"].head.bias.item() == pytest.approx(mean)


def test_a_rollback_skips_the_bad_batch_and_a_requeue_remembers(tmp_path, monkeypatch):
    seen = []

    def on_batch(loader):
        seen.append((loader.epoch, loader.position))
        if len(seen) == crash_at:
            raise KeyboardInterrupt
        return 1e9 * (seen[-1] == (1, 1))

    crash_at = 0
    whole = follow("Roll back", on_batch=on_batch)
    assert whole["ckpt"].extra["bad"] == [(1, 1)] and whole["ckpt"].global_step == 9
    (tmp_path / "again").mkdir(), monkeypatch.chdir("again"), seen.clear()
    crash_at = 5  # the first batch after the rollback
    with pytest.raises(KeyboardInterrupt):
        follow("Roll back", on_batch=on_batch)
    resumed = follow("Roll back", on_batch=on_batch)
    assert seen.count((1, 1)) == 1
    assert torch.equal(resumed["model"].head.weight, whole["model"].head.weight)


@pytest.mark.slow
def test_a_bf16_model_is_published(cli):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, n_positions=4)
    model = transformers.GPT2LMHeadModel(config)
    safeckpt.CheckpointManager("runs/gpt", model=model, monitor="v", mode="min").save(
        metrics={"v": 1}
    )
    (command,) = re.findall(r"^safeckpt (.*)", SECTIONS["Publish a bf16 model"], re.M)
    assert cli(*shlex.split(command)).status == 0
    published = follow("Publish", config=config, transformers=transformers)["published"]
    assert torch.equal(published.lm_head.weight, model.lm_head.weight.bfloat16())


def test_an_environment_goes_on_as_if_it_had_not_stopped(tmp_path, monkeypatch):
    whole = follow("Keep a gym", episodes=6)["observation"]
    (tmp_path / "again").mkdir(), monkeypatch.chdir("again")
    follow("Keep a gym", episodes=3)
    assert (follow("Keep a gym", episodes=6)["observation"] == whole).all()
