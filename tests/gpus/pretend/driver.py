"""The compiled library, its counters, and the faults that a test can ask for."""

import ctypes
import sys
import threading

from tests.gpus.pretend import build

assert "torch" not in sys.modules, "torch looks for CUDA once, so this has to come first"

DEVICES = 2
_PerDevice = ctypes.c_int64 * DEVICES


class Counters(ctypes.Structure):
    """machine.h says what each counts."""

    _fields_ = [
        *((name, _PerDevice) for name in ("live_bytes", "peak_bytes", "has_context")),
        *((f"{name}_bytes", ctypes.c_int64) for name in ("pageable", "pinned", "arrived")),
        ("reading_threads", ctypes.c_int64),
    ]


library = ctypes.CDLL(str(build.library()))
library.pretend_counters.restype = ctypes.POINTER(Counters)
library.pretend_default_generator.argtypes = ctypes.c_int, ctypes.c_void_p
library.pretend_pin.argtypes = library.pretend_resize.argtypes = ctypes.c_void_p, ctypes.c_size_t
counters = library.pretend_counters().contents

refuses_pinning = False
#: While this is clear, no thread but the main one gets past a wait for an event.
events_may_end = threading.Event()
events_may_end.set()


def count_anew():
    counters.pageable_bytes = counters.pinned_bytes = counters.arrived_bytes = 0
    counters.reading_threads = 0
    library.pretend_forget_readers()


def contexts():
    return [index for index in range(DEVICES) if counters.has_context[index]]
