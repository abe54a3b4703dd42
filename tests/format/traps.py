"""Classes that nobody registered, and that note every call which a hostile file could cause."""

import collections.abc
import dataclasses
import enum
import types

CALLS = []
#: Code that is fine in a class, as long as a load never gets to it.
_HARMLESS = """init post_init setattr call iter next len getitem contains bool index int float
complex fspath radd add mul lt gt repr str format array copy deepcopy""".split()  # noqa: SIM905


def _noting(name, result=0):
    def method(*args, **kwargs):
        CALLS.append(name)
        return result

    return method


def _trapped(cls):
    for name in _HARMLESS:
        setattr(cls, f"__{name}__", _noting(f"{cls.__name__}.__{name}__"))
    for name in ("items", "keys", "get", "detach", "as_subclass", "startswith", "to"):
        setattr(cls, name, _noting(f"{cls.__name__}.{name}"))
    cls.dtype = property(_noting(f"{cls.__name__}.dtype"))
    return cls


@_trapped
@dataclasses.dataclass(frozen=True)
class Record:
    x: int


@_trapped
class Pair(collections.namedtuple("Pair", "x")):
    __new__ = _noting("Pair.__new__")


@collections.abc.Mapping.register
@_trapped
@dataclasses.dataclass
class Table:
    x: int


def _with(name, method):
    return dataclasses.make_dataclass(name, ["x"], namespace={"__module__": __name__, **method})


Finalized = _with("Finalized", {"__del__": _noting("__del__")})
Hashed = _with("Hashed", {"__hash__": _noting("__hash__")})
Watched = _with("Watched", {"__getattribute__": _noting("__getattribute__")})
Described = _with("Described", {})
Described.x = property(_noting("get"), _noting("set"))


class Plain:
    __new__ = _noting("Plain.__new__")
    __setstate__ = _noting("Plain.__setstate__")


class Wrapper:
    __tensor_flatten__ = __tensor_unflatten__ = _noting("unflatten")


class Guessing(enum.Flag):
    A = 1
    _missing_ = classmethod(_noting("_missing_", None))


class _Nosy(type):
    def __getattribute__(cls, name):
        CALLS.append(f"the metaclass's {name}")
        return super().__getattribute__(name)

    __hash__ = _noting("the metaclass's hash")
    __instancecheck__ = __call__ = _noting("the metaclass")


class Nosy(metaclass=_Nosy):
    __dataclass_fields__ = {}  # noqa: RUF012


class _Proxy:
    __getattribute__ = _noting("a proxy")


class Lazy(types.ModuleType):
    __getattr__ = _noting("a lazy module")


proxy, function = _Proxy(), _noting("a function")

NAMES = [
    *(f"{__name__}.{name}" for name in ("Finalized", "Hashed", "Watched", "Described", "Plain")),
    *(f"{__name__}.{name}" for name in ("Wrapper", "Guessing", "proxy", "proxy.x", "function")),
    *("tests.format.lazy.Thing", "this.Zen", "os.system", "subprocess.Popen", "builtins.dict"),
    *("torch._dynamo.Nothing", "torch.Tensor", "." * 100_000, ""),
]
