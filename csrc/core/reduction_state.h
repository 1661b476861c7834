// A functor's State as arrays, in which form a backend merges the states of tiles or threads: it
// takes the maxima of all, and then adds the sums of each, rescaled to those maxima.
#pragma once

#include <bit>

#include "core/row_op.h"

namespace torchext {

template <class Vector, int kMaxCountValue, int kSumCountValue, bool kHasArgmax = false>
struct ReductionState {
  static constexpr int kMaxCount = kMaxCountValue, kSumCount = kSumCountValue;

  Array<Vector, kMaxCount> maxima;
  Array<Vector, kSumCount> sums;

  // The maxima are finite, so that `x - row_max` is -inf, not NaN, at x = -inf.
  TORCHEXT_INLINE static ReductionState make_identity() {
    return {Array<Vector, kMaxCount>::make_filled(Vector(Limits<Vector>::lowest())),
            Array<Vector, kSumCount>::make_filled(Vector(0))};
  }

  TORCHEXT_INLINE void update_running_max(Array<Vector, kMaxCount> other) {
    if constexpr (kHasArgmax) {
      const Vector lowest = Vector(Limits<Vector>::lowest());
      maxima[1] = select(maxima[0] < other[0], lowest, maxima[1]);
      other[1] = select(other[0] < maxima[0], lowest, other[1]);
    }
    for (int i = 0; i < kMaxCount; ++i) maxima[i] = maximum(maxima[i], other[i]);
  }
};

template <class Op>
inline constexpr int kSumCountOf = int(sizeof(StateOf<Op, float>) / sizeof(float)) - Op::kMaxCount;

template <class Op, class Vector>
using ReductionStateOf = ReductionState<Vector, Op::kMaxCount, kSumCountOf<Op>, Op::kHasArgmax>;

template <class Op, class Vector>
TORCHEXT_INLINE ReductionStateOf<Op, Vector> to_arrays(const StateOf<Op, Vector>& state) {
  const auto fields = std::bit_cast<Array<Vector, Op::kMaxCount + kSumCountOf<Op>>>(state);
  ReductionStateOf<Op, Vector> arrays{};
  for (int i = 0; i < Op::kMaxCount; ++i) arrays.maxima[i] = fields[i];
  for (int i = 0; i < kSumCountOf<Op>; ++i) arrays.sums[i] = fields[Op::kMaxCount + i];
  return arrays;
}

template <class Op, class Vector>
TORCHEXT_INLINE StateOf<Op, Vector> to_fields(const ReductionStateOf<Op, Vector>& state) {
  return
      [&]<int... I, int... J>(std::integer_sequence<int, I...>, std::integer_sequence<int, J...>) {
        return StateOf<Op, Vector>{state.maxima[I]..., state.sums[J]...};
      }(std::make_integer_sequence<int, Op::kMaxCount>{},
        std::make_integer_sequence<int, kSumCountOf<Op>>{});
}

// The sums of `partial_state`, relative to the maxima of `merged_state`.
template <class Op, class Vector, int kMaxCount, int kSumCount>
TORCHEXT_INLINE Array<Vector, kSumCount> rescale_sums(
    const Op& op, const RowOf<Op, Vector>& row,
    const ReductionState<Vector, kMaxCount, kSumCount, Op::kHasArgmax>& partial_state,
    const ReductionState<Vector, kMaxCount, kSumCount, Op::kHasArgmax>& merged_state) {
  if constexpr (kMaxCount == 0) {
    return partial_state.sums;
  } else {
    auto state = to_fields<Op, Vector>(partial_state);
    op.rescale_state(row, state, to_fields<Op, Vector>(merged_state));
    return to_arrays<Op, Vector>(state).sums;
  }
}

}  // namespace torchext
