// What all parts of the pretend GPUs share: one lock, the current device, and the counters.
#pragma once
#include <c10/core/Device.h>

#include <functional>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

extern "C" {  // Python's own, declared here so that the build needs none of its headers
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace pretend {

constexpr int kDevices = 2;
constexpr auto kCUDA = c10::DeviceType::CUDA;
using Work = std::function<void()>;

// driver.py has the same fields.
struct Counters {
  int64_t live_bytes[kDevices], peak_bytes[kDevices], has_context[kDevices];
  int64_t pageable_bytes, pinned_bytes;  // asked to be copied to the host
  int64_t arrived_bytes;                 // of those, the ones that have got there
  int64_t reading_threads;               // that asked for such copies
} counters;

std::set<std::thread::id> readers;
thread_local c10::DeviceIndex current_device = 0;

c10::DeviceIndex index_of(c10::Device device) {
  return device.index() < 0 ? current_device : device.index();
}

// Whoever has the lock may need the GIL, as for a new reference to a tensor. So nobody waits for
// the lock with the GIL. Finished work is destroyed once the lock is free: that may run Python.
class Lock {
 public:
  Lock() {
    if (!mutex.try_lock()) {
      void* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
      mutex.lock();
      if (thread) PyEval_RestoreThread(thread);
    }
    depth++;
  }
  ~Lock() { release(); }
  void release() {
    if (!std::exchange(is_held, false)) return;
    std::vector<Work> finished;
    if (--depth == 0) finished.swap(spent);
    mutex.unlock();
  }
  static inline thread_local std::vector<Work> spent;

 private:
  bool is_held = true;
  static inline std::recursive_mutex mutex;
  static inline thread_local int depth = 0;
};

}  // namespace pretend
