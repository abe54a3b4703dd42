"""Whether a private name is there, and what to tell the user if it is not."""

import operator
import sys

from safeckpt.errors import UnsupportedTypeError


def missing(owner: object, *names: str) -> str | None:
    """The first of these dotted names that ``owner`` lacks, with the owner's name before it."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    return None


def explain(absent: str, purpose: str, library: str = "torch") -> str:
    version = getattr(sys.modules[library], "__version__", "as installed")
    return (
        f"{library} {version} has no {absent}, which safeckpt needs to {purpose}. "
        f"Upgrade safeckpt, or install an earlier {library}."
    )


def require(subject: str, purpose: str, owner: object, *names: str, library: str = "torch") -> None:
    """Refuse ``subject``, the user's object, unless ``owner`` has all these attributes."""
    if absent := missing(owner, *names):
        raise UnsupportedTypeError(f"{subject}: {explain(absent, purpose, library)}")
