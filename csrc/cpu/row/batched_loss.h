// The mean or sum of a loss, for which each batch adds up its rows in registers. The batches depend
// on the shape alone, so the order of additions is the same on any number of threads.
#pragma once

#include "core/reduction_state.h"
#include "cpu/simd/vec.h"
#include "math/common/loss_reduction.h"

namespace torchext {

template <class ComputeType>
class BatchedLoss {
 public:
  using Sums = Array<Vec<ComputeType>, kSumCountOf<LossReduction>>;

  // Takes over a pending reduction that has only the rows of `layout`. Its inputs then have one
  // element for each batch, and a single batch needs no second launch.
  BatchedLoss(PendingReduction* pending, const RowLayout& layout, int64_t batch_count) {
    if (!pending || pending->op.class_count != layout.get_row_count()) return;
    pending_ = pending;
    pending->op.class_count = batch_count;
    pending->is_done = batch_count == 1;
  }

  bool is_enabled() const { return pending_; }

  __attribute__((noinline)) void store_batch(int64_t batch_index, const Sums& sums) const {
    const LossReduction& op = pending_->op;
    const auto operands = op.get_tile_operands();
    ReductionStateOf<LossReduction, ComputeType> totals{};
    for (int i = 0; i < kSumCountOf<LossReduction>; ++i) {
      if (!operands.refs[i]->is_present()) continue;
      totals.sums[i] = horizontal_reduce(sums[i], kAdd).v[0];
      *operands.refs[i]->template get_pointer<ComputeType>(batch_index) = totals.sums[i];
    }
    if (!pending_->is_done) return;
    const auto reduced =
        ReducedLoss<ComputeType>::make(op.reduction, to_fields<LossReduction, ComputeType>(totals));
    *op.loss.get_pointer<ComputeType>(0) = reduced.loss;
    *op.inverse_total_weight.get_pointer<ComputeType>(0) = reduced.inverse_total_weight;
    *op.inverse_z_loss_weight.get_pointer<ComputeType>(0) = reduced.inverse_z_loss_weight;
  }

 private:
  PendingReduction* pending_ = nullptr;
};

}  // namespace torchext
