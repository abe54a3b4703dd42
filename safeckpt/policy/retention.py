"""Which checkpoints may go. Each rule protects some; the rest have expired."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Protocol


@dataclass(frozen=True)
class Candidate:
    """What retention knows of one committed checkpoint."""

    name: str
    step: int
    metrics: Mapping[str, object]
    corrupt: bool = False
    rescue: bool = False  # until it is scored it counts for no rule, so it pushes no other out


class Rule(Protocol):
    def protected(self, sound: Sequence[Candidate]) -> Iterable[Candidate]:
        """Those to keep, out of at least one sound checkpoint, given oldest first."""


@dataclass(frozen=True)
class KeepLast:
    """The ``count`` distinct steps that were saved last, up to that of the latest checkpoint."""

    count: int

    def protected(self, sound: Sequence[Candidate]) -> Iterable[Candidate]:
        latest: dict[int, Candidate] = {}
        for one in reversed(sound):
            if one.step <= sound[-1].step:
                latest.setdefault(one.step, one)
        return list(latest.values())[: self.count]


@dataclass(frozen=True)
class KeepEvery:
    """The lowest step in each span of ``steps`` steps, whether or not a save hit its start."""

    steps: int

    def protected(self, sound: Sequence[Candidate]) -> Iterable[Candidate]:
        latest = {one.step: one for one in sound}
        return {step // self.steps: latest[step] for step in sorted(latest, reverse=True)}.values()


@dataclass(frozen=True)
class KeepBest:
    """The ``count`` checkpoints with the best value of a metric, and any that may be among them."""

    count: int
    monitor: str
    mode: str

    def protected(self, sound: Sequence[Candidate]) -> Iterable[Candidate]:
        best = ranked(sound, self.monitor, self.mode)[: self.count]
        return best + misnamed(sound, self.monitor)


class Retention:
    """The manager's ``keep_*``, ``monitor`` and ``mode`` arguments."""

    def __init__(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        keep_full: int | None = None,
        monitor: str | None = None,
        mode: str | None = None,
    ) -> None:
        _check_monitor(monitor, mode)
        self._rules: list[Rule] = []
        if keep_last is not None:
            self._rules.append(KeepLast(_positive("keep_last", keep_last, "checkpoints")))
        if keep_every is not None:
            self._rules.append(KeepEvery(_positive("keep_every", keep_every, "steps")))
        if keep_best is not None:
            count = _positive("keep_best", keep_best, "checkpoints")
            if monitor is None or mode is None:
                raise ValueError(
                    f"keep_best={count} has no metric to rank by. Name one of those that you "
                    'give to save(metrics=...), as in monitor="val_loss", mode="min".'
                )
            self._rules.append(KeepBest(count, monitor, mode))
        self.keep_full = (
            None if keep_full is None else _positive("keep_full", keep_full, "checkpoints")
        )
        self.monitor = monitor
        self.mode = mode
        self.deletes = bool(self._rules)
        #: How many checkpoints it may keep at once, besides the growing number of ``keep_every``.
        self.most_kept = int(keep_last or 1) + int(keep_best or 0)
        self.needs_metrics = keep_best is not None

    def expired(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those that nothing protects. Both lists are oldest first."""
        sound = [one for one in candidates if not one.corrupt]
        if not self.deletes or not sound:
            return []
        latest = sound[-1]
        kept = {one.name for rule in self._rules for one in _protected(rule, sound)}
        kept |= {latest.name, *(one.name for one in _protected(KeepLast(1), sound))}
        # Higher steps are left by a rollback or a fallback, and stay until the run passes them.
        return [one for one in candidates if one.name not in kept and one.step <= latest.step]

    def slimmable(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those that need no optimizer state."""
        sound = [one for one in candidates if not one.corrupt]
        if self.keep_full is None or not sound:
            return []
        full = {one.name for one in _protected(KeepLast(self.keep_full), sound)}
        full.add(sound[-1].name)
        return [one for one in sound if one.name not in full and one.step <= sound[-1].step]

    def best(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those that ``keep_best`` ranks highest, best first."""
        rules = [rule for rule in self._rules if isinstance(rule, KeepBest)]
        return [c for r in rules for c in ranked(candidates, r.monitor, r.mode)[: r.count]]

    def lasting(self, sound: Sequence[Candidate]) -> list[Candidate]:
        """Those that are not kept just for being recent."""
        rules = [rule for rule in self._rules if not isinstance(rule, KeepLast)]
        return [c for rule in rules for c in _protected(rule, sound)] if self.deletes else [*sound]


def _protected(rule: Rule, sound: Sequence[Candidate]) -> Iterable[Candidate]:
    ordinary = [one for one in sound if not one.rescue or one.metrics]
    return rule.protected(ordinary) if ordinary else ()


def ranked(candidates: Iterable[Candidate], monitor: str, mode: str) -> list[Candidate]:
    """Sound candidates with a number for ``monitor``, best first. The earlier wins a tie."""
    scored: list[tuple[Real, Candidate]] = []
    for one in candidates:
        value = one.metrics.get(monitor)
        is_nan = isinstance(value, Real) and value != value
        if isinstance(value, Real) and not (one.corrupt or is_nan or isinstance(value, bool)):
            scored.append((value, one))
    scored.sort(key=lambda pair: pair[0], reverse=mode == "max")  # stable in both directions
    return [one for _, one in scored]


def misnamed(candidates: Sequence[Candidate], monitor: str) -> list[Candidate]:
    """Those with metrics that may hold ``monitor`` under another name.

    That is all until one has a number or None for it, and then those with a new, similar name.
    """
    scored = [one for one in candidates if not isinstance(one.metrics.get(monitor, ""), str)]
    unscored = [one for one in candidates if one.metrics and monitor not in one.metrics]
    if not scored:
        return [one for one in candidates if one.metrics]
    others = {key for one in unscored for key in one.metrics}
    others.difference_update(*(one.metrics for one in scored))
    similar = {key for key in others if _likeness(key, monitor) > 0.85}
    return [one for one in unscored if not similar.isdisjoint(one.metrics)]


def nearest_metric(candidates: Iterable[Candidate], monitor: str) -> str:
    names = sorted({str(key) for one in candidates for key in one.metrics})
    return max(names, key=lambda name: _likeness(name, monitor))


def _likeness(name: object, monitor: str) -> float:
    return difflib.SequenceMatcher(None, str(name).lower(), monitor.lower()).ratio()


def _positive(name: str, value: object, unit: str) -> int:
    remedy = f"Give a number of {unit}, 1 or more, or None for no such rule."
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not a whole number. {remedy}")
    if int(value) < 1:
        raise ValueError(f"{name}={value!r} is not above zero. {remedy}")
    return int(value)


def _check_monitor(monitor: object, mode: object) -> None:
    if monitor is None:
        if mode is not None:
            raise ValueError(f'mode={mode!r} has no metric. Name one, as in monitor="val_loss".')
    elif not isinstance(monitor, str) or not monitor:
        raise TypeError(
            f"monitor={monitor!r} is not the name of a metric. Give one of the keys that you "
            'give to save(metrics=...), as in monitor="val_loss".'
        )
    elif mode not in ("min", "max"):
        raise ValueError(
            f'monitor={monitor!r} needs mode="min" (lower is better) or mode="max" (higher is '
            f"better), not mode={mode!r}."
        )
