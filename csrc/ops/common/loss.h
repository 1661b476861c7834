// Binds LossParams: the reduction over rows, and the statistics saved for the backward pass.
#pragma once

#include "ops/common/op_context.h"

namespace torchext {

// A forward pass's outputs. `statistics` has the functor's, and then the reciprocals of a mean's
// two divisors unless the reduction is kNone.
class LossOutputs {
 public:
  // Construct this after every tensor of the input's shape is bound, and before the functor runs.
  template <class Params>
  LossOutputs(OpContext& context, Params& params, int64_t reduction, bool has_z_loss = false,
              bool saves_statistics = true)
      : LossOutputs(context, params, params.get_statistics(), Reduction(reduction), has_z_loss,
                    saves_statistics) {}

  // Call this after the functor has run. Returns the loss and the statistics.
  std::tuple<Tensor, OptionalTensor> reduce();

 private:
  LossOutputs(OpContext& context, LossParams& params, const StatisticList& refs,
              Reduction reduction, bool has_z_loss, bool saves_statistics);

  OpContext& context_;
  Tensor loss_;
  OptionalTensor statistics_;
  std::optional<PendingReduction> pending_;
};

// `refs` is params.get_statistics(). Call this after every input of the input's shape is bound.
void bind_loss_backward(OpContext& context, LossParams& params, const StatisticList& refs,
                        const Tensor& statistics, const Tensor& grad_output, int64_t reduction);

}  // namespace torchext
