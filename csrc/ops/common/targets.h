// Binds what a cross-entropy is measured against.
#pragma once

#include "math/common/targets.h"
#include "ops/common/op_context.h"

namespace torchext {

// A floating `target` has soft labels, and any other class indices.
inline void bind_targets(OpContext& context, RowParams& params, Targets& targets,
                         const Tensor& target, const OptionalTensor& weight,
                         const OptionalTensor& row_mask, int64_t ignore_index,
                         double label_smoothing = 0) {
  const TensorArg tensor(target, "target");
  targets.is_soft = is_floating(tensor.dtype);
  targets.on_value = 1 - label_smoothing;
  targets.off_value = label_smoothing / std::max<int64_t>(params.vocab_size, 1);
  if (targets.is_soft) {
    TORCHEXT_CHECK_ARG(ignore_index < 0);
    context.bind_input_shaped(targets.dense, tensor);
  } else {
    context.bind_labels(params, tensor, ignore_index);
    params.separates_label = label_smoothing == 0;
  }
  context.bind_class_vector(targets.weight, weight, "weight");
  context.bind_row_mask(params, row_mask);
}

}  // namespace torchext
