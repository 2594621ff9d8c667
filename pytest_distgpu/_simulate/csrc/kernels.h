// The kernels of the CUDA dispatch keys. One serves nearly every operator: it runs the CPU's
// kernel on the same bytes, in the way that operators.py has planned.
#pragma once

#include <ATen/Context.h>
#include <ATen/record_function.h>

#include "aliases.h"
#include "generator.h"

namespace distgpu {

using c10::OperatorHandle;
using torch::jit::Stack;

// The flags of `Plan` in operators.py, which describes them.
enum Flag {
  kDirect = 1,
  kIntercepted = 2,
  kSubstituted = 4,
  kSyncs = 8,
  kDraws = 16,
  kTracks = 32
};

struct Plan {
  int64_t flags;
  c10::Symbol name;
};
inline auto& plans = *new std::unordered_map<size_t, Plan>;
inline std::atomic<bool> capturing{false};  // some stream is capturing a CUDA graph
inline std::atomic<bool> holds_up{false};   // some stream follows a call of NCCL's that goes on

inline void catch_up(DeviceIndex gpu) {
  if (holds_up && gpu >= 0) call_python("catch_up", {current_stream(gpu)});
}

template <typename Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const IValue& item : value.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

template <typename Map>
void map_tensors(IValue& value, const Map& map) {
  if (value.isTensor()) value = map(value.toTensor());
  if (!value.isList() || value.isIntList()) return;
  auto list = value.toList().copy();  // the caller keeps its own
  for (size_t at = 0; at < list.size(); ++at) {
    if (IValue item = list.get(at); item.isTensor()) list.set(at, map(item.toTensor()));
  }
  value = std::move(list);
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// A dtype, or an int that is no size and no number to compute with.
inline bool is_option(const c10::Argument& argument) {
  auto kind = argument.real_type()->kind();
  return kind == c10::TypeKind::IntType || kind == c10::TypeKind::ScalarTypeType;
}

// Calls a hook with an operator's name and its arguments, which are on top of the stack.
inline IValue ask_python(const char* hook, const OperatorHandle& op, const Stack& stack) {
  std::vector<IValue> arguments{c10::toString(op.operator_name())};
  arguments.insert(arguments.end(), stack.end() - op.schema().arguments().size(), stack.end());
  return call_python(hook, arguments);
}

// Lets a hook answer for an operator, with a tuple of results. Returns false if it declines.
inline bool answered_by(const char* hook, const OperatorHandle& op, Stack& stack) {
  IValue results = ask_python(hook, op, stack);
  if (results.isNone()) return false;
  torch::jit::drop(stack, op.schema().arguments().size());
  for (size_t at = 0; at < op.schema().returns().size(); ++at) {
    const IValue& result = results.toTupleRef().elements()[at];
    bool is_tensor = op.schema().returns()[at].type()->kind() == c10::TypeKind::TensorType;
    stack.push_back(is_tensor && result.isNone() ? IValue(Tensor()) : result);
  }
  return true;
}

// Python plans an operator once for each kind of call, as operators.py describes.
inline Plan plan_of(const OperatorHandle& op, const Stack& stack, DeviceIndex& gpu) {
  auto& context = at::globalContext();
  size_t key = c10::get_hash(op, context.deterministicAlgorithms(),
                             context.deterministicAlgorithmsWarnOnly());
  size_t count = op.schema().arguments().size(), last = 0;
  for (size_t at = 0; at < count; ++at) {
    const IValue& value = torch::jit::peek(stack, at, count);
    if (value.isDevice() && value.toDevice().is_cuda()) gpu = existing(value.toDevice().index());
    if (value.isNone() || (value.isBool() && !value.toBool())) key = c10::twang_mix64(key + at);
    if (value.isInt() && is_option(op.schema().arguments()[at])) {
      key = c10::twang_mix64(key + at * 128 + std::clamp<int64_t>(value.toInt(), -1, 64));
    }
    for_each_tensor(value, [&](const Tensor& tensor) {
      if (gpu < 0 && tensor.is_cuda()) gpu = existing(tensor.device().index());
      size_t kind = c10::get_hash(at, tensor.scalar_type(), tensor.device(), is_dense(tensor),
                                  tensor.dim() == 0, tensor.numel() == 0);
      if (std::exchange(last, kind) != kind) key = c10::twang_mix64(key + kind);
    });
  }
  {
    Lock lock(state_mutex);
    if (auto found = plans.find(key); found != plans.end()) return found->second;
  }
  Plan plan{ask_python("plan", op, stack).toInt(), c10::Symbol::fromQualString(op.schema().name())};
  Lock lock(state_mutex);
  return plans[key] = plan;
}

// Inside a GPU kernel, the CPU's calls are hidden from autograd, autocast and profilers.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard unobserved;
  bool was_inside = std::exchange(is_in_kernel, true);
  ~InsideKernel() { is_in_kernel = was_inside; }
};

inline DispatchKeySet on_cpu(DispatchKeySet keys) {
  auto layout = c10::toFunctionalityKey(keys.highestPriorityTypeId());
  return DispatchKeySet(
      c10::toRuntimePerBackendFunctionalityKey(layout, c10::BackendComponent::CPUBit));
}

void adopt_new_operators();

inline void run_on_host(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  adopt_new_operators();
  DeviceIndex gpu = -1;
  Plan plan = plan_of(op, *stack, gpu);
  OnGpu on_gpu(gpu);
  if (!(plan.flags & kDirect)) catch_up(gpu);
  if (plan.flags & kIntercepted && answered_by("intercept", op, *stack)) return;
  // With no GPU, a CUDA generator alone has led here, and the CPU's kernel refuses it.
  if (plan.flags & kDirect || gpu < 0) return op.redispatchBoxed(on_cpu(keys), stack);
  Launch launch{current_stream(gpu), plan.name};
  if (capturing && answered_by("capture", op, *stack)) return;

  InsideKernel inside;
  Aliases aliases(launch);
  const auto& arguments = op.schema().arguments();
  size_t base = stack->size() - arguments.size();
  for (size_t at = 0; at < arguments.size(); ++at) {
    IValue& value = (*stack)[base + at];
    bool writes = is_written(arguments[at]) ||
                  (plan.flags & kTracks && arguments[at].name().starts_with("running_"));
    map_tensors(value, [&](const Tensor& tensor) { return aliases.to_host(tensor, writes); });
    if (value.isDevice() && value.toDevice().is_cuda()) value = Device(c10::kCPU);
    if (plan.flags & kDraws && arguments[at].name() == "generator")
      value = host_generator(value, gpu);
  }
  if (plan.flags & kSyncs) call_python("synchronize_stream", {launch.stream});
  if (!(plan.flags & kSubstituted && answered_by("substitute", op, *stack))) {
    op.redispatchBoxed(on_cpu(keys), stack);
  }
  aliases.write_back();
  for (size_t at = base; at < stack->size(); ++at) {
    map_tensors((*stack)[at], [&](const Tensor& tensor) { return aliases.to_gpu(tensor); });
  }
}

// `copy_`, ordered as copy_kernel_cuda() in ATen/native/cuda/Copy.cu orders it.
inline void copy(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  if (capturing && answered_by("capture", op, *stack)) return;
  bool non_blocking = torch::jit::pop(*stack).toBool();
  Tensor from = torch::jit::pop(*stack).toTensor();
  const Tensor& to = stack->back().toTensor();
  if (to.is_same(from)) return;
  catch_up(from.get_device());
  catch_up(to.get_device());
  InsideKernel inside;
  Tensor to_host = to.is_cuda() ? host_alias(to) : to;
  Stack on_host{to_host, from.is_cuda() ? host_alias(from) : from, false};
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &on_host);
  if (!to.numel()) return;

