import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeckpt.policy.retention import Candidate, Retention, ranked

BEST = {"monitor": "loss", "mode": "min"}


def history(*steps, corrupt=(), losses=None):
    """Candidates oldest first, each named by its place."""
    metrics = [{"loss": loss} for loss in losses] if losses else [{}] * len(steps)
    return [Candidate(str(i), step, metrics[i], i in corrupt) for i, step in enumerate(steps)]


def places(candidates):
    return [int(one.name) for one in candidates]


def kept(candidates, **rules):
    expired = Retention(**rules).expired(candidates)
    return places(one for one in candidates if one not in expired)


@pytest.mark.parametrize("rules", [{}, BEST])
def test_without_a_rule_nothing_expires(rules):
    retention = Retention(**rules)
    assert not retention.deletes
    assert not retention.needs_metrics
    assert retention.expired(history(1, 1, 2, 3, corrupt={0})) == []


def test_only_keep_best_needs_metrics():
    assert not Retention(keep_last=1, keep_every=5, **BEST).needs_metrics
    best = Retention(keep_best=1, **BEST)
    assert (best.deletes, best.needs_metrics, best.monitor, best.mode) == (
        True,
        True,
        "loss",
        "min",
    )


def test_keep_last_counts_distinct_steps_and_keeps_the_later_of_each():
    assert kept(history(10, 20, 20, 30, 30), keep_last=2) == [2, 4]


def test_steps_left_by_a_rollback_stay_and_use_up_no_place():
    assert kept(history(10, 20, 30, 40, 25), keep_last=2) == [1, 2, 3, 4]


def test_steps_left_by_a_rollback_go_once_the_run_has_passed_them():
    assert kept(history(30, 40, 25, 45, 50), keep_last=2) == [3, 4]


def test_steps_left_by_a_rollback_do_not_displace_those_saved_since():
    assert kept(history(20, 30, 25, 35), keep_last=2) == [2, 3]


def test_the_checkpoint_restored_past_a_corrupt_one_outlives_the_next_save():
    assert kept(history(10, 20, 20, corrupt={1}), keep_last=2) == [0, 2]


def test_a_corrupt_checkpoint_stays_while_its_step_is_ahead():
    assert kept(history(10, 20, 15, corrupt={1}), keep_last=1) == [1, 2]
    assert kept(history(10, 20, corrupt={1}), keep_last=1) == [0, 1]


def test_nothing_expires_while_nothing_is_sound():
    assert kept(history(10, 20, corrupt={0, 1}), keep_last=1) == [0, 1]
    assert kept([], keep_last=1) == []


def test_keep_every_keeps_the_first_of_each_span_though_no_save_hit_a_multiple():
    assert kept(history(37, 81, 104, 166, 199, 310, 350, 377), keep_every=100) == [0, 2, 5, 7]


def test_keep_every_passes_over_a_corrupt_first():
    assert kept(history(100, 150, 170, 180, corrupt={0}), keep_every=100) == [1, 3]


@pytest.mark.parametrize(("mode", "expected"), [("min", [1, 3, 4]), ("max", [0, 2, 4])])
def test_keep_best_keeps_the_best_and_the_latest(mode, expected):
    candidates = history(1, 2, 3, 4, 5, losses=[9, 1, 8, 2, 5])
    assert kept(candidates, keep_best=2, monitor="loss", mode=mode) == expected


def test_a_later_save_of_the_same_step_does_not_displace_the_best():
    candidates = history(1, 1, 2, losses=[0.1, None, 0.5])
    assert kept(candidates, keep_last=1, keep_best=1, **BEST) == [0, 2]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_only_numbers_of_sound_checkpoints_rank(mode):
    losses = [math.nan, None, "0.1", True, [0.1], 1j, 0.5, 0.7]
    candidates = [*history(*range(8), losses=losses, corrupt={6}), Candidate("8", 8, {"acc": 1})]
    assert places(ranked(candidates, "loss", mode)) == [7]


@pytest.mark.parametrize(("mode", "expected"), [("min", [0, 2, 4, 1, 3]), ("max", [1, 3, 4, 0, 2])])
def test_the_earlier_wins_a_tie(mode, expected):
    candidates = history(*range(5), losses=[1, math.inf, 1.0, math.inf, 10**400])
    assert places(ranked(candidates, "loss", mode)) == expected


counts = st.none() | st.integers(1, 5)
saves = st.lists(
    st.tuples(st.integers(0, 15), st.floats() | st.none(), st.booleans()), min_size=1, max_size=15
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(saves, counts, counts, st.integers(1, 3))
def test_rules_add_up_spare_the_latest_and_settle_in_one_pass(rows, last, every, best):
    candidates = [
        Candidate(str(i), step, {"loss": loss}, corrupt)
        for i, (step, loss, corrupt) in enumerate(rows)
    ]
    rules = {"keep_last": last, "keep_every": every, "keep_best": best}
    left = kept(candidates, **rules, **BEST)

    alone = [kept(candidates, **{name: n}, **BEST) for name, n in rules.items() if n]
    assert set(left) == set().union(*alone)
    assert set(places([one for one in candidates if not one.corrupt][-1:])) <= set(left)
    assert kept([candidates[i] for i in left], **rules, **BEST) == left


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"keep_last": 0}, ValueError, "keep_last=0"),
        ({"keep_last": -1}, ValueError, "keep_last=-1 .* None"),
        ({"keep_last": True}, TypeError, "keep_last=True"),
        ({"keep_last": 2.0}, TypeError, "keep_last=2.0"),
        ({"keep_every": "1h"}, TypeError, "keep_every='1h' .* steps"),
        ({"keep_best": 0, **BEST}, ValueError, "keep_best=0"),
        ({"keep_best": 1}, ValueError, "keep_best=1 .*monitor="),
        ({"monitor": "loss"}, ValueError, "monitor='loss' needs mode"),
        ({"monitor": "loss", "mode": "auto"}, ValueError, "mode='auto'"),
        ({"monitor": ["loss"], "mode": "min"}, TypeError, "monitor="),
        ({"mode": "min"}, ValueError, "mode='min' .*monitor="),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        Retention(**arguments)
