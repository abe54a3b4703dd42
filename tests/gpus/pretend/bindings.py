"""Importing this fills in the Python side of CUDA, which a CPU build of torch leaves out."""

import os
import threading
import types

from tests.gpus.pretend import driver
from tests.gpus.pretend.driver import counters, library

# isort: split
import torch
from torch import _C, cuda

COUNT = 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else driver.DEVICES
OUT_OF_MEMORY = 2


def index_of(device):
    return cuda._utils._get_device_index(device, optional=True)


def start():
    library.pretend_start()
    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(COUNT))
    for index, generator in enumerate(cuda.default_generators):
        # The C++ generator is the first field of its Python object.
        library.pretend_default_generator(index, id(generator) + object.__basicsize__)


def current_device():
    return library.pretend_exchange_device(-1)


def exchange_device(index):
    return library.pretend_exchange_device(index) if index >= 0 else -1


def set_device(index):
    if index >= 0:
        cuda._lazy_init()
        exchange_device(index)
        counters.has_context[index] = True


def current_stream(index):
    counters.has_context[index] = True
    stream = _C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def set_stream(**fields):
    _C._accelerator_setStream(torch.Stream(**fields))
    set_device(fields["device_index"])


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **fields):
        cuda._lazy_init()
        if fields:
            return super().__new__(cls, **fields)
        return super().__new__(cls, torch.device("cuda", index_of(device)))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)


class Event(torch.Event):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        super().record(stream or cuda.current_stream())

    def wait(self, stream=None):
        super().wait(stream or cuda.current_stream())

    def synchronize(self):
        if threading.current_thread() is not threading.main_thread():
            driver.events_may_end.wait()
        counters.has_context[current_device()] = True
        super().synchronize()


class Status(int):
    success = 0


def pin(address, size, flags=0):
    if size and driver.refuses_pinning:
        library.pretend_fail()
        return OUT_OF_MEMORY
    library.pretend_pin(address, size)
    return Status.success


def reset_peak(device=None):
    counters.peak_bytes[index_of(device)] = counters.live_bytes[index_of(device)]


def clone_storage(storage):
    as_tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_tensor.clone().untyped_storage()


def resize_storage(storage, size):
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)
    library.pretend_resize(storage._cdata, size)
    return storage


forked_after_start = []
os.register_at_fork(after_in_child=lambda: forked_after_start.append(cuda._initialized))

vars(_C).update(
    _cuda_init=start,
    _cuda_getDeviceCount=lambda: COUNT,
    _cuda_getDevice=current_device,
    _cuda_setDevice=set_device,
    _cuda_hasPrimaryContext=lambda index: bool(counters.has_context[index]),
    _cuda_getCurrentStream=current_stream,
    _cuda_getCurrentRawStream=lambda index: current_stream(index)[0],
    _cuda_getDefaultStream=lambda index: (0, index, 1),
    _cuda_setStream=set_stream,
    _cuda_emptyCache=lambda: None,
    _cuda_synchronize=lambda: _C._accelerator_synchronizeDevice(current_device()),
)
vars(cuda).update(
    Stream=Stream,
    Event=Event,
    is_available=lambda: COUNT > 0,
    device_count=lambda: COUNT,
    is_bf16_supported=lambda *args, **kwargs: True,
    get_device_capability=lambda device=None: (7, 0),
    is_current_stream_capturing=lambda: False,
    memory_allocated=lambda device=None: counters.live_bytes[index_of(device)],
    memory_reserved=lambda device=None: counters.live_bytes[index_of(device)],
    max_memory_allocated=lambda device=None: counters.peak_bytes[index_of(device)],
    reset_peak_memory_stats=reset_peak,
    _exchange_device=exchange_device,
    _maybe_exchange_device=exchange_device,
    _is_in_bad_fork=lambda: any(forked_after_start),
    _sleep=lambda cycles: library.pretend_sleep(),
    _cudart=types.SimpleNamespace(
        cudaError=Status,
        cudaGetErrorString=lambda status: "out of memory",
        cudaHostRegister=pin,
        cudaHostUnregister=lambda address: pin(address, 0),
    ),
)
cuda.graphs.is_current_stream_capturing = cuda.is_current_stream_capturing
cuda._queued_calls.clear()  # checks of a driver's version, and the like
torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = clone_storage, resize_storage
library.pretend_collectives()

# A device's autograd thread takes the GIL just after backward() has returned. If Python is exiting
# by then, as it may be on a busy machine, the process aborts.
torch.autograd.set_multithreading_enabled(False)
