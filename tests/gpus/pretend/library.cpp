// Registers the pretend GPUs with torch, and gives Python the calls that a CPU build has no binding for.
#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "kernels.h"

using namespace pretend;

static torch::CppFunction on_the_cpu() {
  return torch::CppFunction::makeFromBoxedFunction<&any_operator>();
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(on_the_cpu()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", pretend::empty);
  library.impl("empty_strided", pretend::empty_strided);
  library.impl("copy_", pretend::copy);
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) { SetAllocator(pretend::kCUDA, &device_memory); }
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return pretend::current_device; }
  bool hasPrimaryContext(DeviceIndex index) const override { return counters.has_context[index]; }
  bool isPinnedPtr(const void* pointer) const override { return pretend::is_pinned(pointer); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  const Generator& getDefaultGenerator(DeviceIndex index = -1) const override {
    return default_generator(index);
  }
  Generator getNewGenerator(DeviceIndex index = -1) const override {
    return make_generator<pretend::Generator>(index);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace c10d {
struct NoTimer : Timer {  // DDP wants one for the device
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)
}  // namespace c10d

extern "C" {

void pretend_start() { at::globalContext().lazyInitDevice(kCUDA); }

Counters* pretend_counters() { return &counters; }

void pretend_forget_readers() {
  Lock lock;
  readers.clear();
}

// A negative index only asks.
int pretend_exchange_device(int index) {
  return index < 0 ? current_device : std::exchange(current_device, index);
}

void pretend_default_generator(int index, at::Generator* into) { *into = default_generator(index); }

// From now on, work on this stream is put off until something waits for it.
void pretend_sleep() {
  Lock lock;
  current_queue(current_device).waiting.push_back([] {});
}

// A size of 0 unpins.
void pretend_pin(const char* address, size_t size) {
  Lock lock;
  counters.has_context[current_device] = true;
  if (size) pinned_ranges[address] = size;
  else pinned_ranges.erase(address);
}

void pretend_fail() { has_unread_error = true; }

void pretend_resize(c10::StorageImpl* storage, size_t size) {
  c10::DeviceGuard on(storage->device());
  auto memory = device_memory.allocate(size);
  if (auto kept = std::min(size, storage->nbytes())) memcpy(memory.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(size);
}

// Collectives go through gloo's code for the CPU. torch must have registered its own by now.
void pretend_collectives() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } deaf;
  c10::WarningUtils::WarningHandlerGuard quiet(&deaf);  // about the override
  static auto* library =
      new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto* name : {"allreduce_", "broadcast_", "allgather_", "_allgather_base_",
                     "_reduce_scatter_base_", "scatter_", "barrier"})
    library->impl(name, on_the_cpu());
}
}