  static const auto name = c10::Symbol::aten("copy_");
  Launch launch{current_stream(existing((from.is_cuda() ? from : to).device().index())), name};
  if (from.is_cuda() && to.is_cuda()) {
    StreamKey other = current_stream(to.device().index());
    if (other != launch.stream) call_python("wait_stream", {launch.stream, other});
    launch.touch(from, false);
    launch.touch(to, true);
    if (other != launch.stream) call_python("wait_stream", {other, launch.stream});
    return;
  }
  const Tensor& host = to.is_cuda() ? from : to;
  // Any other copy goes through a buffer on the host, and is done with `host` when it returns.
  bool is_async =
      non_blocking && pinned_at(host.storage().data()) && host.is_non_overlapping_and_dense();
  launch.touch(from, false);
  launch.touch(to, true);
  if (!non_blocking) {
    call_python("synchronize_stream", {launch.stream});
  } else if (is_async) {
    call_python("async_copy", {launch.stream});
  } else if (!to.is_cuda()) {
    call_python("wait_stream", {kHost, launch.stream});
  }
}

// `empty` and `empty_strided`, which find out that memory is full before the host is asked.
inline void allocate(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  adopt_new_operators();
  bool strided = op.schema().name() == "aten::empty_strided";
  auto arguments = torch::jit::last(*stack, 6);
  auto options = arguments.slice(strided ? 2 : 1);  // dtype, layout, device, pin_memory
  TORCH_CHECK(options[3].isNone() || !options[3].toBool(), "Only dense CPU tensors can be pinned");
  OnGpu on_gpu(existing(options[2].isNone() ? -1 : options[2].toDevice().index()));
  auto dtype =
      options[0].isNone() ? c10::get_default_dtype_as_scalartype() : options[0].toScalarType();
  auto sizes = arguments[0].toDimVector();
  DispatchKeySet keys(DispatchKey::CUDA);
  Tensor tensor = strided ? at::detail::empty_strided_generic(sizes, arguments[1].toDimVector(),
                                                              gpu_allocator, keys, dtype)
                          : at::detail::empty_generic(sizes, gpu_allocator, keys, dtype,
                                                      arguments[5].toOptional<c10::MemoryFormat>());
  torch::jit::drop(*stack, 6);
  stack->push_back(std::move(tensor));
}

