// CUDA's random generator. Its state is a seed and an offset, laid out as in
// ATen/cuda/CUDAGeneratorImpl.cpp, because DTensor edits the offset to make shards differ.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "streams.h"

namespace distgpu {

struct GpuGenerator final : c10::GeneratorImpl {
  static constexpr uint64_t kStep = 4;  // offsets are multiples of this
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };
  std::shared_ptr<State> state;  // shared by the graph-safe methods

  explicit GpuGenerator(DeviceIndex gpu, std::shared_ptr<State> state = std::make_shared<State>())
      : GeneratorImpl(Device(c10::kCUDA, gpu), DispatchKeySet(DispatchKey::CUDA)),
        state(std::move(state)) {}

  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kStep == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  uint64_t get_offset() const override { return state->offset; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    size_t size = bytes.numel();
    TORCH_CHECK(size == sizeof(State) || size == sizeof(State::seed), "RNG state is wrong size");
    State next;
    std::memcpy(static_cast<void*>(&next), bytes.data(), size);
    set_current_seed(next.seed);
    set_offset(next.offset);
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<GpuGenerator>(device().index(), state);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state = static_cast<GpuGenerator&>(*other).state;
  }
  GeneratorImpl* clone_impl() const override {
    return new GpuGenerator(device().index(), std::make_shared<State>(*state));
  }

  // The seed from which the next operator draws on the CPU, whose engine keeps only 32 bits.
  uint32_t advance() {
    Lock lock(mutex_);
    uint64_t mixed = c10::twang_mix64(c10::twang_mix64(state->seed) + state->offset);
    state->offset += kStep;
    return mixed ^ mixed >> 32;
  }
};

inline const at::Generator& default_generator(DeviceIndex gpu) {
  static auto* const generators = new at::Generator[kMostGpus];
  Lock lock(state_mutex);
  if (!generators[gpu].defined()) generators[gpu] = at::make_generator<GpuGenerator>(gpu);
  return generators[gpu];
}

// The CPU generator that stands for an operator's `generator` argument, which may be None.
inline at::Generator host_generator(const IValue& given, DeviceIndex gpu) {
  at::Generator generator = given.isGenerator() ? given.toGenerator() : at::Generator();
  if (!generator.defined()) generator = default_generator(gpu);
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  return at::detail::createCPUGenerator(generator.get<GpuGenerator>()->advance());
}

}  // namespace distgpu
