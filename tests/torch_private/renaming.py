"""A torch in which a name has changed: torch still works, and safeckpt no longer finds it."""

import contextlib
import dis
import sys
import types

import pytest


class _Renamed:
    def __init__(self, kind, name):
        self.name, self.new = name, f"{name}_renamed"
        self.old = [vars(each)[name] for each in kind.__mro__ if name in vars(each)][:1]

    def __get__(self, instance, kind):
        if not _is_our_lookup(sys._getframe(1), self.name):
            held = getattr(instance, "__dict__", {})
            if self.new in held:
                return held[self.new]
            if self.old:
                return self.old[0].__get__(instance, kind)
        raise AttributeError(self.name)

    def __set__(self, instance, value):
        if self.old and hasattr(self.old[0], "__set__"):
            self.old[0].__set__(instance, value)
        elif sys._getframe(2).f_code.co_name != "__setstate__":  # a module fills in the old name
            vars(instance)[self.new] = value


def _is_our_lookup(frame, name):
    """As opposed to one that torch's C++ makes while safeckpt calls it."""
    module, code = frame.f_globals["__name__"], frame.f_code
    is_plain = dis.opname[code.co_code[frame.f_lasti]].startswith("LOAD_")
    asks = is_plain or name in code.co_consts or module.endswith(".probe")
    return module.startswith("safeckpt") and asks


@contextlib.contextmanager
def renamed(owner, name):
    """``owner`` is a Python module or a class. Make the class's instances inside the block."""
    with pytest.MonkeyPatch.context() as patch:
        if isinstance(owner, types.ModuleType):
            patch.delattr(owner, name)
        else:
            patch.setattr(owner, name, _Renamed(owner, name), raising=False)
        yield
