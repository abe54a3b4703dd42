"""What every kind of object provides: capture, check, apply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import torch

from safeckpt.format import subclasses
from safeckpt.format.forms import as_plain
from safeckpt.state.copies import subclass_difference
from safeckpt.state.gradients import Gradients
from safeckpt.state.guard import Guard
from safeckpt.state.remedy import Remedy
from safeckpt.state.selection import Selection

T = TypeVar("T")
Action = Callable[[], None]


class Saved(NamedTuple):
    state: Any  # what users know: a state dict, or the value itself
    notes: Any = None  # what else an exact resume needs


@dataclass
class Captured:
    """An object's state. Its tensors are the live ones, not copies."""

    state: Any
    notes: Any = None
    #: What the tensors in ``state`` must not hold.
    refuse: Literal["nothing", "nan", "nonfinite"] = "nothing"
    #: By id, the tensors here that are parameters, and whether each is trainable.
    parameters: dict[int, bool] = field(default_factory=dict)
    #: By id, the tensors here whose bits are not numbers of their dtype.
    packed: set[int] = field(default_factory=set)
    #: Higher if a release that reads only older versions would misread this state.
    format_version: int = 1
    #: The ranks on which a wrapper around all of it keeps it the same.
    peers: list[int] | None = None


@dataclass
class Shared:
    """What the adapters of one manager know together."""

    gradients: Gradients
    #: Every registered parameter under every name that it has.
    parameters: Callable[[], dict[str, torch.Tensor]]
    #: Every tensor of a registered module, and every tensor that is registered by itself.
    tensors: Callable[[], Iterable[torch.Tensor]]
    #: The global ranks that save together, or None for this process alone.
    ranks: list[int] | None = None
    save_frozen: bool = True
    #: The ids of the tensors that the registered optimizers hold.
    optimized: Callable[[], set[int]] = set
    #: The gradients of the registered parameters, and the state of the registered optimizers.
    moments: Callable[[], Iterable[torch.Tensor]] = tuple
    #: During a restore, how many of those begin at each address.
    starts: Mapping[int, int] | None = None
    #: While the manager is being built, each module's parameters, to spare a second walk.
    just_found: dict[str, Any] = field(default_factory=dict)
    guard: Guard = field(default_factory=Guard)


@dataclass
class Restoring:
    """One restore: its settings, and what the checks find."""

    new_hyperparameters: bool = False
    #: A seed for this rank's random streams, if it is a rank that the checkpoint does not have.
    new_rank_seed: int | None = None
    #: The objects that differed between the ranks that saved.
    per_rank: frozenset[str] = frozenset()
    resized: bool = False  # the number of ranks has changed
    #: The optimizers whose state was dealt over the ranks, and is now here whole.
    dealt: set[str] = field(default_factory=set)
    #: By the id of their groups, the optimizers of a model that is split into other stages now.
    regrouped: set[int] = field(default_factory=set)
    #: Moves the tensors in a value that was decoded on the CPU to where they were saved from.
    to_saved_devices: Callable[[Any], Any] = lambda value: value
    skipped: frozenset[str] = frozenset()
    selection: Selection = field(default_factory=Selection)
    is_renaming: bool = False
    #: For each module that does not fit, what would make it; None if nothing would.
    remedies: list[Remedy | None] = field(default_factory=list)
    #: For each tensor that is skipped inside a module, whether it would have loaded.
    skipped_fits: dict[str, bool] = field(default_factory=dict)
    #: Of each module, the frozen tensors that it must hold already.
    expected: list[Any] = field(default_factory=list)
    #: Takes back what a check has changed for the sake of later checks.
    after_checks: ExitStack = field(default_factory=ExitStack)
    #: By name, each live tensor that will be overwritten, with its saved value.
    writes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    #: Whether users' objects load their state first, and so may move a module's tensors.
    runs_own_code: bool = False
    problems: list[str] = field(default_factory=list)
    overruled: list[str] = field(default_factory=list)  # the script's values that gave way
    notices: list[str] = field(default_factory=list)
    afterwards: list[str] = field(default_factory=list)  # notices that only applying can find
    #: The saved index of each of an optimizer's groups, by id of their list, which a proxy shares.
    group_order: dict[int, list[int]] = field(default_factory=dict)
    #: By id, what containers have restored in place. Another container may hold it too.
    filled: set[int] = field(default_factory=set)


