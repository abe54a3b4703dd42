import math
from datetime import timedelta

import numpy as np
import pytest

from safeckpt.policy import save_every
from safeckpt.policy.save_every import Schedule


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 1000.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(save_every, "time", Clock())
    return save_every.time


def test_none_is_never_due():
    never = Schedule(None)
    never.restart()
    assert (never.steps, never.deadline) == (0, math.inf)


@pytest.mark.parametrize("given", [1500, np.int64(1500), "1500", " 1_500 ", "1500 steps"])
def test_a_whole_number_counts_steps(given):
    every = Schedule(given)
    assert (every.steps, type(every.steps), every.deadline) == (1500, int, math.inf)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("10min", 600),
        ("10 min", 600),
        ("10m", 600),
        ("10 Minutes", 600),
        ("1H", 3600),
        ("1.5h", 5400),
        (".5s", 0.5),
        ("90s", 90),
        ("1h30m", 5400),
        ("1 hour 30 min 5 sec", 5405),
        ("2d", 172800),
        (timedelta(minutes=2), 120),
    ],
)
def test_a_time_sets_a_deadline(clock, given, seconds):
    every = Schedule(given)
    assert (every.steps, every.deadline) == (0, clock.now + seconds)


def test_restart_counts_from_now_so_a_slow_save_is_not_followed_by_another(clock):
    every = Schedule("10s")
    clock.now += 35
    every.restart()
    assert every.deadline == clock.now + 10


@pytest.mark.parametrize(
    "given",
    [
        *(0, -5, timedelta(0), timedelta(seconds=-1)),
        *("", "0", "0s", "-5", "-1h", "1.5", "1e3", "min", "10ms", "1h30", "1 epoch", "10:00"),
        "9" * 30 + "d",
    ],
)
def test_a_bad_value_is_refused_by_name(given):
    with pytest.raises(ValueError, match=r"save_every=.*Give a number of steps"):
        Schedule(given)


@pytest.mark.parametrize("given", [True, False, 0.5, 500.0, math.nan, [500], b"10min"])
def test_a_bad_type_is_refused_by_name(given):
    with pytest.raises(TypeError, match=r"save_every=.*Give a number of steps"):
        Schedule(given)
