"""``prune``."""

import pytest
import torch

import safeckpt
from safeckpt.storage.root import Root
from tests.cli.runs import (
    at,
    contents_of,
    damage_manifest,
    damage_weights,
    from_the_future,
    save_objects,
    steps_in,
)


def test_without_yes_it_prints_the_plan_and_changes_nothing(cli, root):
    before = contents_of(root)
    status, out, _ = cli("prune", root, "--keep-last", "2")
    plan = [line.split()[:2] for line in out.splitlines()[1:-1]]
    assert plan == [["delete", "2"], ["delete", "4"], ["keep", "6"], ["keep", "8"]]
    assert status == 0 and "--yes" in out
    assert not any(one["deleted"] for one in cli("prune", root, "--keep-last=1", "--json").json)
    assert contents_of(root) == before


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("--keep-last 1", [8]),
        ("--keep-last 9", [2, 4, 6, 8]),
        ("--keep-every 5", [2, 6, 8]),
        ("--keep-best 1", [4, 8]),
        ("--keep-best 1 --monitor loss --mode max", [2, 8]),
        ("--keep-best 1 --keep-last 2", [4, 6, 8]),
    ],
)
def test_with_yes_it_keeps_what_the_rules_protect(cli, root, rules, kept):
    result = cli("prune", root, *rules.split(), "--yes", "--json")
    assert (result.status, steps_in(root)) == (0, kept)
    assert [one["step"] for one in result.json if not one["deleted"]] == kept
    assert cli("verify", root).status == 0


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("", "Say what to keep"),
        ("--keep-last 0", "above zero"),
        ("--keep-last two", "above zero"),
        ("--keep-best 1 --monitor loss", "go together"),
        ("--keep-best 1 --monitor lsos --mode min", "a number for 'lsos'"),
    ],
)
def test_rules_that_make_no_sense_delete_nothing(cli, root, rules, words):
    status, _, err = cli("prune", root, *rules.split(), "--yes")
    assert (status, steps_in(root)) == (2, [2, 4, 6, 8])
    assert words in err


def test_keep_best_needs_a_monitor_from_somewhere(cli, tmp_path):
    save_objects(tmp_path, w=torch.ones(1))
    status, _, err = cli("prune", tmp_path, "--keep-best", "1")
    assert status == 2 and "--monitor" in err


def test_a_checkpoint_is_refused_as_a_root(cli, root):
    status, _, err = cli("prune", at(root, 2), "--keep-last", "1", "--yes")
    assert status == 2 and "not a root" in err


@pytest.mark.parametrize("damage", [damage_weights, damage_manifest])
def test_a_corrupt_checkpoint_never_takes_the_place_of_a_sound_one(cli, root, damage):
    damage(at(root, 8))
    damage(at(root, 4))
    assert cli("prune", root, "--keep-last", "1", "--keep-best", "1", "--yes").status == 1
    assert steps_in(root) == [2, 6, 8]


def test_a_newer_format_stops_it(cli, root):
    from_the_future(at(root, 4))
    status, _, err = cli("prune", root, "--keep-last", "1", "--yes")
    assert (status, steps_in(root)) == (2, [2, 4, 6, 8])
    assert "Upgrade safeckpt" in err


def test_the_users_own_files_stay(cli, root):
    files = [root / "notes.txt", at(root, 2) / "samples.png"]
    for file in files:
        file.write_text("mine")
    assert cli("prune", root, "--keep-last", "1", "--yes").status == 0
    assert [file.read_text() for file in files] == ["mine", "mine"]
    assert [one.step for one in safeckpt.checkpoints(root)] == [8]


def test_it_is_safe_in_the_middle_of_a_live_writers_save(cli, tmp_path, monkeypatch):
    model = torch.nn.Linear(2, 2).requires_grad_(False)
    real, statuses = Root.commit, []

    def commit(*arguments):
        statuses.append(cli("prune", tmp_path, "--keep-last", "1", "--yes").status)
        real(*arguments)

    with safeckpt.CheckpointManager(tmp_path, model=model, incremental=True) as ckpt:
        ckpt.save(1)
        monkeypatch.setattr(Root, "commit", commit)
        for step in range(2, 7):
            ckpt.save(step).verify()
    assert (statuses, steps_in(tmp_path)) == ([0] * 5, [5, 6])


def test_it_plans_again_if_the_writers_retention_overtakes_it(cli, tmp_path, monkeypatch):
    real = safeckpt.Checkpoint.verify
    with safeckpt.CheckpointManager(tmp_path, objects={"w": torch.ones(1)}, keep_last=2) as ckpt:
        ckpt.save(1)
        ckpt.save(2)

        def verify(checkpoint):
            if checkpoint.step == 2:
                ckpt.save(3)
                ckpt.save(4)
            real(checkpoint)

        monkeypatch.setattr(safeckpt.Checkpoint, "verify", verify)
        assert cli("prune", tmp_path, "--keep-last", "1", "--yes").status == 0
    assert steps_in(tmp_path) == [4]
