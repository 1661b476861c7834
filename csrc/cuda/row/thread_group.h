// The threads that share a row, and how they merge their states. A merge takes at most one barrier,
// has a fixed order, and gives every thread a bitwise equal result. The whole block must call it.
#pragma once

#include "core/reduction_state.h"
#include "cuda/launch.h"
#include "math/common/compensated_sum.h"

namespace torchext {

// The sums of a map pass merge as a state without maxima.
template <class ComputeType, int N>
using SumState = ReductionState<ComputeType, 0, N>;

// A merge's slots in shared memory: those for states, then those for the sums of a map pass. No
// slot is written twice, so no barrier has to protect an earlier read.
template <class Op, class ComputeType>
struct MergeSlots {
  using MapSums = SumState<ComputeType, Op::kMapSumCount>;

  static constexpr int kSlotBytes =
      sizeof(ReductionStateOf<Op, ComputeType>) + (Op::kMapSumCount ? sizeof(MapSums) : 0);

  ReductionStateOf<Op, ComputeType>* states;
  MapSums* map_sums;

  TORCHEXT_DEVICE MergeSlots(char* shared, int slot_count)
      : states(reinterpret_cast<ReductionStateOf<Op, ComputeType>*>(shared)),
        map_sums(reinterpret_cast<MapSums*>(states + slot_count)) {}
};

// Keeps the first maxima and sums that both types have. Any others are 0.
template <class To, class From>
TORCHEXT_DEVICE To resize(const From& from) {
  To to{};
  for (int i = 0; i < To::kMaxCount && i < From::kMaxCount; ++i) to.maxima[i] = from.maxima[i];
  for (int i = 0; i < To::kSumCount && i < From::kSumCount; ++i) to.sums[i] = from.sums[i];
  return to;
}

// Merges slots[begin], slots[begin + step], ... below `end`, relative to the given maxima.
template <class State, class Rescale>
TORCHEXT_DEVICE auto sum_slots(const State* slots, int begin, int end, int step,
                               const State& merged, Rescale rescale) {
  CompensatedSum<decltype(merged.sums)> sums{};
  TORCHEXT_UNROLL_BY(1)
  for (int i = begin; i < end; i += step) sums.add(rescale(slots[i], merged));
  return sums.get_total();
}

template <class State>
TORCHEXT_DEVICE State find_slot_maxima(const State* slots, int begin, int end, int step) {
  State merged = State::make_identity();
  TORCHEXT_UNROLL_BY(1)
  for (int i = begin; i < end; i += step) merged.update_running_max(slots[i].maxima);
  return merged;
}

template <class State>
TORCHEXT_DEVICE void merge_lane_maxima(State& state, int lane_count) {
  if constexpr (State::kMaxCount > 0) {
    for_each_lane_mask(lane_count, [&](int lane_mask) {
      const auto shuffle = [=](auto value) { return shuffle_xor(value, lane_mask); };
      state.update_running_max(apply_elementwise(shuffle, state.maxima));
    });
  }
}

// Adjacent threads: part of a warp or a warp (a power of two), a block, or a cluster of blocks.
template <class Op, class ComputeType>
class AdjacentGroup {
 public:
  TORCHEXT_DEVICE AdjacentGroup(int size, int rank, int cluster_size, char* shared)
      : size_(size), rank_(rank), cluster_size_(cluster_size), slots_(shared, size / kWarpSize) {
    if (cluster_size > 1) arrive_cluster_relaxed();
  }

  template <class Row>
  TORCHEXT_DEVICE auto merge(const Op& op, const Row& row,
                             const ReductionStateOf<Op, ComputeType>& state) const {
    using State = ReductionStateOf<Op, ComputeType>;
    const auto merge_as = [&]<class Subset>(const Subset& subset) {
      const auto rescale = [&](const Subset& partial, const Subset& merged) {
        const State rescaled{{},
                             rescale_sums(op, row, resize<State>(partial), resize<State>(merged))};
        return resize<Subset>(rescaled).sums;
      };
      return resize<State>(
          merge_states(subset, reinterpret_cast<Subset*>(slots_.states), true, rescale));
    };
    // The compiler keeps the shuffles of a field even if nothing uses their result.
    return op.needs_full_state() ? merge_as(state)
                                 : merge_as(resize<ReductionState<ComputeType, 1, 1>>(state));
  }

