// Reductions over the lanes of a warp, which row kernels and samplers share.
#pragma once

#include "core/array.h"
#include "cuda/primitives.h"

namespace torchext {

TORCHEXT_DEVICE int get_lane_index() { return get_thread_index() & (kWarpSize - 1); }
TORCHEXT_DEVICE int get_warp_index() { return unsigned(get_thread_index()) / kWarpSize; }
TORCHEXT_DEVICE int get_warp_count() { return unsigned(get_block_size()) / kWarpSize; }

// Calls f(lane_mask) for each step of a butterfly over groups of `lane_count` lanes.
template <class F>
TORCHEXT_DEVICE void for_each_lane_mask(int lane_count, F f) {
  TORCHEXT_UNROLL
  for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2) {
    if (lane_mask >= lane_count) break;
    f(lane_mask);
  }
}

// Combines each of `values` over groups of `lane_count` adjacent lanes, a power of two. Every lane
// of a group gets a bitwise equal result.
template <class ComputeType, int N, class Combine>
TORCHEXT_DEVICE void reduce_lanes(Array<ComputeType, N>& values, int lane_count, Combine combine) {
  for_each_lane_mask(lane_count, [&](int lane_mask) {
    TORCHEXT_UNROLL
    for (int i = 0; i < N; ++i) values[i] = combine(values[i], shuffle_xor(values[i], lane_mask));
  });
}

template <class ComputeType, class Combine>
TORCHEXT_DEVICE ComputeType reduce_warp(ComputeType value, Combine combine) {
  Array<ComputeType, 1> values{value};
  reduce_lanes(values, kWarpSize, combine);
  return values[0];
}

}  // namespace torchext
