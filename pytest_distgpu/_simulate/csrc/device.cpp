// A `cuda` device that torch's C++ believes in, on a machine that has none.
// This file registers it with torch, and has the functions that native.py calls.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <pthread.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "kernels.h"

namespace distgpu {

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return gpu_count > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  int getNumGPUs() const override { return gpu_count; }
  DeviceIndex deviceCount() const override { return gpu_count; }
  DeviceIndex current_device() const override { return current_gpu; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  bool hasPrimaryContext(DeviceIndex) const override { return started; }
  void deviceSynchronize(DeviceIndex gpu) const override { Guard().synchronizeDevice(gpu); }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  long versionCUDART() const override { return call_python("cuda_version").toInt(); }
  std::string showConfig() const override { return "  - Simulated GPUs\n"; }
  Device getDeviceFromPtr(void*) const override { return Device(c10::kCUDA, current_gpu); }
  bool isPinnedPtr(const void* pointer) const override { return pinned_at(pointer); }
  c10::Allocator* getCUDADeviceAllocator() const override { return gpu_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new PinnedAllocator;
    return allocator;
  }
  const at::Generator& getDefaultGenerator(DeviceIndex gpu) const override {
    return default_generator(existing(gpu));
  }
  at::Generator getNewGenerator(DeviceIndex gpu) const override {
    return at::make_generator<GpuGenerator>(gpu);
  }
};

// DDP's logger needs a timer for the device, and that of a CUDA build calls the driver.
struct DdpTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    int64_t elapsed = getTimeRef(end) - getTimeRef(start);
    return elapsed < 0 ? std::nullopt : std::optional(elapsed);
  }
};

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double, bool causal,
                         std::optional<double>, bool grouped) {
  return call_python("choose_attention", {query, key, value, mask, causal, grouped}).toInt();
}

// Replaces any kernel that the operator has for the key.
template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kernel>
void take_over(const c10::OperatorName& name, DispatchKey key = DispatchKey::CUDA) {
  struct Quiet : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard no_override_warning(&quiet);
  static auto& kept = *new std::vector<c10::RegistrationHandleRAII>;
  kept.push_back(c10::Dispatcher::singleton().registerImpl(
      name, key, c10::KernelFunction::makeFromBoxedFunction<kernel>(), std::nullopt, nullptr,
      "simulated GPUs"));
}

// Extensions register kernels of their own for CUDA, which would call the driver.
auto& new_operators = *new std::vector<c10::OperatorName>;
std::atomic<bool> has_new_operators{false};

struct Listener final : c10::OpRegistrationListener {
  void onOperatorRegistered(const OperatorHandle& op) override {
    if (op.operator_name().getNamespace() == "aten") return;
    Lock lock(state_mutex);
    new_operators.push_back(op.operator_name());
    has_new_operators = true;
  }
  void onOperatorDeregistered(const OperatorHandle&) override {
    Lock lock(state_mutex);
    plans.clear();  // the next operator may get this one's address
  }
};

void adopt_new_operators() {
  if (!has_new_operators) return;
  std::vector<c10::OperatorName> names;
  {
    Lock lock(state_mutex);
    names.swap(new_operators);
    has_new_operators = false;
  }
  for (const auto& name : names) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && op->hasKernelForDispatchKey(DispatchKey::CUDA) &&
        call_python("needs_driver", {c10::toString(name)}).toBool()) {
      take_over<run_on_host>(name);
    }
  }
}

void register_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto names = dispatcher.getAllOpNames();
  for (auto key : {DispatchKey::CUDA, DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA,
                   DispatchKey::NestedTensorCUDA, DispatchKey::QuantizedCUDA}) {
    auto cpu_key = on_cpu(DispatchKeySet(key)).highestPriorityTypeId();
    for (const auto& name : names) {
      if (name.getNamespace() != "aten") continue;
      auto op = dispatcher.findOp(name);
      if (op->hasKernelForDispatchKey(key) || op->hasKernelForDispatchKey(cpu_key)) {
        take_over<run_on_host>(name, key);
      }
    }
    auto fallback = c10::KernelFunction::makeFromBoxedFunction<run_on_host>();
    new auto(dispatcher.registerFallback(key, fallback, "simulated GPUs"));
  }
  take_over<copy>({"aten::copy_", ""});
  take_over<allocate>({"aten::empty", "memory_format"});
  take_over<allocate>({"aten::empty_strided", ""});
  take_over<record_tensor_stream>({"aten::record_stream", ""});
  new auto(dispatcher.addRegistrationListener(std::make_unique<Listener>()));
  adopt_new_operators();
}

