// The current GPU and stream of each thread, and torch's device guard on top of them.
// Work runs at once. Events and waits only tell Python what order a GPU would keep.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include "python.h"

namespace distgpu {

constexpr int kMostGpus = 64;

// One number for a stream of a GPU, as order.py computes it too.
using StreamKey = int64_t;
constexpr StreamKey kHost = -1;

inline std::atomic<int> gpu_count{0};
inline std::atomic<bool> started{false};
inline thread_local DeviceIndex current_gpu = 0;
inline thread_local c10::StreamId current_streams[kMostGpus];

// Each priority has a pool that goes round: kStreamsPerPool in c10/cuda/CUDAStream.cpp.
constexpr int kPoolSize = 32, kPriorities = 4;
inline std::atomic<int64_t> handed_out[kMostGpus][kPriorities];

inline StreamKey key_of(c10::Stream stream) {
  return stream.id() * kMostGpus + stream.device_index();
}
inline StreamKey current_stream(DeviceIndex gpu) { return current_streams[gpu] * kMostGpus + gpu; }

// The index of a GPU that exists. A negative one stands for the current GPU.
inline DeviceIndex existing(DeviceIndex gpu) {
  if (gpu < 0) gpu = current_gpu;
  if (!started || gpu >= gpu_count) call_python("require_gpu", {gpu});
  return gpu;
}

// Makes a GPU the current one for a scope. A negative index changes nothing.
struct OnGpu {
  DeviceIndex before = current_gpu;
  explicit OnGpu(DeviceIndex gpu) {
    if (gpu >= 0) current_gpu = gpu;
  }
  ~OnGpu() { current_gpu = before; }
};

void record_stream(const c10::DataPtr& memory, c10::Stream stream);

struct Guard final : c10::impl::DeviceGuardImplInterface {
  // An event is whatever Python returned when it was recorded.
  static IValue& value_of(void* event) { return *static_cast<IValue*>(event); }
  static c10::Stream stream_of(DeviceIndex gpu, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, Device(c10::kCUDA, gpu), id);
  }
  static c10::Stream from_pool(Device device, int level) {
    DeviceIndex gpu = existing(device.index());
    return stream_of(gpu, level * kPoolSize + handed_out[gpu][level]++ % kPoolSize + 1);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  Device getDevice() const override { return Device(c10::kCUDA, current_gpu); }
  // Fake tensors are on GPUs that need not exist, so the index is checked where memory is made.
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_gpu = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(Device device) const override {
    DeviceIndex gpu = device.has_index() ? device.index() : current_gpu;
    return stream_of(gpu, gpu < kMostGpus ? current_streams[gpu] : 0);
  }
  c10::Stream getDefaultStream(Device device) const override {
    return stream_of(existing(device.index()), 0);
  }
  c10::Stream getNewStream(Device device, int priority) const override {
    c10::Stream stream = from_pool(device, std::clamp(-priority, 0, kPriorities - 1));
    call_python("note_maker", {key_of(stream), current_site()});
    return stream;
  }
  // This one must not wait for the GIL: TensorPipeAgent::pipeRead() calls it under a lock that
  // an RRef's destructor takes with the GIL held.
  c10::Stream getStreamFromGlobalPool(Device device, bool high_priority) const override {
    return from_pool(device, high_priority);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream before = getStream(stream.device());
    if (before.device_index() < kMostGpus) current_streams[before.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    return call_python("query_stream", {key_of(stream)}).toBool();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    call_python("synchronize_stream", {key_of(stream)});
  }
  void synchronizeDevice(DeviceIndex gpu) const override {
    call_python("synchronize_gpu", {existing(gpu)});
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream);
  }
#if TORCH_VERSION_MINOR >= 12
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return call_python("is_capturing", {key_of(stream)}).toBool();
  }
#endif
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());
  }

  void record(void** event, const c10::Stream& stream, DeviceIndex gpu,
              c10::EventFlag) const override {
    TORCH_CHECK(gpu == -1 || gpu == stream.device_index(), "Event device index ", int{gpu},
                " does not match recording stream's device index ", int{stream.device_index()});
    IValue recorded = call_python("record_event", {key_of(stream)});
    if (!*event) *event = new IValue;
    value_of(*event) = std::move(recorded);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) call_python("wait_event", {key_of(stream), value_of(event)});
  }
  bool queryEvent(void* event) const override {
    return !event || call_python("query_event", {value_of(event)}).toBool();
  }
  void synchronizeEvent(void* event) const override {
    if (event) call_python("synchronize_event", {value_of(event)});
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return call_python("elapsed_time", {value_of(start), value_of(end)}).toDouble();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<IValue*>(event);
  }
};

}  // namespace distgpu
