// A device's random generator. Its state is a seed and an offset, as under CUDA.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include <cstring>

#include "machine.h"

namespace pretend {

struct Generator : c10::GeneratorImpl {
  struct {
    uint64_t seed = 67280421310721, offset = 0;
  } state;

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // The seed of the CPU kernel that makes the next draw. That one reads only 32 bits of it.
  uint64_t next() { return (state.seed ^ state.seed >> 32) * 2654435761u + (state.offset += 4); }

  uint64_t current_seed() const override { return state.seed; }
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t get_offset() const override { return state.offset; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof state);
  }
  Generator* clone_impl() const override {
    auto* clone = new Generator(device().index());
    clone->state = state;
    return clone;
  }
};

const at::Generator& default_generator(c10::DeviceIndex index) {
  static at::Generator all[kDevices] = {at::make_generator<Generator>(0),
                                        at::make_generator<Generator>(1)};
  return all[index_of({kCUDA, index})];
}

}  // namespace pretend
