"""Enums, named tuples, dataclasses, registered classes, tensor subclasses and attributes."""

import dataclasses
import decimal
import fractions
import functools
import io
import json
import logging
import sys
import threading
import types
import uuid
from argparse import Namespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safeckpt
from safeckpt.format import classes
from tests.format import samples
from tests.format.samples import Access, Box, Level, Progress, Span, Stage, Window, marked
from tests.format.support import assert_identical, split_file
from tests.format.test_codec import SEEDED, round_trip, saved


@pytest.fixture(autouse=True)
def registry_is_put_back(monkeypatch):
    for table in ("_BY_NAME", "_BY_ID"):
        monkeypatch.setattr(classes, table, dict(getattr(classes, table)))


@pytest.fixture
def define(monkeypatch):
    """Runs source as a new version of the module ``script``."""

    def define(source):
        module = types.ModuleType("script")
        monkeypatch.setitem(sys.modules, "script", module)
        head = "import dataclasses, enum, typing\nfrom dataclasses import dataclass\n"
        exec(compile(head + source, "script.py", "exec"), vars(module))
        return module

    return define


def loaded(data):
    return safeckpt.load(io.BytesIO(data))


def version(value):
    manifest = split_file(saved(value))[0]["__metadata__"]["safeckpt.manifest"]
    return json.loads(manifest)["summary"]["format_version"]


@pytest.mark.parametrize("value", samples.instances(), ids=lambda value: type(value).__name__)
def test_an_instance_comes_back_and_needs_version_2(value):
    assert_identical(round_trip(value), value)
    assert version(value) == 2


def test_what_the_first_release_stored_stays_version_1(tmp_path):
    unstorable = marked(torch.nn.Parameter(torch.ones(1)), hook=lambda: None)
    assert version([unstorable, list(range(1000)), [f"layer.{n}" for n in range(20_000)]]) == 1
    manager = safeckpt.CheckpointManager(tmp_path, model=torch.nn.Linear(1, 1))
    for value, expected in ((1, 1), (Level.LOW, 2), (2, 1)):
        manager.extra["level"] = value
        with open(f"{manager.save().path}/manifest.json") as file:
            assert json.load(file)["summary"]["format_version"] == expected


