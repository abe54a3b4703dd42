// Device memory, which is counted, and pinned host memory. Both lie in main memory.
#pragma once
#include <c10/core/Allocator.h>

#include <cstring>
#include <map>

#include "machine.h"

namespace pretend {

std::map<const char*, size_t> pinned_ranges;

bool is_pinned(const void* pointer) {
  Lock lock;
  auto* address = static_cast<const char*>(pointer);
  auto after = pinned_ranges.upper_bound(address);
  return after != pinned_ranges.begin() && (--after, address < after->first + after->second);
}

void* aligned(size_t size) { return aligned_alloc(64, (size + 63) / 64 * 64); }

struct MainMemory : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

struct DeviceMemory : MainMemory {
  struct Block {
    void* data;
    int64_t size;
    c10::DeviceIndex device;
  };

  c10::DataPtr allocate(size_t size) override {
    Lock lock;
    auto device = current_device;
    auto* block = new Block{size ? aligned(size) : nullptr, int64_t(size), device};
    counters.live_bytes[device] += size;
    counters.peak_bytes[device] = std::max(counters.peak_bytes[device], counters.live_bytes[device]);
    counters.has_context[device] |= size > 0;
    return {block->data, block, release, {kCUDA, device}};
  }

  static void release(void* handle) {
    Lock lock;
    std::unique_ptr<Block> block(static_cast<Block*>(handle));
    counters.live_bytes[block->device] -= block->size;
    free(block->data);
  }
} device_memory;

struct PinnedMemory : MainMemory {
  c10::DataPtr allocate(size_t size) override {
    Lock lock;
    void* data = aligned(size + 1);
    pinned_ranges[static_cast<char*>(data)] = size + 1;
    counters.has_context[current_device] = true;
    return {data, data, release, {c10::kCPU}};
  }

  static void release(void* data) {
    Lock lock;
    pinned_ranges.erase(static_cast<char*>(data));
    free(data);
  }
} pinned_memory;

}  // namespace pretend
