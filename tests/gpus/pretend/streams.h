// Streams and events. They are as lazy as CUDA may be: work runs only when something waits for it.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <deque>
#include <map>

#include "machine.h"

namespace pretend {

struct Queue {
  std::deque<Work> waiting;
  int64_t finished = 0;

  int64_t end() const { return finished + waiting.size(); }

  void run(int64_t until = INT64_MAX) {
    Lock lock;
    while (!waiting.empty() && finished < until) {
      Work work = std::move(waiting.front());
      waiting.pop_front();
      finished++;
      work();
      Lock::spent.push_back(std::move(work));
    }
  }
};

struct Event {
  Queue* queue;
  int64_t position;
};

std::map<c10::StreamId, Queue> queues[kDevices];
thread_local c10::StreamId current_stream[kDevices] = {};

Queue& queue_of(const c10::Stream& stream) {
  Lock lock;
  return queues[stream.device_index()][stream.id()];
}

Queue& current_queue(c10::DeviceIndex device) {
  Lock lock;
  return queues[device][current_stream[device]];
}

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, index_of(device)), id);
  }

  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = index_of(device);
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex index) const override {
    Lock lock;
    index = index_of({kCUDA, index});
    counters.has_context[index] = true;
    for (auto& [id, queue] : queues[index]) queue.run();
  }

  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStream(Device device) const override {
    return stream(device, current_stream[index_of(device)]);
  }
  Stream getNewStream(Device device, int = 0) const override {
    static std::atomic<c10::StreamId> last{0};
    counters.has_context[index_of(device)] = true;
    return stream(device, ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool = false) const override {
    return getNewStream(device);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_stream[next.device_index()], next.id()));
  }
  bool queryStream(const Stream& stream) const override {
    Lock lock;
    return queue_of(stream).waiting.empty();
  }
  void synchronizeStream(const Stream& stream) const override { queue_of(stream).run(); }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock;
    counters.has_context[stream.device_index()] = true;
    delete static_cast<Event*>(*event);
    *event = new Event{&queue_of(stream), queue_of(stream).end()};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  bool queryEvent(void* handle) const override {
    Lock lock;
    auto* event = static_cast<Event*>(handle);
    return !event || event->queue->finished >= event->position;
  }
  void block(void* handle, const Stream& stream) const override {
    Lock lock;
    if (queryEvent(handle)) return;
    Event event = *static_cast<Event*>(handle);
    queue_of(stream).waiting.push_back([event] { event.queue->run(event.position); });
  }
  void synchronizeEvent(void* handle) const override {
    if (auto* event = static_cast<Event*>(handle)) event->queue->run(event->position);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

}  // namespace pretend