inline void record_tensor_stream(const OperatorHandle&, DispatchKeySet, Stack* stack) {
  c10::Stream stream = torch::jit::pop(*stack).toStream();
  record_stream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

// Gives the host the accesses of a CPU operator to pinned memory. It observes operators only
// while an asynchronous copy is in flight, so that CPU tensors cost nothing at other times.
inline std::unique_ptr<at::ObserverContext> observe_host(const at::RecordFunction& call) {
  bool on_gpu = false, pinned = false;
  auto is_pinned = [](const Tensor& tensor) {
    return tensor.is_cpu() && is_dense(tensor) && !tensor.key_set().has(DispatchKey::Python) &&
           tensor.has_storage() && accesses_of(tensor);
  };
  for (const IValue& value : call.inputs()) {
    for_each_tensor(value, [&](const Tensor& tensor) {
      on_gpu |= tensor.is_cuda();
      pinned |= is_pinned(tensor);
    });
  }
  auto schema = pinned && !on_gpu ? call.operator_schema() : std::nullopt;
  if (!schema ||
      !call_python("touches_memory", {c10::toString(schema->operator_name())}).toBool()) {
    return nullptr;
  }
  Launch launch{kHost, c10::Symbol::fromQualString(schema->name())};
  for (size_t at = 0; at < call.inputs().size(); ++at) {
    for_each_tensor(call.inputs()[at], [&](const Tensor& tensor) {
      if (is_pinned(tensor)) launch.touch(tensor, is_written(schema->arguments()[at]));
    });
  }
  return nullptr;
}

}  // namespace distgpu
