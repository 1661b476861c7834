// Enumerates batches, whose rows are consecutive along the first row dimension.
#pragma once

#include "core/row_layout.h"

namespace torchext {

// Of the first two dimensions, that with the smaller stride varies fastest, so that batches which
// share cache lines follow each other.
class BatchOrder {
 public:
  BatchOrder(const RowLayout& layout, int64_t batch_size)
      : layout_(layout), steps_{batch_size, 1, 1, 1} {
    if (layout.sizes[1] > 1 && layout.input.row_strides[1] < layout.input.row_strides[0])
      std::swap(dims_[0], dims_[1]);
  }

  int64_t get_batch_count() const {
    return get_step_count(0) * layout_.sizes[1] * layout_.sizes[2] * layout_.sizes[3];
  }

  RowCoordinates get_first_row(int64_t batch_index) const {
    RowCoordinates row{{}, layout_.sizes[1] > 1};
    for (int i = 0; batch_index > 0; batch_index /= get_step_count(dims_[i++]))
      row.at[dims_[i]] = batch_index % get_step_count(dims_[i]) * steps_[dims_[i]];
    return row;
  }

  // Moves a batch's first row to that of the next batch.
  void advance(RowCoordinates& row) const {
    for (const int d : dims_) {
      if ((row.at[d] += steps_[d]) < layout_.sizes[d]) return;
      row.at[d] = 0;
    }
  }

 private:
  int64_t get_step_count(int d) const { return ceil_div(layout_.sizes[d], steps_[d]); }

  const RowLayout& layout_;
  int64_t steps_[kMaxRowDims];
  int dims_[kMaxRowDims] = {0, 1, 2, 3};  // The fastest first.
};

}  // namespace torchext
