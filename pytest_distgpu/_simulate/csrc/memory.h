// GPU memory, which is host memory that is counted against a limit, and pinned host memory.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <deque>

#include "accesses.h"

namespace distgpu {

using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t kRounding = 512;       // kMinBlockSize in c10/core/AllocatorConfig.h
constexpr size_t kSmallSize = 1 << 20;  // kSmallSize there
constexpr size_t kMostScratch = 1 << 30;
constexpr size_t kFreedRemembered = 16;  // for each stream
// Streams from this id up are NCCL's, which keeps a call's tensors until the call has ended.
constexpr c10::StreamId kFirstNcclStream = 1000;

struct GpuMemory {
  DeviceStats stats;
  int64_t total = 0;
  int64_t limit = 0;
  bool announced = false;  // Python has been told of an allocation here
};
inline auto* const gpu_memory = new GpuMemory[kMostGpus];

// The caching allocator gives a stream's freed memory to that stream again at once. These are
// the accesses of other streams to such memory, with its size, that the stream may not follow.
inline auto& freed_accesses = *new std::map<StreamKey, std::deque<std::pair<size_t, Access>>>;

// Nothing is cached, so what is reserved is what is allocated.
inline void count(DeviceIndex gpu, size_t requested, size_t size, bool allocates) {
  DeviceStats& stats = gpu_memory[gpu].stats;
  auto add = [&](auto& pools, size_t amount) {
    for (size_t pool : {0, size <= kSmallSize ? 1 : 2}) {
      allocates ? pools[pool].increase(amount) : pools[pool].decrease(amount);
    }
  };
  for (auto* pools : {&stats.allocation, &stats.active, &stats.segment}) add(*pools, 1);
  for (auto* pools : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
    add(*pools, size);
  }
  add(stats.requested_bytes, requested);
}

inline thread_local bool counts_memory = true;
inline thread_local bool is_in_kernel = false;

// Raises OutOfMemoryError unless the GPU has that many bytes free.
inline void require_room(DeviceIndex gpu, int64_t size) {
  {
    Lock lock(state_mutex);
    GpuMemory& memory = gpu_memory[gpu];
    if (memory.stats.allocated_bytes[0].current + size <= memory.limit) return;
    ++memory.stats.num_ooms;
  }
  auto message = call_python("out_of_memory", {gpu, size});
  TORCH_CHECK_WITH(OutOfMemoryError, false, message.toStringRef());
}

// A CPU kernel makes its result before the GPU is asked for room. One too large for the GPU is
// refused here, since it could fill the host. Smaller allocations may be the kernel's scratch.
struct HostAllocator final : c10::Allocator {
  c10::Allocator* const plain = c10::GetCPUAllocator();
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes > kMostScratch && is_in_kernel) require_room(current_gpu, bytes);
    return plain->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return plain->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    plain->copy_data(to, from, bytes);
  }
};

// The memory of one allocation on a GPU. Its bytes belong to a CPU storage, for CPU kernels.
struct Block final : c10::intrusive_ptr_target {
  c10::Storage host;
  DeviceIndex gpu;
  StreamKey stream;  // that it was allocated on
  size_t requested, size;
  Accesses accesses;
  c10::SmallVector<StreamKey, 2> recorded;  // by record_stream()

  Block(DeviceIndex gpu, size_t bytes)
      : gpu(gpu),
        stream(current_stream(gpu)),
        requested(bytes),
        size(counts_memory ? (bytes + kRounding - 1) / kRounding * kRounding : 0) {
    if (!size) return;
    if (!std::exchange(gpu_memory[gpu].announced, true)) call_python("first_allocation", {gpu});
    require_room(gpu, size);
    Lock lock(state_mutex);
    count(gpu, requested, size, true);
  }

  ~Block() override {
    if (!size) return;
    Lock lock(state_mutex);
    count(gpu, requested, size, false);
    for (Access& access : accesses) {
      bool is_held = access.stream / kMostGpus >= kFirstNcclStream ||
                     std::find(recorded.begin(), recorded.end(), access.stream) != recorded.end();
      if (is_held || access.freed || is_known_to_follow(stream, access)) continue;
      auto& freed = freed_accesses[stream];
      if (freed.size() == kFreedRemembered) freed.pop_front();
      freed.emplace_back(size, std::move(access));
    }
  }

  // Takes over the accesses to any freed memory that a real allocator could have given it.
  void inherit_accesses() {
    Lock lock(state_mutex);
    auto& freed = freed_accesses[stream];
    auto is_over = [&](const auto& each) { return is_known_to_follow(stream, each.second); };
    freed.erase(std::remove_if(freed.begin(), freed.end(), is_over), freed.end());
    for (auto [freed_size, access] : freed) {
      if (!size || size > freed_size) continue;
      access.freed = true;
      access.start = reinterpret_cast<uintptr_t>(host.data());
      access.end = access.start + requested;
      access.gaps.clear();
      accesses.push_back(std::move(access));
    }
  }
};

