"""The Python in the manual runs as it is printed."""

import re
from pathlib import Path

import pytest
import torch

import safeckpt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def run_blocks(page, names):
    for block in re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        exec(compile(block, page, "exec"), names)
    return names


def run_page(page, **more):
    """Runs a page's blocks in order, among the objects that any training script has."""

    def build_model(width):
        return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 1))

    def train_step(x, y):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    model = build_model(64)
    optimizer = torch.optim.AdamW(model.parameters())
    dataset = torch.utils.data.TensorDataset(*torch.linspace(0, 1, 640).view(128, 5).split(4, 1))
    names = {
        **locals(),
        "safeckpt": safeckpt,
        "torch": torch,
        "loader": safeckpt.DataLoader(dataset, batch_size=64),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5),
        "validate": iter([0.3, 0.1, 0.2]).__next__,
        **more,
    }
    return run_blocks(page, names)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_example_runs_by_itself_and_a_second_run_has_nothing_left_to_do():
    first, second = run_blocks("README.md", {}), run_blocks("README.md", {})
    assert first["ckpt"].global_step == second["ckpt"].global_step == 20
    assert torch.equal(first["model"].weight, second["model"].weight)


def test_the_api_page_keeps_and_finds_the_best():
    names = run_page("docs/api.md")
    assert (names["best"].step, names["ckpt"].global_step) == (4, 0)
    assert torch.equal(names["model"][0].weight, names["best"].load("model")["0.weight"])


def test_a_run_under_way_moves_over(capsys):
    model = torch.nn.DataParallel(
        torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Linear(64, 1))
    )
    optimizer = torch.optim.AdamW(model.parameters())
    old = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**old, "epoch": 7, "step": 16}, "old.pt")
    with pytest.warns(safeckpt.CheckpointWarning, match="no checksums"):
        run_page("docs/migrating.md")
    assert run_page("docs/migrating.md")["ckpt"].global_step == 20
    assert capsys.readouterr().out == "epoch 8\nepoch 9\n"
    first = safeckpt.open_checkpoint("runs/moved", 16).load("model")
    assert torch.equal(first["0.weight"], model.module[0].weight.cpu())


def test_the_format_page_is_enough_to_read_a_checkpoint():
    weight = torch.rand(3_000_000)
    checkpoint = safeckpt.CheckpointManager("run", objects={"weight": weight}).save()
    arrays = run_page("docs/format.md")["read_arrays"](checkpoint.path)
    assert arrays["weight"] == ("F32", [3_000_000], weight.numpy().tobytes())


def test_the_types_page_stores_its_classes():
    names = run_page("docs/types.md", __name__="types_page")
    assert names["back"]["projector"].rank == 4
    assert names["back"]["words"].index == {"a": 0, "b": 1}


def remedies(name):
    """What docs/errors.md tells the reader to do about this error or warning."""
    page = (ROOT / "docs/errors.md").read_text()
    sections = dict(re.findall(r"^## (\w+).*\n((?s:.*?))(?=^## |\Z)", page, re.M))
    section = sections["Warnings" if name.endswith("Warning") else name]
    table = [row.strip("|").split("|") for row in re.findall(r"^\|.*", section, re.M)]
    if not table:
        return re.findall(r"\*\*Remedy:\*\*((?s:.*))", section)
    heading, _, *rows = table
    assert heading[-1].strip() == "remedy" and {len(row) for row in rows} == {len(heading)}
    if name.endswith("Warning") and name != "CheckpointWarning":  # the base has all the rows
        rows = [row for row in rows if f"`{name}`" in row[0]]
    return [row[-1] for row in rows]


@pytest.mark.parametrize(
    "name",
    [n for n in safeckpt.__all__ if n.endswith(("Error", "Warning")) and n != "CheckpointError"],
)
def test_every_error_and_warning_has_its_remedy(name):
    assert remedies(name)
    assert all(len(remedy.split()) >= 2 for remedy in remedies(name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.parent == ROOT or f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