  TORCHEXT_DEVICE MapSumsOf<Op, ComputeType> sum(const MapSumsOf<Op, ComputeType>& sums) const {
    const auto get_sums = [](const auto& partial, const auto&) { return partial.sums; };
    return merge_states({{}, sums}, slots_.map_sums, !kHasReducePass<Op>, get_sums).sums;
  }

 private:
  template <class State, class Rescale>
  TORCHEXT_DEVICE State merge_states(State state, State* slots, bool is_first_merge,
                                     Rescale rescale) const {
    const auto add = [](ComputeType a, ComputeType b) { return a + b; };
    auto total = state;
    merge_lane_maxima(total, size_);
    total.sums = rescale(state, total);
    reduce_lanes(total.sums, size_, add);
    if constexpr (Op::kOverwritesLabelLogit) sync_warp();  // Shuffles do not order memory accesses.
    if (size_ <= kWarpSize) return total;

    // Each warp's state goes to every block, so no block reads another's memory, and any may exit
    // after the barrier.
    if (cluster_size_ > 1) {
      if (is_first_merge) wait_cluster();  // Every block has started.
      if (get_lane_index() < cluster_size_)
        *map_to_block(slots + rank_ / kWarpSize, get_lane_index()) = total;
      arrive_cluster();
      wait_cluster();
    } else {
      if (get_lane_index() == 0) slots[rank_ / kWarpSize] = total;
      sync_block();  // Every warp has written before any reads.
    }
    const int slot_count = size_ / kWarpSize;
    total = find_slot_maxima(slots, get_lane_index(), slot_count, kWarpSize);
    merge_lane_maxima(total, kWarpSize);
    total.sums = sum_slots(slots, get_lane_index(), slot_count, kWarpSize, total, rescale);
    reduce_lanes(total.sums, kWarpSize, add);
    return total;
  }

  int size_, rank_, cluster_size_;
  MergeSlots<Op, ComputeType> slots_;
};

// One thread from each of several warps, whose lanes are adjacent rows.
template <class Op, class ComputeType>
class InterleavedGroup {
 public:
  // A block has `row_count` rows, a power of two.
  TORCHEXT_DEVICE InterleavedGroup(int row_count, char* shared)
      : row_count_(row_count), slots_(shared, get_block_size()) {}

  template <class Row>
  TORCHEXT_DEVICE auto merge(const Op& op, const Row& row,
                             const ReductionStateOf<Op, ComputeType>& state) const {
    return merge_states(state, slots_.states, [&](const auto& partial, const auto& merged) {
      return rescale_sums(op, row, partial, merged);
    });
  }

  TORCHEXT_DEVICE MapSumsOf<Op, ComputeType> sum(const MapSumsOf<Op, ComputeType>& sums) const {
    const auto get_sums = [](const auto& partial, const auto&) { return partial.sums; };
    return merge_states({{}, sums}, slots_.map_sums, get_sums).sums;
  }

 private:
  template <class State, class Rescale>
  TORCHEXT_DEVICE State merge_states(State state, State* slots, Rescale rescale) const {
    if (row_count_ == get_block_size()) return state;
    slots[get_thread_index()] = state;
    sync_block();  // Every thread has written before any reads.
    const int begin = get_thread_index() & (row_count_ - 1);
    auto total = find_slot_maxima(slots, begin, get_block_size(), row_count_);
    total.sums = sum_slots(slots, begin, get_block_size(), row_count_, total, rescale);
    return total;
  }

  int row_count_;
  MergeSlots<Op, ComputeType> slots_;
};

}  // namespace torchext
