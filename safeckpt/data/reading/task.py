"""What the reader of one pass is given."""

from collections.abc import Callable
from typing import NamedTuple

from safeckpt.data.position.points import Pass
from safeckpt.data.reading import notices
from safeckpt.data.reading.changes import Changes, Watch
from safeckpt.data.reading.persistent import Pool
from safeckpt.data.reading.states import is_of_first_release
from safeckpt.data.seeds.plan import Plan
from safeckpt.data.seeds.threads import LoopThread


class Task(NamedTuple):
    one: Pass
    plan: Plan
    limit: int | None  # the position at which it ends, under take()
    samplers: Watch
    dataset: Watch  # in this process
    #: What each persistent worker has changed in its dataset: as the pass began, and so far.
    workers_began: list[Changes]
    workers: list[Changes]
    pool: Pool
    loop: LoopThread
    tell: Callable[[str], None]  # warns, once for each text

    def look_at(self, watch: Watch) -> None:
        for text in findings(watch, self.plan.epoch, is_of_first_release(self.one.cursor)):
            self.tell(text)


def findings(watch: Watch, epoch: int, is_old: bool) -> list[str]:
    """What a pass's first read has shown of state that earlier passes left."""
    if not epoch:
        return []
    lost = watch.unknown_to_first_release() if is_old else []
    texts = [notices.old_order(name.split(".")[0], f"did not keep {name}") for name in lost[:1]]
    return texts + list(map(notices.lasting, watch.lasting))
