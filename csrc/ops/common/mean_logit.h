// The pass that centers the temperature's gradient: see WithGradTemperature::get_center.
#pragma once

#include "math/log_prob.h"
#include "ops/common/op_context.h"

namespace torchext {

// Binds mean_logit to a temporary, and fills it with each row's sum(softmax * (x - row_max)), where
// x is `logits`. Call this after every tensor of the input's shape is bound.
inline void bind_mean_logit(OpContext& context, const RowParams& params, const TensorRef& logits,
                            PerRowRef& mean_logit, Softcap softcap = {},
                            const ThresholdMask& threshold = {}) {
  const int64_t bytes = context.get_row_count() * get_element_size(params.compute_dtype);
  context.bind_contiguous(mean_logit, context.allocate(bytes), params.compute_dtype);
  context.launch_rows([&] {
    LogProb op{{{params}, softcap, threshold, /*has_entropy=*/true}};
    op.input = {logits};
    op.mean_logit = mean_logit;
    launch_row_op(op, context);
  });
}

}  // namespace torchext
