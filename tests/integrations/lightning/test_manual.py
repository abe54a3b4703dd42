"""docs/lightning-plugin.md: its code runs, and its table of what is exact is true."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import safeckpt
from tests.integrations.lightning.modules import Regressor, dataset, fit, loader, same

PAGE = Path(__file__).parents[3] / "docs" / "lightning-plugin.md"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The names that its examples define."""
    names = {"MyModule": Regressor, "train_loader": loader(), "dataset": dataset()}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("page"))
        first, *others = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
        exec(first, names)
        names["trained"] = names["trainer"].lightning_module
        for block in others:
            exec(block, names)
    return names


@pytest.mark.slow
def test_the_examples_train_and_load(page):
    assert same(page["module"], page["trained"])


def ours():
    return safeckpt.DataLoader(dataset(), batch_size=4, shuffle=True, seed=1)


def with_workers(page):
    return DataLoader(dataset(), batch_size=4, sampler=page["sampler"], num_workers=1)


@pytest.mark.parametrize(
    ("data", "seeded", "step", "exact", "steps"),
    [
        (lambda page: page["train_loader"], True, None, True, 12),
        (with_workers, True, None, False, 12),
        (lambda page: loader(), False, None, False, 12),
        (lambda page: DataLoader(dataset(), 4, shuffle=True), True, None, False, 12),
        (lambda page: loader(), True, 6, False, 12),
        (lambda page: ours(), True, 6, True, 12),
        (lambda page: ours(), True, 4, False, 8),
        (lambda page: ours(), True, None, False, 12),
    ],
    ids=[
        *("the recipe", "the recipe with workers", "dropout", "shuffle", "mid-epoch"),
        *("our loader in mid-epoch", "our loader on a last batch", "our loader after an epoch"),
    ],
)
@pytest.mark.slow
def test_what_is_exact(page, tmp_path, data, seeded, step, exact, steps):
    def run(*hooks, resume=None):
        torch.manual_seed(0)
        page["sampler"].set_epoch(0)  # as in a new process
        hooks = (*hooks, page["SeedEachStep"]()) if seeded else hooks
        model = Regressor(dropout=0.5)
        return fit(tmp_path, 3, *hooks, resume=resume, model=model, data=data(page))

    whole = run(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=step))
    resumed = run(resume=tmp_path / f"step={step or 4}.ckpt")
    assert (same(resumed, whole), resumed.global_step) == (exact, steps)
