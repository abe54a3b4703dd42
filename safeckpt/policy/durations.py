"""Lengths of time, as people type them."""

import re
from datetime import timedelta

_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_TERM = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*")
_DURATION = re.compile(f"(?:{_TERM.pattern})+")


def parse_duration(name: str, value: object) -> float:
    """The seconds of an argument that can only be a time."""
    what, remedy = f"{name}={value!r}", 'Give a time ("30min", "1h30m", a timedelta) or None.'
    length = read_time(value, what, remedy) if isinstance(value, str) else value
    if not isinstance(length, timedelta):
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{what} is not a time with a unit: s, min, h or d. {remedy}")
    if length <= timedelta(0):
        raise ValueError(f"{what} is not above zero. {remedy}")
    return length.total_seconds()


def read_time(text: str, what: str, remedy: str) -> timedelta | None:
    plain = text.strip().lower()
    terms = _TERM.findall(plain) if _DURATION.fullmatch(plain) else []
    if not terms or any(unit not in _SECONDS for _, unit in terms):
        return None
    try:
        return timedelta(seconds=sum(float(number) * _SECONDS[unit] for number, unit in terms))
    except OverflowError:
        raise ValueError(f"{what} is too long a time. {remedy}") from None