def nothing() -> None:
    pass


class Adapter(ABC, Generic[T]):
    kind: ClassVar[str]
    #: Whether loaded tensors go to their saved device first, as opposed to staying on the CPU.
    keeps_device: ClassVar[bool] = False
    #: Otherwise, the endings of those keys of the state whose tensors go there all the same.
    device_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str, target: T, shared: Shared) -> None:
        self.name, self.target, self.shared = name, target, shared

    @abstractmethod
    def capture(self) -> Captured:
        """The state as it is. This changes nothing."""

    @abstractmethod
    def check(self, saved: Saved, restoring: Restoring) -> Action:
        """Note what does not fit, changing nothing. If all fits, the result applies ``saved``."""

    def minds_being_asked(self) -> bool:
        """Whether ``capture`` cannot help changing the object now, so that no rehearsal may."""
        return False

    def before_restore(self) -> None:
        """Called at each ``restore()``, whether or not there is a checkpoint."""

    def after_restore(self) -> None:
        """Called once every object has been restored, for those that were skipped too."""

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        """The tensors that an optimizer may hold, by the names that its state goes under."""
        return ()

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        """Pairs of a stored array and the live tensor whose shards it must take."""
        live = self.capture()
        yield from paired([outline.state, outline.notes], [live.state, live.notes])

    def homes(self, outline: Saved, selection: Selection) -> Iterator[tuple[Any, Any, bool]]:
        """Stored arrays that may be read straight into memory that stays live.

        Each comes with the tensor to fill, or with False and the parameter whose state it is.
        """
        return iter(())

    def mark(self) -> Any:
        """A small copy of the state at the start of an epoch, to be stored; None for no copy."""
        return None

    def rewind(self, mark: Any) -> None:
        """Go back to a mark."""
        raise NotImplementedError

    def hold(self) -> Action:
        """The result undoes what happens to the small state from now on."""
        mark = self.mark()
        return nothing if mark is None else lambda: self.rewind(mark)


def paired(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """The leaves that two trees have in the same places."""
    a, b = as_plain(a), as_plain(b)
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a:
            if key in b:
                yield from paired(a[key], b[key])
    elif type(a) in (list, tuple) and type(b) in (list, tuple):
        for x, y in zip(a, b, strict=False):
            yield from paired(x, y)
    else:
        yield a, b


def misfit(saved: Any, live: torch.Tensor) -> str | None:
    """Why a saved value cannot be copied into a live tensor as it is."""
    if not isinstance(saved, torch.Tensor):
        return f"a {type(saved).__name__} in the checkpoint, a tensor now"
    if reason := subclass_difference(saved, live):
        return reason
    if saved.shape != live.shape:
        return f"shape {tuple(saved.shape)} in the checkpoint, {tuple(live.shape)} now"
    if saved.dtype != live.dtype:
        return f"{saved.dtype} in the checkpoint, {live.dtype} now"
    if saved.layout != live.layout:
        return f"{saved.layout} in the checkpoint, {live.layout} now"
    if live.is_meta:
        return "on the meta device now, which holds no values: call to_empty() first"
    if (index := distinct(live)) and not torch.equal(saved, saved[index].expand_as(saved)):
        return "expanded now, so it cannot hold the checkpoint's values: clone() it"
    return None


def distinct(tensor: torch.Tensor) -> tuple[slice, ...] | None:
    """For an expanded tensor, the index of the values that it repeats."""
    if tensor.layout is not torch.strided or tensor.is_contiguous() or all(tensor.stride()):
        return None
    return tuple(slice(None) if stride else slice(1) for stride in tensor.stride())


def copy_into(live: torch.Tensor, saved: torch.Tensor) -> None:
    if type(live) is type(saved) and (inner := subclasses.inner_tensors(saved)):
        for name, part in inner.items():  # its own copy_() may quantize anew, or be missing
            copy_into(getattr(live, name), part)
        return
    with torch.inference_mode() if live.is_inference() else torch.no_grad():
        if index := distinct(live):
            live, saved = live[index], saved[index]
        live.copy_(saved)