inline void release_block(void* block) {
  c10::raw::intrusive_ptr::decref(static_cast<Block*>(block));
}

// Null for memory that was given by its address.
inline Block* block_of(const c10::DataPtr& memory) {
  return memory.cast_context<Block>(release_block);
}

inline c10::DataPtr pointer_to(c10::intrusive_ptr<Block> block) {
  void* data = block->host.mutable_data();
  Device device(c10::kCUDA, block->gpu);
  return {data, block.release(), release_block, device};
}

// New GPU memory. With a `host` storage, it has that storage's bytes, and nothing is copied.
inline c10::DataPtr allocate_on(DeviceIndex gpu, size_t bytes, c10::Storage host = {}) {
  auto block = c10::make_intrusive<Block>(existing(gpu), bytes);
  if (!host)
    host = c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true);
  block->host = std::move(host);
  block->inherit_accesses();
  return pointer_to(std::move(block));
}

inline void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  Block* block = block_of(memory);
  if (!block) return;
  Lock lock(state_mutex);
  auto& recorded = block->recorded;
  if (std::find(recorded.begin(), recorded.end(), key_of(stream)) == recorded.end()) {
    recorded.push_back(key_of(stream));
  }
}

struct GpuAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(current_gpu, bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    Lock lock(state_mutex);
    freed_accesses.clear();  // cudaFree() waits for them
  }
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory, stream);
  }
  DeviceStats getDeviceStats(DeviceIndex gpu) override {
    gpu = existing(gpu);
    Lock lock(state_mutex);
    return gpu_memory[gpu].stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex gpu) override {
    int64_t total = gpu_memory[existing(gpu)].total;
    return {std::max<int64_t>(total - getDeviceStats(gpu).allocated_bytes[0].current, 0), total};
  }
  void resetAccumulatedStats(DeviceIndex gpu) override {
    for_each_stat(gpu, &c10::CachingAllocator::Stat::reset_accumulated);
    gpu_memory[existing(gpu)].stats.num_ooms = 0;
  }
  void resetPeakStats(DeviceIndex gpu) override {
    for_each_stat(gpu, &c10::CachingAllocator::Stat::reset_peak);
  }

  static void for_each_stat(DeviceIndex gpu, void (c10::CachingAllocator::Stat::*reset)()) {
    DeviceStats& stats = gpu_memory[existing(gpu)].stats;
    Lock lock(state_mutex);
    for (auto* pools : {&stats.allocation, &stats.active, &stats.segment, &stats.allocated_bytes,
                        &stats.active_bytes, &stats.reserved_bytes, &stats.requested_bytes}) {
      for (auto& stat : *pools) (stat.*reset)();
    }
  }
};
inline auto* const gpu_allocator = new GpuAllocator;

// Pinned ranges of host memory, by their first address.
struct Pinned {
  size_t size;
  Accesses accesses;
};
inline auto& pinned_ranges = *new std::map<uintptr_t, Pinned>;

inline Pinned* pinned_at(const void* pointer) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  Lock lock(state_mutex);
  auto found = pinned_ranges.upper_bound(address);
  if (found == pinned_ranges.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &found->second : nullptr;
}

inline bool pin(void* pointer, size_t size) {
  Lock lock(state_mutex);
  return pinned_ranges.emplace(reinterpret_cast<uintptr_t>(pointer), Pinned{size, {}}).second;
}

inline bool unpin(void* pointer) {
  Lock lock(state_mutex);
  return pinned_ranges.erase(reinterpret_cast<uintptr_t>(pointer));
}

struct PinnedAllocator final : c10::Allocator {
  static void release(void* pointer) {
    unpin(pointer);
    c10::free_cpu(pointer);
  }
  c10::DataPtr allocate(size_t bytes) override {
    existing(-1);
    void* pointer = c10::alloc_cpu(bytes);
    if (pointer) pin(pointer, bytes);
    return {pointer, pointer, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Null for memory whose accesses are not followed, such as the host's pageable memory.
inline Accesses* accesses_of(const Tensor& tensor) {
  if (tensor.is_cuda()) {
    Block* block = block_of(tensor.storage().data_ptr());
    return block ? &block->accesses : nullptr;
  }
  Pinned* pinned = pinned_at(tensor.storage().data());
  return pinned ? &pinned->accesses : nullptr;
}

// One operation on one stream, which gives that stream each of its accesses.
struct Launch {
  StreamKey stream;
  c10::Symbol operation;
  int64_t tick = ticks++;
  int64_t site = -1;

  void touch(const Tensor& tensor, bool writes) {
    Accesses* accesses = checks_races ? accesses_of(tensor) : nullptr;
    if (!accesses) return;
    if (site < 0) site = current_site();
    check_access(*accesses, tensor, {stream, tick, site, operation, writes, false, 0, 0, {}});
  }
};

}  // namespace distgpu
