"""One loader's data: opens each pass, and keeps what lasts from one to the next."""

import copy
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safeckpt.data.position.points import Pass
from safeckpt.data.reading import mapped, notices, streamed
from safeckpt.data.reading.changes import Changes, Watch, unsaved_in
from safeckpt.data.reading.persistent import Pool
from safeckpt.data.reading.samplers import Sampling
from safeckpt.data.reading.task import Task
from safeckpt.data.seeds.plan import Plan
from safeckpt.data.seeds.reach import is_hugging_face
from safeckpt.data.seeds.threads import LoopThread
from safeckpt.errors import warn

Batches = mapped.MapPass | streamed.StreamPass


class Source:
    def __init__(self, loader: DataLoader[Any]) -> None:
        dataset = loader.dataset
        self.is_iterable = is_iterable = isinstance(dataset, IterableDataset)
        samplers = [] if is_iterable else Sampling.of(loader).custom
        self._samplers = Watch("sampler", samplers, [dataset], as_built=True)
        here = [] if loader.num_workers or is_hugging_face(dataset) else [dataset]
        self._dataset = Watch("dataset", here, as_built=is_iterable, may_cache=not is_iterable)
        self.digest = (self._dataset if is_iterable else self._samplers).digest
        self._workers: list[Changes] = []
        self._loaded: Changes | None = None  # until a pass has begun from them
        self._told: set[str] = set()
        self._detach()

    def _detach(self) -> None:
        self._pool, self.loop = Pool(), LoopThread()
        self._latest: mapped.Progress | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_pool", "loop", "_latest")}
        return {**state, "_workers": copy.copy(self._workers)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._detach()

    def stop_workers(self) -> None:
        self._pool.forget()

    def leave_alone(self, objects: Iterable[object]) -> None:
        """The manager saves these, wherever the dataset or the sampler holds them."""
        self._samplers.saved_elsewhere = self._dataset.saved_elsewhere = list(objects)

    def changes(self, *, quick: bool = False) -> Changes:
        found = self._samplers.changes() | self._dataset.changes(quick=quick)
        for index, changes in enumerate(self._workers):
            found |= {f"{index}/{len(self._workers)}:{key}": v for key, v in changes.items()}
        return found

    def apply(self, changes: Changes) -> None:
        self._samplers.apply(changes)
        self._dataset.apply(changes)
        self._workers = _by_worker(changes)

    def load(self, changes: Changes) -> None:
        self.apply(changes)
        self._loaded, self._latest = changes, None
        self._pool.forget_streams()

    def open(
        self,
        loader: DataLoader[Any],
        one: Pass,
        plan: Plan,
        limit: int | None,
    ) -> tuple[Pass, Batches]:
        """The pass as it begins, and its batches."""
        one = mapped.resolved(one)
        if self._latest:
            self._latest.leave()
        now = self.changes() if one.changes is None or not self.is_iterable else {}
        if one.changes is None:
            began, one = self._loaded, one._replace(changes=now)
        elif self.is_iterable and streamed.has_ended(one.cursor):
            began = None
        else:  # the pass is made again, and changes them again
            began = one.changes
            self._samplers.apply(began)
            self._dataset.apply(began)
        if self._loaded is not None and (numbers := unsaved_in(began or {}).numbers):
            self._tell(notices.unsaved(numbers))
        self._loaded = None
        workers = self._for_workers(loader, one.changes or {})
        if not one.position or len(self._workers) != len(workers):
            self._workers = list(workers)
        task = Task(
            *(one, plan, limit, self._samplers, self._dataset, workers, self._workers),
            *(self._pool, self.loop, self._tell),
        )
        if self.is_iterable:
            return one, streamed.StreamPass(loader, task)
        batches = mapped.MapPass(loader, task)
        self._latest = batches.progress
        if self._latest is None:  # it had nothing left, and is not made again
            self.apply(now)
        return one, batches

    def _for_workers(self, loader: DataLoader[Any], changes: Changes) -> list[Changes]:
        """Nothing for workers that do not persist: under torch, their changes end with them."""
        saved, count = _by_worker(changes), loader.num_workers * loader.persistent_workers
        if saved and len(saved) != count and loader.persistent_workers:
            self._tell(notices.other_workers(type(loader.dataset).__name__, len(saved), count))
        return saved if len(saved) == count else [{} for _ in range(count)]

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            warn(text)


def _by_worker(changes: Changes) -> list[Changes]:
    workers: list[Changes] = []
    for key, value in changes.items():
        index, _, rest = key.partition("/")
        if index.isdigit():
            count, _, key = rest.partition(":")
            workers = workers or [{} for _ in range(int(count))]
            workers[int(index)][key] = value
    return workers
