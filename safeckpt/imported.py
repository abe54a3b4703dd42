"""Other libraries' classes, without importing them: no instance exists until someone else has."""

import sys


def imported_types(module: str, *names: str) -> tuple[type, ...]:
    """Those of a module's classes that exist, if the module has been imported."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)
