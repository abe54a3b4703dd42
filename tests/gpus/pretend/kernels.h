// Every CUDA operator runs the CPU's kernel on the same memory.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "generator.h"
#include "memory.h"
#include "streams.h"

namespace pretend {

using at::Tensor;
using c10::IValue;
template <class T>
using Maybe = std::optional<T>;

const c10::DispatchKeySet kOnCPU(c10::DispatchKey::CPU), kOnCUDA(c10::DispatchKey::CUDA);

// CUDA keeps the error of a failed runtime call, and torch raises it after the next kernel.
thread_local bool has_unread_error = false;

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, Maybe<c10::ScalarType> type,
                     Maybe<c10::Layout>, Maybe<c10::Device> device, Maybe<bool>) {
  c10::DeviceGuard on({kCUDA, index_of(*device)});
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, kOnCUDA,
                                           c10::dtype_or_default(type));
}

Tensor empty(c10::IntArrayRef sizes, Maybe<c10::ScalarType> type, Maybe<c10::Layout>,
             Maybe<c10::Device> device, Maybe<bool>, Maybe<c10::MemoryFormat> format) {
  c10::DeviceGuard on({kCUDA, index_of(*device)});
  return at::detail::empty_generic(sizes, &device_memory, kOnCUDA, c10::dtype_or_default(type),
                                   format);
}

// A CPU tensor over the same memory, which it keeps alive.
Tensor as_cpu(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto* owner = new c10::Storage(tensor.storage());
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(),
                       {owner->mutable_data(), owner, release, {c10::kCPU}},
                       c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kOnCPU, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  Lock lock;
  Queue& queue = current_queue((from.is_cuda() ? from : to).get_device());
  int64_t to_host = to.is_cpu() ? to.nbytes() : 0;
  bool to_pinned = to_host && is_pinned(to.data_ptr());
  if (to_host) {
    (to_pinned ? counters.pinned_bytes : counters.pageable_bytes) += to_host;
    readers.insert(std::this_thread::get_id());
    counters.reading_threads = readers.size();
  }
  bool may_wait = to.is_cuda() && from.is_cuda() ? !queue.waiting.empty() : non_blocking && to_pinned;
  queue.waiting.push_back([target = as_cpu(to), source = as_cpu(from), to_host] {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    target.copy_(source);
    counters.arrived_bytes += to_host;
  });
  if (!may_wait) queue.run();
  return to;
}

// One operator's arguments as the CPU's kernel takes them, and the way back for its results.
struct Call {
  std::vector<std::pair<Tensor, Tensor>> views;  // each device tensor, and it on the CPU
  Maybe<at::Generator> generator;
  c10::DeviceIndex device = -1;
  bool mixes_devices = false;

  static IValue each(const IValue& list, const std::function<IValue(const IValue&)>& convert) {
    auto items = list.toList().copy();
    for (size_t at = 0; at < items.size(); at++) items.set(at, convert(items.get(at)));
    return items;
  }

  IValue to_cpu(const IValue& value) {
    if (value.isList()) return each(value, [this](auto& item) { return to_cpu(item); });
    if (value.isDevice()) {
      device = index_of(value.toDevice());
      return c10::Device(c10::kCPU);
    }
    if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator->device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      return IValue();
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (!tensor.is_cuda()) {
      mixes_devices |= tensor.dim() > 0;
      return value;
    }
    mixes_devices |= device >= 0 && device != tensor.get_device();
    device = tensor.get_device();
    return views.emplace_back(tensor, as_cpu(tensor)).second;
  }

  IValue to_device(const IValue& value) {
    if (value.isList()) return each(value, [this](auto& item) { return to_device(item); });
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (auto& [tensor, view] : views)
      if (view.is_same(result)) return tensor;
    c10::Device there(kCUDA, device);
    Tensor made = result.is_non_overlapping_and_dense()
                      ? empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, there, {})
                      : empty(result.sizes(), result.scalar_type(), {}, there, {}, {});
    as_cpu(made).copy_(result);
    return made;
  }

  // Only these can be put off: others have results whose shapes are not known before they run.
  bool writes_its_first_argument(const c10::FunctionSchema& schema) const {
    auto& name = schema.name();
    if (name.starts_with("aten::") && name.ends_with('_')) return schema.returns().size() <= 1;
    // torch turns add_ into add.out
    return schema.returns().size() == 1 && schema.arguments().back().is_out() && views.size() > 1 &&
           views.back().first.is_same(views.front().first);
  }
};

bool touches_no_values(const c10::FunctionSchema& schema) {
  auto& name = schema.name();
  auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || name == "aten::resize_" || name == "aten::set_" ||
         name == "aten::is_set_to";
}

void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* arguments) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(kOnCPU, arguments);
}

void any_operator(const c10::OperatorHandle& op, c10::Stack* stack) {
  auto& schema = op.schema();
  size_t count = schema.arguments().size();
  c10::OptionalDeviceGuard on;
  for (auto& value : torch::jit::last(*stack, count))
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda())
      on.reset_device(value.toTensor().device());
  if (schema.name() == "aten::record_stream") return torch::jit::drop(*stack, count);
  if (touches_no_values(schema)) return op.redispatchBoxed(kOnCPU, stack);
  TORCH_CHECK(!std::exchange(has_unread_error, false), "CUDA error: out of memory");

  Call call;
  c10::Stack given = torch::jit::pop(*stack, count), arguments;
  for (auto& value : given) arguments.push_back(call.to_cpu(value));
  TORCH_CHECK(!call.mixes_devices || schema.name().find("index") != std::string::npos,
              "Expected all tensors to be on the same device (", schema.name(), ")");
  call.device = index_of({kCUDA, call.device});
  bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);

  Lock lock;
  Queue& queue = current_queue(call.device);
  if (!queue.waiting.empty() && !is_random && call.writes_its_first_argument(schema)) {
    queue.waiting.push_back([op, arguments]() mutable { run_on_cpu(op, &arguments); });
    if (!schema.returns().empty()) stack->push_back(call.views.front().first);
    return;
  }
  queue.run();
  if (is_random) {
    auto own = call.generator.value_or(default_generator(call.device));
    auto cpu = at::detail::getDefaultCPUGenerator();
    Tensor before = cpu.get_state();
    cpu.set_current_seed(own.get<Generator>()->next());
    run_on_cpu(op, &arguments);
    cpu.set_state(before);
  }
  lock.release();  // a collective may wait for threads that need it
  if (!is_random) run_on_cpu(op, &arguments);
  for (auto& [tensor, view] : call.views)
    if (tensor.sizes() != view.sizes()) as_cpu(tensor.resize_(view.sizes())).copy_(view);
  for (auto& result : arguments) stack->push_back(call.to_device(result));
}

}  // namespace pretend
