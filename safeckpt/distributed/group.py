"""The processes that save together. One process is a group too, so there is one code path."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Pulse(NamedTuple):
    """What may make the ranks act at a step. Each field is the largest on any rank."""

    signal: int
    save_is_due: int
    save_has_ended: int


def first(results: list[T]) -> T:
    return results[0]


class Group:
    """This process alone."""

    rank = 0
    size = 1
    #: The members' global ranks, if there are several.
    ranks: list[int] | None = None

    def agree(self, what: str, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Run ``work`` on every rank, and ``decide`` on rank 0 over the results.

        Every rank gets the decision. If either fails anywhere, every rank raises.
        """
        return decide([work()])

    def everywhere(self, what: str, work: Callable[[], T]) -> T:
        """This rank's result of ``work``, once it has succeeded on every rank."""
        return work()

    def from_first(self, what: str, work: Callable[[], T]) -> T:
        """Rank 0's result of ``work``, which the others do not run."""
        nothing: Callable[[], Any] = lambda: None  # noqa: E731
        return self.agree(what, nothing, lambda _: work())

    def pulse(self, mine: Pulse) -> Pulse:
        """At a step: a pulse that the ranks agreed on meanwhile, if any. It does not wait."""
        return mine

    def pulse_now(self, mine: Pulse) -> Pulse:
        """Agree on a pulse and wait for it. Any that is under way is dropped."""
        return mine

    def in_background(self, work: Callable[[], T]) -> Callable[[], T]:
        """``work`` for another thread, in which it may agree while this one sends pulses."""
        return work

    def regroup(self, what: str, seconds: float) -> bool:
        """After an error: hang up, and tell whether every rank comes to this call in time."""
        return True

    def close(self) -> None:
        """Hang up, so that no rank waits for this one. The next collective call connects anew."""