// The functions of native.py that take or give more than numbers, where they are described.
IValue serve(const std::string& name, const Stack& arguments) {
  if (name == "default_generator") return default_generator(arguments[0].toInt());
  if (name == "premul_factor") {
    auto op = arguments[0].toCustomClass<c10d::ReduceOp>();
    auto& factor = static_cast<c10d::NCCLPreMulSumSupplement&>(*op->supplement_);
    return factor.tensor_factor.defined() ? IValue(factor.tensor_factor) : factor.double_factor;
  }
  if (name == "resize_storage") {
    c10::Storage storage = arguments[0].toStorage();
    size_t bytes = arguments[1].toInt();
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DataPtr memory = allocate_on(storage.device().index(), bytes);
    if (size_t kept = std::min(bytes, storage.nbytes()))
      std::memcpy(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
    return {};
  }
  const Tensor& tensor = arguments[0].toTensor();
  if (name == "host_alias") return host_alias(tensor);
  if (name == "hold") {
    Block* block = block_of(tensor.storage().data_ptr());
    if (!block) return tensor;
    auto memory = pointer_to(c10::intrusive_ptr<Block>::reclaim_copy(block));
    return on_storage(tensor, gpu_storage(tensor.storage().nbytes(), std::move(memory)));
  }
  Launch launch{arguments[2].toInt(), c10::Symbol::aten(arguments[3].toStringRef())};
  launch.touch(tensor, arguments[1].toBool());
  return {};
}

void serve_python(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  const std::string& name = op.schema().name();
  *stack = {serve(name.substr(name.rfind(':') + 1), *stack)};
}

}  // namespace distgpu

using namespace distgpu;

#pragma GCC visibility push(default)
extern "C" {

void install() {
  pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); },
                 [] { state_mutex.unlock(); });
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, gpu_allocator, UINT8_MAX);
  c10::SetCPUAllocator(new HostAllocator);
  // torch makes its hooks once, on import, and has no way to replace them. They hold no data.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](Device) { return std::make_unique<DdpTimer>(); }, c10::REGISTRY_PREFERRED);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  register_kernels();
}

void run_whole(const char* name, const char* overload) { take_over<run_on_host>({name, overload}); }
void implement(const char* name) { take_over<serve_python>({name, ""}, DispatchKey::CPU); }
void python_exits() {
  python_is_alive = false;
  runs_exit_handlers = true;
}
void set_gpus(int64_t count, int64_t has_started) {
  gpu_count = count;
  started = has_started;
}
int64_t get_gpu() { return current_gpu; }
void set_gpu(int64_t gpu) { current_gpu = gpu; }
int64_t get_stream(int64_t gpu) { return current_streams[gpu]; }
void set_stream(int64_t gpu, int64_t id) { current_streams[gpu] = id; }
int64_t streams_handed_out(int64_t gpu, int64_t level) { return handed_out[gpu][level]; }
int64_t next_tick() { return ticks++; }
void set_checks_races(int64_t on) { checks_races = on; }
int64_t set_counts_memory(int64_t on) { return std::exchange(counts_memory, on); }
void set_capturing(int64_t on) { capturing = on; }
void set_holds_up(int64_t on) { holds_up = on; }
void set_memory(int64_t gpu, int64_t total, int64_t limit) {
  gpu_memory[gpu].total = total;
  gpu_memory[gpu].limit = limit;
  gpu_memory[gpu].announced = false;
}
int64_t pin_range(int64_t address, int64_t size) {
  return pin(reinterpret_cast<void*>(address), size);
}
int64_t unpin_range(int64_t address) { return unpin(reinterpret_cast<void*>(address)); }
void set_observes_host(int64_t on) {
  static const auto observer = at::addGlobalCallback(at::RecordFunctionCallback(observe_host)
                                                         .needsInputs(true)
                                                         .scopes({at::RecordScope::FUNCTION}));
  on ? at::reenableCallback(observer) : at::disableCallback(observer);
}
}
#pragma GCC visibility pop
