// The recent reads and writes of one allocation.
// Python is asked about the order of two streams only when they touch the same bytes.
#pragma once

#include <map>

#include "streams.h"

namespace distgpu {

// Numbers operations and events in the order in which they are given to their streams.
inline std::atomic<int64_t> ticks{1};
inline std::atomic<bool> checks_races{true};

struct Access {
  StreamKey stream;
  int64_t tick;
  int64_t site;
  c10::Symbol operation;
  bool writes;
  bool freed = false;            // it is to memory that has since been given out again
  uintptr_t start = 0, end = 0;  // the addresses that it spans
  std::vector<int64_t> gaps;     // the item size, sizes and strides, if it skips bytes between

  IValue to_python() const {
    return c10::ivalue::Tuple::create({stream, site, operation.toUnqualString(), writes, freed,
                                       static_cast<int64_t>(start), static_cast<int64_t>(end),
                                       gaps});
  }
};

using Accesses = c10::SmallVector<Access, 2>;
constexpr size_t kRemembered = 256;  // forgetting an access can only hide a race

// For two streams, the last tick of the second that Python said the first follows.
inline auto& known_order = *new std::map<std::pair<StreamKey, StreamKey>, int64_t>;

inline bool is_known_to_follow(StreamKey stream, const Access& earlier) {
  return stream == earlier.stream || earlier.tick <= known_order[{stream, earlier.stream}];
}

// The bytes from a tensor's first element to the end of its last.
inline size_t span_of(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.numel() * tensor.itemsize();
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  }
  return tensor.numel() ? (last + 1) * tensor.itemsize() : 0;
}

// Adds an access, and returns the earlier ones that may race with it.
inline Accesses remember(Accesses& accesses, const Access& next) {
  Lock lock(state_mutex);
  Accesses doubtful;
  auto is_replaced = [&](const Access& earlier) {
    bool overlaps = earlier.start < next.end && next.start < earlier.end;
    if (!overlaps || !(earlier.writes || next.writes || earlier.stream == next.stream))
      return false;
    if (!is_known_to_follow(next.stream, earlier)) doubtful.push_back(earlier);
    // What would race with the earlier access would also race with one that covers it.
    bool same = next.start == earlier.start && next.gaps == earlier.gaps && next.end == earlier.end;
    bool covers = next.gaps.empty() && next.start <= earlier.start && earlier.end <= next.end;
    return (same || covers) && (next.writes || !earlier.writes);
  };
  accesses.erase(std::remove_if(accesses.begin(), accesses.end(), is_replaced), accesses.end());
  if (accesses.size() == kRemembered) accesses.erase(accesses.begin());
  // The host's own access is over before anything else starts.
  if (next.stream != kHost) accesses.push_back(next);
  return doubtful;
}

// Gives a stream an access to a tensor, and tells Python of each earlier one that it races with.
inline void check_access(Accesses& accesses, const Tensor& tensor, Access next) {
  auto base = reinterpret_cast<uintptr_t>(tensor.storage().data());
  next.start = base + tensor.storage_offset() * tensor.itemsize();
  next.end = next.start + span_of(tensor);
  if (next.start == next.end) return;
  if (!tensor.is_non_overlapping_and_dense()) {
    next.gaps.push_back(tensor.itemsize());
    next.gaps.insert(next.gaps.end(), tensor.sizes().begin(), tensor.sizes().end());
    next.gaps.insert(next.gaps.end(), tensor.strides().begin(), tensor.strides().end());
  }
  for (const Access& earlier : remember(accesses, next)) {
    int64_t followed = call_python("last_tick_followed", {next.stream, earlier.stream}).toInt();
    {
      Lock lock(state_mutex);
      known_order[{next.stream, earlier.stream}] = followed;
    }
    if (earlier.tick > followed)
      call_python("race", {earlier.to_python(), next.to_python(), tensor});
  }
}

}  // namespace distgpu