ATOMS = st.none() | st.integers() | st.text(max_size=3) | st.sampled_from([*Stage, *Level, *Access])
KEYS = st.recursive(ATOMS, lambda s: s.map(Progress.Key) | s.map(Span), max_leaves=3)
TENSORS = st.builds(samples.scaled, st.integers(-9, 9)) | st.builds(torch.ones, st.integers(0, 3))
TREES = st.recursive(
    ATOMS | st.floats() | TENSORS,
    lambda inner: st.one_of(
        *(st.builds(cls, inner, inner) for cls in (Span, Progress, Box)),
        st.builds(Window, inner),
        st.builds(lambda at, value: marked(torch.ones(1), **{at: value}), st.just("note"), ATOMS),
        st.lists(inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(samples.Table),
    ),
    max_leaves=12,
)


@SEEDED
@given(TREES)
def test_any_tree_of_instances_comes_back(tree):
    assert_identical(round_trip(tree), tree)


@dataclasses.dataclass
class Counted:
    size: int
    later: int = dataclasses.field(init=False)
    calls = []  # noqa: RUF012

    def __post_init__(self):
        self.calls.append("init")

    def __setattr__(self, name, value):
        self.calls.append("setattr")
        object.__setattr__(self, name, value)

    @functools.cached_property
    def double(self):
        return 2 * self.size


def test_a_dataclass_is_filled_without_its_code_and_an_unset_field_stays_so():
    value = Counted(3)
    Counted.calls.clear()
    assert vars(round_trip(value)) == {"size": 3}
    assert Counted.calls == []


@pytest.mark.parametrize("count", [1, 3000])
def test_a_cached_property_keeps_the_value_that_it_has(count):
    value = Counted(3)
    assert value.double == 6
    value.size = 4
    assert vars(round_trip([value] * count)[-1]) == {"size": 4, "double": 6}


def test_a_tensor_subclass_whose_slots_would_be_lost_is_refused():
    @safeckpt.register_type
    class Measured(torch.Tensor):
        __slots__ = ("unit",)

    with pytest.raises(safeckpt.UnsupportedTypeError, match="slots would be lost"):
        saved(torch.ones(1).as_subclass(Measured))


def test_an_attribute_that_hides_a_method_is_left_out_and_logged(caplog):
    with caplog.at_level(logging.INFO, "safeckpt"):
        assert vars(round_trip(marked(torch.ones(1), mean=0.5, note=1))) == {"note": 1}
    assert "without its attribute 'mean'" in caplog.text


NEED_REGISTERING = {
    "__del__": "@dataclass\nclass C:\n x: int\n def __del__(self): pass",
    "__hash__": "@dataclass\nclass C:\n x: int\n def __hash__(self): return 1",
    "__eq__": "@dataclass(frozen=True)\nclass C:\n x: int\n def __eq__(self, o): return False",
    "__setstate__": "@dataclass\nclass C:\n x: int\n def __setstate__(s, v): vars(s).update(v)",
    "descriptor for x": "@dataclass\nclass C:\n x: int\n"
    "C.x = property(lambda s: s.raw, lambda s, v: setattr(s, 'raw', v))",
    "built-in base": "@dataclass\nclass C(dict):\n x: int",
    "'y' is no field": "@dataclass\nclass C:\n x: int\n def __post_init__(self): self.y = 2",
    "could not find": "def make():\n @dataclass\n class C:\n  x: int\n return C\nC = make()",
    "a __hash__": "class C(enum.Enum):\n A = 1\n def __hash__(self): return 1\nC.x = 1",
    "has a __del__": "class C(typing.NamedTuple):\n x: int\n def __del__(self): pass",
}


@pytest.mark.parametrize(("why", "source"), NEED_REGISTERING.items(), ids=NEED_REGISTERING)
def test_a_class_that_a_load_could_not_build_by_its_fields_needs_registering(define, why, source):
    cls = define(source).C
    with pytest.raises(safeckpt.UnsupportedTypeError, match=rf"obj\[0\].*{why}.*register_type\(C"):
        saved([cls(1)])
    assert safeckpt.register_type(cls) is cls
    back = round_trip(cls(1))
    assert (type(back), back.x, getattr(back, "y", 2)) == (cls, 1, 2)


CHANGES = {
    "no such class": ("@dataclass\nclass C:\n x: int", ""),
    "fields were x and are x, y": (
        "@dataclass\nclass C:\n x: int",
        "@dataclass\nclass C:\n x: int\n y: int = 0",
    ),
    "fields were x and are y": (
        "class C(typing.NamedTuple):\n x: int",
        "class C(typing.NamedTuple):\n y: int",
    ),
    "no dataclass now": ("@dataclass\nclass C:\n x: int", "class C: pass"),
    "no member A": ("class C(enum.Enum):\n A = 1", "class C(enum.Enum):\n B = 1"),
    "__del__": ("@dataclass\nclass C:\n x: int", NEED_REGISTERING["__del__"]),
    "not registered": (
        "import safeckpt\n@safeckpt.register_type\nclass C:\n def __init__(s, x): s.x = x",
        "class C: pass",
    ),
}


@pytest.mark.parametrize(("why", "sources"), CHANGES.items(), ids=CHANGES)
def test_a_class_that_is_gone_or_changed_is_named_and_is_no_corruption(
    define, tmp_path, why, sources
):
    manager = safeckpt.CheckpointManager(tmp_path, model=torch.nn.Linear(1, 1))
    manager.save(1)
    manager.extra["value"] = define(sources[0]).C(1)
    manager.save(2)
    classes._BY_NAME.pop("script.C", None)
    define(sources[1])
    with pytest.raises(safeckpt.UnsupportedTypeError, match=rf"script\.C, and .*{why}"):
        manager.restore()  # with no fall back to step 1
    assert manager.restore(skip=["extra"]).step == 2
    assert not safeckpt.load_weights(torch.nn.Linear(1, 1), tmp_path).missing_keys


def test_an_enum_goes_by_its_members_names(define):
    data = saved(define("class C(enum.Enum):\n A = enum.auto()").C.A)
    renumbered = define("class C(enum.Enum):\n NEW = enum.auto()\n A = enum.auto()").C
    assert loaded(data) is renumbered.A


def test_a_name_survives_a_move_of_the_class(define):
    data = saved(define("@dataclass\nclass Old:\n x: int").Old(1))
    new = safeckpt.register_type(define("@dataclass\nclass New:\n x: int").New, name="script.Old")
    assert loaded(data) == new(1)


def test_a_cell_that_runs_again_registers_again_but_another_class_cannot_take_the_name(define):
    old, new = (safeckpt.register_type(define("class C: pass").C) for _ in range(2))
    assert type(round_trip(old())) is new
    with pytest.raises(ValueError, match=r"taken by script\.C"):
        safeckpt.register_type(Progress, name="script.C")


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (1, {}, "takes a class"),
        (Box, {"encode": str}, "two functions"),
        (Box, {"name": ""}, "name"),
    ],
)
def test_a_bad_registration_is_refused(cls, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        safeckpt.register_type(cls, **options)


class Guarded:
    def __init__(self):
        self.count, self.lock = 1, threading.Lock()

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


def test_safe_globals_are_registered_and_stored_as_torch_stores_them():
    values = [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), Namespace(a=1)]
    with torch.serialization.safe_globals([*map(type, values), (Guarded, "elsewhere.Guarded")]):
        assert_identical(round_trip(values), values)
        assert version(values[-1]) == 1
        data = saved(Guarded())
        assert loaded(data).count == 1 and not loaded(data).lock.locked()
    with pytest.raises(safeckpt.UnsupportedTypeError, match=r"elsewhere\.Guarded"):
        loaded(data)


