"""SignalWatch in this process. Tests that could kill it are in test_preemption.py."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, raise_signal

import pytest

from safeckpt import CheckpointWarning, Preempted
from safeckpt.signals.handlers import SignalWatch

AUTO = {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2}
SOME = AUTO | {SIGXCPU}


@pytest.fixture(autouse=True)
def calls():
    """Gives each signal a handler of the user's own, and lists the calls to it."""
    seen = []
    before = {n: signal.signal(n, lambda number, frame: seen.append(number)) for n in SOME}
    yield seen
    with watching("auto"):  # a new block ends the wait for an exit that stop() began
        pass
    for number, handler in before.items():
        signal.signal(number, handler)


@contextmanager
def watching(signals):
    watch = SignalWatch(signals)
    watch.install()
    try:
        yield watch
    finally:
        watch.uninstall()


def handlers():
    return {number: signal.getsignal(number) for number in SOME | {SIGALRM}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("auto", AUTO),
        (None, set()),
        (False, set()),
        ((), set()),
        (SIGTERM, {SIGTERM}),
        (int(SIGXCPU), {SIGXCPU}),
        ("usr1", {SIGUSR1}),
        (["SIGTERM", "TERM", SIGHUP, str(int(SIGINT))], {SIGTERM, SIGHUP, SIGINT}),
    ],
)
def test_the_chosen_signals_are_handled_inside_the_block_only(given, expected):
    before = handlers()
    SignalWatch(given)
    assert handlers() == before
    with watching(given):
        assert {n for n, handler in handlers().items() if handler is not before[n]} == expected
    assert handlers() == before


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (True, TypeError, "True"),
        ([1.5], TypeError, "1.5"),
        (b"TERM", TypeError, "b'TERM'"),
        ("all", ValueError, "'all'"),
        (["auto"], ValueError, "'auto'"),
        (0, ValueError, "0"),
        ([999], ValueError, "999"),
        ("KILL", ValueError, "SIGKILL"),
        ([SIGTERM, signal.SIGSEGV], ValueError, "SIGSEGV"),
    ],
)
def test_a_bad_signal_is_refused_by_name(given, error, message):
    with pytest.raises(error, match=f"signals: .*{message}.*Give"):
        SignalWatch(given)


def test_an_ignored_signal_stays_ignored_unless_it_is_named():
    signal.signal(SIGHUP, signal.SIG_IGN)
    for signals, received in ("auto", 0), ("HUP", SIGHUP):
        with watching(signals) as watch:
            raise_signal(SIGHUP)
        assert watch.received == received
        assert signal.getsignal(SIGHUP) == signal.SIG_IGN


def test_the_first_signal_is_kept_until_the_next_block(calls):
    with watching("auto") as watch:
        for number in SIGUSR1, SIGTERM, SIGTERM, SIGINT:
            raise_signal(number)
    assert (watch.received, calls) == (SIGUSR1, [])
    watch.install()
    watch.uninstall()
    assert watch.received == 0


def test_a_second_ctrl_c_interrupts_at_once():
    with watching("auto") as watch:
        raise_signal(SIGINT)
        assert watch.received == SIGINT
        with pytest.raises(KeyboardInterrupt):
            raise_signal(SIGINT)


def test_stop_calls_the_earlier_handler_once_and_exits_with_the_shells_status(calls):
    with watching("auto") as watch:
        raise_signal(SIGTERM)
        for _ in range(2):
            with pytest.raises(Preempted) as stopped:
                watch.stop(SIGTERM)
    assert (stopped.value.code, calls) == (143, [SIGTERM])


def test_stop_works_after_the_block(calls):
    with watching("auto") as watch:
        raise_signal(SIGUSR2)
    with pytest.raises(Preempted):
        watch.stop(watch.received)
    assert calls == [SIGUSR2]


@pytest.mark.parametrize("signals", ["auto", None])
def test_a_signal_to_another_rank_stops_this_one(signals):
    signal.signal(SIGUSR1, signal.SIG_DFL)
    with watching(signals) as watch, pytest.raises(Preempted) as stopped:
        watch.stop(SIGUSR1)
    assert (stopped.value.code, watch.received) == (128 + SIGUSR1, SIGUSR1)


@pytest.mark.parametrize("earlier", [signal.default_int_handler, signal.SIG_DFL, lambda *_: None])
def test_ctrl_c_ends_in_keyboard_interrupt(earlier):
    signal.signal(SIGINT, earlier)
    with watching("auto") as watch, pytest.raises(KeyboardInterrupt):
        watch.stop(SIGINT)


def test_nested_blocks_all_hear_of_a_signal(calls):
    before = handlers()
    with watching("auto") as outer, watching("TERM") as inner, watching("HUP") as other:
        raise_signal(SIGTERM)
        assert (outer.received, inner.received, other.received) == (SIGTERM, SIGTERM, 0)
        with pytest.raises(Preempted):
            inner.stop(SIGTERM)
    assert (calls, handlers()) == ([SIGTERM], before)


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_blocks_may_end_in_either_order(calls, first_to_end):
    before = handlers()
    watches = [SignalWatch("auto"), SignalWatch("auto")]
    for watch in watches:
        watch.install()
    ended = watches.pop(first_to_end)
    ended.uninstall()
    raise_signal(SIGTERM)
    watches[0].uninstall()
    assert (ended.received, watches[0].received) == (0, SIGTERM)
    assert (calls, handlers()) == ([], before)


def test_one_block_cannot_be_entered_twice():
    with watching("auto") as watch, pytest.raises(RuntimeError, match="already"):
        watch.install()


def test_a_handler_set_inside_the_block_is_left_alone():
    with watching("auto"):
        signal.signal(SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(SIGUSR1) == signal.SIG_IGN


def test_off_the_main_thread_auto_warns_and_named_signals_are_refused():
    def enter(signals):
        with watching(signals):
            return handlers()

    with ThreadPoolExecutor(1) as thread:
        with pytest.warns(CheckpointWarning, match="SIGTERM will end the run without a save"):
            assert thread.submit(enter, "auto").result() == handlers()
        assert thread.submit(enter, None).result() == handlers()
        with pytest.raises(ValueError, match=r"SIGTERM.*main thread"):
            thread.submit(enter, "TERM").result()
