// Selection among a few classes, with a row in each lane. It has no branch that depends on a logit
// and no horizontal reduction, which are most of a short row's time in the other kernels.
#pragma once

#include "cpu/parallel.h"
#include "cpu/row/batch_order.h"
#include "cpu/row/staging.h"
#include "math/common/softcap.h"

namespace torchext {

// One wide vector of rows, which are consecutive along the first row dimension.
template <class ComputeType>
class ShortRows {
 public:
  using Vector = WideVec<ComputeType>;
  static constexpr int kLaneCount = Vector::kLaneCount;

  // A value for each class and row.
  struct Tile {
    alignas(Vector) ComputeType at[kStagedClassCount][kLaneCount];

    TORCHEXT_INLINE Vector load(int index) const { return Vector::load(at[index]); }
  };

  // Each row's logit and its class.
  struct Selection {
    Vector value, index;
  };

  ShortRows(const RowLayout& layout, RowCoordinates first)
      : layout_(layout),
        first_(first),
        size_(std::min<int64_t>(kLaneCount, layout.sizes[0] - first.at[0])) {}

  int get_size() const { return size_; }
  // A bit for each row.
  uint64_t get_lanes() const { return ~uint64_t{0} >> (64 - size_); }

  RowCoordinates get_coordinates(int lane) const {
    RowCoordinates row = first_;
    row.at[0] += lane;
    return row;
  }

  StridedSpan get_span(const TensorRef& operand, int64_t index = 0) const {
    return {operand.get_offset(first_, index), operand.row_strides[0], size_};
  }

  // Loads the classes from first_class on that fit in a tile.
  void load(Softcap softcap, int64_t first_class = 0) {
    const TensorRef& input = layout_.input;
    class_count_ = std::min<int64_t>(kStagedClassCount, layout_.class_count - first_class);
    gather_tile(input, {get_span(input, first_class), input.class_stride, class_count_},
                logits.at[0]);
    for (int c = 0; softcap.is_enabled() && c < class_count_; ++c)
      softcap.apply(logits.load(c)).store(logits.at[c]);
  }

  TORCHEXT_INLINE auto find_nan() const {
    auto is_nan = logits.load(0) != logits.load(0);
    for (int c = 1; c < class_count_; ++c) is_nan = is_nan | (logits.load(c) != logits.load(c));
    return is_nan;
  }

  // Both follow the order of Candidate, and never select a NaN.
  TORCHEXT_INLINE Selection select_first() const {
    return select_best(
        [](const auto& is_better, const Vector&, const Vector&) { return is_better; });
  }

  TORCHEXT_INLINE Selection select_next(const Selection& previous) const {
    return select_best([&](const auto& is_better, const Vector& x, const Vector& index) {
      return is_better &
             ((x < previous.value) | ((x == previous.value) & (index > previous.index)));
    });
  }

  Tile logits;

 private:
  template <class F>
  TORCHEXT_INLINE Selection select_best(F restrict_mask) const {
    Selection best{-infinity<Vector>(), Vector(0)};
    Vector index(class_count_);
    for (int c = class_count_ - 1; c >= 0; --c) {
      const Vector x = logits.load(c);
      index = index - Vector(1);
      const auto is_better = restrict_mask(x >= best.value, x, index);
      best = {select(is_better, x, best.value), select(is_better, index, best.index)};
    }
    return best;
  }

  const RowLayout& layout_;
  RowCoordinates first_;
  int size_, class_count_ = 0;
};

// Calls f(ShortRows) in parallel, until it has had every row.
template <class F>
void for_each_short_rows(const RowLayout& layout, int64_t row_cost, F f) {
  dispatch_compute_dtype(layout, [&]<class ComputeType>(ComputeType) {
    constexpr int kLaneCount = ShortRows<ComputeType>::kLaneCount;
    const BatchOrder order(layout, kLaneCount);
    parallel_for(order.get_batch_count(), kLaneCount * row_cost, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      RowCoordinates first = order.get_first_row(begin);
      for (int64_t i = begin; i < end; ++i, order.advance(first)) {
        ShortRows<ComputeType> rows(layout, first);
        f(rows);
      }
    });
  });
}

// Whether all rows read the same element of `operand`.
inline bool is_uniform(const TensorRef& operand) {
  return std::ranges::count(operand.row_strides, 0) == kMaxRowDims;
}

}  // namespace torchext