def test_a_registered_class_with_more_than_attributes_is_refused_at_the_save():
    safeckpt.register_type(type(threading.Lock()))
    with pytest.raises(safeckpt.UnsupportedTypeError, match="encode= and decode="):
        saved(threading.Lock())
    with pytest.raises(safeckpt.UnsupportedTypeError, match=r"obj\['content'\] .*It is code"):
        saved(Box(print))
    box = Box(None)
    box.content = box
    with pytest.raises(safeckpt.UnsupportedTypeError, match="contains itself"):
        saved(box)


def test_an_error_in_decode_is_no_corruption():
    safeckpt.register_type(Window, name="window", encode=lambda w: 0, decode=lambda v: 1 / v)
    with pytest.raises(safeckpt.UnsupportedTypeError, match=r"window.*ZeroDivisionError") as error:
        round_trip(Window([]))
    assert isinstance(error.value.__cause__, ZeroDivisionError)


def test_a_flag_with_its_own_missing_needs_registering_only_for_combinations(define):
    source = "class C(enum.Flag):\n A = 1\n B = 2\n @classmethod\n def _missing_(cls, v):\n"
    cls = define(source + "  return super()._missing_(v)").C
    assert round_trip(cls.A) is cls.A
    with pytest.raises(safeckpt.UnsupportedTypeError, match="no member"):
        saved(cls.A | cls.B)
    assert round_trip(safeckpt.register_type(cls)(3)) is cls.A | cls.B


def test_the_tensors_inside_a_subclass_are_tied_placed_and_verified():
    value = samples.scaled()
    a, b, codes = round_trip([value, value, value.codes])
    assert a is b and a.codes is codes
    data = saved(value)
    assert safeckpt.load(io.BytesIO(data), "meta").scale.is_meta
    with pytest.raises(safeckpt.CorruptCheckpointError, match="'codes'"):
        loaded(data[:-1] + b"\x07")


