"""Which thread the global generators belong to. Seeding swaps them for the whole process."""

import threading

from safeckpt.errors import warn


class LoopThread:
    """The thread of the training loop, as far as one loader can tell."""

    def __init__(self) -> None:
        self._has_warned = False
        self.claim()

    def claim(self, *, is_certain: bool = False, is_waiting: bool = False) -> None:
        """``is_waiting`` says that it can draw nothing until the loader has given a batch."""
        self._thread = threading.current_thread()
        self._is_certain, self._is_waiting = is_certain, is_waiting

    def is_this(self) -> bool:
        return threading.current_thread() is self._thread

    def has_batch(self) -> None:
        self._is_waiting = False

    def lends_generators(self) -> bool:
        """Whether the calling thread may seed the global generators for a while."""
        if self.is_this() or self._is_waiting or not self._thread.is_alive():
            return True
        if not self._has_warned:
            self._has_warned = True
            warn(
                "Another thread than the training loop's runs the loader's dataset or sampler, "
                "and threads share the global random generators. If either draws from them, the "
                "run cannot resume exactly. Read on the loop's thread, or pass num_workers=1 or "
                "more with one of torch's own samplers."
            )
        return not self._is_certain
