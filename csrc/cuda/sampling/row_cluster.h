// The blocks that sample one row, and their collective operations. Every thread of the cluster
// makes the same calls and gets the same results. Each call takes one barrier.
#pragma once

#include "cuda/launch.h"

namespace torchext {

inline constexpr int kMaxSamplerBlockSize = 512;

template <class ComputeType>
TORCHEXT_DEVICE ComputeType max_propagate_nan(ComputeType a, ComputeType b) {
  return a > b || a != a ? a : b;
}

template <class ComputeType>
struct Range {
  ComputeType low = infinity<ComputeType>(), high = -infinity<ComputeType>();

  TORCHEXT_DEVICE void include(Range other) {
    low = minimum(low, other.low);
    high = max_propagate_nan(high, other.high);
  }
};

struct Prefix {
  uint64_t exclusive, total;
};

TORCHEXT_DEVICE uint64_t sum_lanes(uint64_t value) {
  return reduce_warp(value, [](uint64_t a, uint64_t b) { return a + b; });
}

class RowCluster {
  static constexpr int kSlotCount = kMaxClusterSize * kMaxSamplerBlockSize / kWarpSize;

  union Slot {
    uint64_t sum;
    float float_range[2];
    double double_range[2];
  };

 public:
  // A slot for each warp. Calls alternate between two sets, so a set is written again only after a
  // barrier that follows its last read.
  struct Shared {
    Slot slots[2][kSlotCount];
    Slot block_slots[kMaxSamplerBlockSize / kWarpSize];
  };

  TORCHEXT_DEVICE RowCluster(int size, Shared& shared)
      : size_(size), block_rank_(get_block_index() & (size - 1)), shared_(shared) {
    if (size > 1) arrive_cluster_relaxed();
  }

  // Call this once, before anything below.
  TORCHEXT_DEVICE void wait_until_started() const {
    if (size_ > 1) wait_cluster();
  }

  TORCHEXT_DEVICE int get_size() const { return size_; }
  TORCHEXT_DEVICE int get_thread_rank() const {
    return block_rank_ * get_block_size() + get_thread_index();
  }

  template <class T>
  TORCHEXT_DEVICE T* map(T* address, int block_rank) const {
    return size_ > 1 ? map_to_block(address, int(prevent_hoisting(block_rank))) : address;
  }

  TORCHEXT_DEVICE void sync(bool is_block_only = false) const {
    if (size_ == 1 || is_block_only) return sync_block();
    arrive_cluster();
    wait_cluster();
  }

  template <class ComputeType>
  TORCHEXT_DEVICE Range<ComputeType> reduce(Range<ComputeType> range) {
    const auto get_bounds = [](auto& slot) -> auto& {
      if constexpr (sizeof(ComputeType) == 4) {
        return slot.float_range;
      } else {
        return slot.double_range;
      }
    };
    range = reduce_in_warp(range);
    Slot slot;
    get_bounds(slot)[0] = range.low, get_bounds(slot)[1] = range.high;
    const Slot* slots = all_gather(slot, false);
    range = {};
    TORCHEXT_UNROLL_BY(1)
    for (int i = get_lane_index(); i < size_ * get_warp_count(); i += kWarpSize)
      range.include({get_bounds(slots[i])[0], get_bounds(slots[i])[1]});
    return reduce_in_warp(range);
  }

  // In the order of thread ranks. Another barrier must separate two block-only scans.
  TORCHEXT_DEVICE Prefix scan(uint64_t value, bool is_block_only = false) {
    uint64_t inclusive = value;
    TORCHEXT_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t earlier =
          shuffle_index(inclusive, (get_lane_index() - distance) & (kWarpSize - 1));
      if (get_lane_index() >= distance) inclusive += earlier;
    }
    const Slot* slots = all_gather({shuffle_index(inclusive, kWarpSize - 1)}, is_block_only);
    const int own_slot = (is_block_only ? 0 : block_rank_ * get_warp_count()) + get_warp_index();
    uint64_t before = 0, total = 0;
    TORCHEXT_UNROLL_BY(1)
    for (int i = get_lane_index(); i < (is_block_only ? 1 : size_) * get_warp_count();
         i += kWarpSize) {
      total += slots[i].sum;
      if (i < own_slot) before += slots[i].sum;
    }
    return {sum_lanes(before) + inclusive - value, sum_lanes(total)};
  }

 private:
  template <class ComputeType>
  TORCHEXT_DEVICE static Range<ComputeType> reduce_in_warp(Range<ComputeType> range) {
    return {reduce_warp(range.low, [](ComputeType a, ComputeType b) { return minimum(a, b); }),
            reduce_warp(range.high,
                        [](ComputeType a, ComputeType b) { return max_propagate_nan(a, b); })};
  }

  TORCHEXT_DEVICE const Slot* all_gather(const Slot& slot, bool is_block_only) {
    Slot* slots = is_block_only ? shared_.block_slots : shared_.slots[parity_ ^= 1];
    if (is_block_only) {
      if (get_lane_index() == 0) slots[get_warp_index()] = slot;
    } else if (get_lane_index() < size_) {
      *map(slots + block_rank_ * get_warp_count() + get_warp_index(), get_lane_index()) = slot;
    }
    sync(is_block_only);
    return slots;
  }

  int size_, block_rank_, parity_ = 0;
  Shared& shared_;
};

}  // namespace torchext