def test_attributes_that_cannot_be_stored_are_left_out_and_logged(caplog):
    tensor = marked(torch.ones(1), kept=1, half_done=[torch.ones(1000), print], last=np.ones(1))
    with caplog.at_level(logging.INFO, "safeckpt"):
        assert len(saved(tensor)) < 4000
    assert "'half_done'" in caplog.text
    assert list(vars(round_trip(tensor))) == ["kept", "last"]


def test_attributes_belong_to_one_tensor_and_not_to_those_tied_to_it():
    tensor = marked(torch.ones(2), note=1)
    a, b, plain = round_trip([tensor, tensor, tensor.detach()])
    assert a is b and a.data_ptr() == plain.data_ptr()
    assert (vars(a), vars(plain)) == ({"note": 1}, {})


def test_tensors_that_all_name_each_other_are_saved():
    group = [torch.full((1,), at) for at in range(40)]
    for tensor in group:
        tensor.group = group
    back = round_trip(group)
    assert [each.data_ptr() for each in back[3].group] == [each.data_ptr() for each in back]


def test_a_tensor_loads_without_an_attribute_whose_class_is_gone(define, caplog):
    data = saved(marked(torch.ones(1), at=define("class C(enum.Enum):\n A = 1").C.A, kept=1))
    define("")
    assert vars(loaded(data)) == {"kept": 1}
    assert "script.C" in caplog.text


def test_state_that_nears_a_limit_warns_and_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr("safeckpt.format.manifest.MAX_MANIFEST_BYTES", 100_000)
    manager = safeckpt.CheckpointManager(tmp_path)
    manager.extra["log"] = "x" * 30_000
    manager.save()
    manager.extra["log"] *= 2
    for save in (manager.save, lambda: manager.async_save().result(), lambda: saved(manager.extra)):
        with pytest.warns(safeckpt.CheckpointWarning, match=r"over [67]0% of the 100,000 bytes"):
            save()
    manager.extra["log"] = functools.reduce(lambda inner, _: Box(inner), range(80), None)
    for save in (manager.save, lambda: saved(manager.extra)):
        with pytest.warns(safeckpt.CheckpointWarning, match="nested over 75 deep"):
            save()
    assert len(safeckpt.checkpoints(tmp_path)) == 4


FLAGS_WITH_CODE = {
    "mixin": "class N(int):\n def __new__(c, v): ran.append(1); return int.__new__(c, v)\n"
    "class C(N, enum.Flag):\n A = 1; B = 2",
    "metaclass": "class M(enum.EnumMeta):\n"
    " def __getattribute__(c, n): ran.append(1); return super().__getattribute__(n)\n"
    "class C(enum.Flag, metaclass=M):\n A = 1; B = 2",
    "__setattr__": "class C(enum.Flag):\n A = 1; B = 2\n"
    " def __setattr__(s, k, v): ran.append(1); object.__setattr__(s, k, v)",
    "_iter_member_": "class C(enum.Flag):\n A = 1; B = 2\n"
    " @classmethod\n def _iter_member_(c, v): ran.append(1); return c._iter_member_by_value_(v)",
}


@pytest.mark.parametrize("name", FLAGS_WITH_CODE)
def test_a_combination_of_flags_runs_no_code_of_its_class(define, name):
    file = saved(define("import enum\nclass C(enum.Flag):\n B = 2; A = 1").C(3))
    module = define(f"import enum\nran = []\n{FLAGS_WITH_CODE[name]}")
    module.ran.clear()
    with pytest.raises(safeckpt.UnsupportedTypeError):
        loaded(file)
    assert module.ran == []
    with pytest.raises(safeckpt.UnsupportedTypeError, match="register_type"):
        saved(module.C(3))
