// The mean or sum of a few rows' losses, computed by the warp that finishes last, which saves a
// launch. The order of the additions does not depend on which warp that is.
#pragma once

#include "cuda/row/thread_group.h"
#include "math/common/loss_reduction.h"

namespace torchext {

class FusedReduction {
 public:
  FusedReduction() = default;

  // Takes over the context's pending reduction, if it is small and has only the rows of `layout`.
  FusedReduction(const RowLayout& layout, DeviceContext& context) {
    PendingReduction* pending = context.pending_reduction;
    const int64_t row_count = layout.get_row_count();
    if (!pending || pending->op.class_count != row_count ||
        row_count > std::min<int64_t>(tuning.max_fused_mean_row_count, kCountMask))
      return;
    pending->is_done = true;
    const LossReduction& op = pending->op;
    reduction_ = op.reduction;
    row_count_ = int(row_count);
    counter_ = pending->counter;
    inputs_ = {op.input.get_pointer<float>(0), op.divisor_term.get_pointer<float>(0),
               op.z_loss_term.get_pointer<float>(0), op.z_loss_weight.get_pointer<float>(0)};
    outputs_ = {op.loss.get_pointer<float>(0), op.inverse_total_weight.get_pointer<float>(0),
                op.inverse_z_loss_weight.get_pointer<float>(0)};
  }

  // The counter is uninitialized memory, since clearing it would be a launch too. It counts once
  // its upper bits hold kTag, and only the first exchange can succeed. Call this before `finish`.
  TORCHEXT_DEVICE void start(bool is_writer) const {
    if (!counter_ || !is_writer) return;
    const uint64_t word = atomic_add(counter_, 0);
    if ((word & ~kCountMask) != kTag) compare_and_swap(counter_, word, kTag);
  }

  // Every thread calls this. `is_writer` says that it has stored a row's loss.
  TORCHEXT_DEVICE void finish(bool is_writer) const {
    if (!counter_) return;
    bool is_last = false;
    if (is_writer) {
      fence_device();  // The loss is visible before it is counted.
      is_last = atomic_add(counter_, 1) == kTag + row_count_ - 1;
      if (is_last) fence_device();
    }
    if (!ballot(is_last)) return;
    sync_warp();                 // Extends the last writer's fence to the other lanes.
    if (is_last) *counter_ = 0;  // A CUDA graph uses the same memory again.

    CompensatedSum<Array<float, kSumCount>> lane_sums{};
    TORCHEXT_UNROLL_BY(4)
    for (int row = get_lane_index(); row < row_count_; row += kWarpSize) {
      Array<float, kSumCount> terms;
      for (int i = 0; i < kSumCount; ++i) terms[i] = inputs_[i] ? inputs_[i][row] : 0;
      lane_sums.add(terms);
    }
    ReductionStateOf<LossReduction, float> state{{}, lane_sums.get_total()};
    reduce_lanes(state.sums, kWarpSize, [](float a, float b) { return a + b; });
    if (!is_last) return;
    const auto reduced =
        ReducedLoss<float>::make(reduction_, to_fields<LossReduction, float>(state));
    *outputs_.loss = reduced.loss;
    *outputs_.inverse_total_weight = reduced.inverse_total_weight;
    *outputs_.inverse_z_loss_weight = reduced.inverse_z_loss_weight;
  }

 private:
  static constexpr uint64_t kCountMask = 0xfff;
  // As floats of any width, these bits begin with a NaN that no arithmetic produces.
  static constexpr uint64_t kTag = 0xfff6'c3a5'ffd9'b000;
  static constexpr int kSumCount = kSumCountOf<LossReduction>;

  Reduction reduction_{};
  int row_count_ = 0;
  uint64_t* counter_ = nullptr;
  Array<const float*, kSumCount> inputs_{};  // In the order of LossSums.
  ReducedLoss<float*> outputs_{};
};

}  // namespace torchext
