// The reduce_targets operator.
#include "math/reduce_targets.h"

#include "ops/common/loss.h"

namespace torchext {
namespace {

// Raises for invalid per-row data. Returns the reciprocals of a mean's divisors: of the targets'
// total weight, and of the number of valid rows. Only the shape and dtype of `input` are used.
Tensor reduce_targets(const Tensor& input, const OptionalTensor& target,
                      const OptionalTensor& temperature_tensor, const OptionalTensor& weight,
                      const OptionalTensor& row_mask, const OptionalTensor& lengths, int64_t dim,
                      int64_t ignore_index) {
  TORCHEXT_CHECK_ARG(target || !weight);
  ReduceTargets op;
  OpContext context(op, input, "input", dim);
  if (target)
    context.bind_labels(op, {*target, "target"}, ignore_index, /*allow_multiple_indices=*/true);
  context.bind_per_row_float(op.temperature, temperature_tensor, "temperature", 1);
  context.bind_class_vector(op.weight, weight, "weight");
  context.bind_row_mask(op, row_mask);
  context.bind_per_row_integer(op.lengths, lengths, "lengths");
  LossOutputs outputs(context, op, int64_t(Reduction::kMean), /*has_z_loss=*/true);
  context.launch([&] { for_each_row(op, 1 + op.label_count, context); });
  return *std::get<1>(outputs.reduce());
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(reduce_targets));

}  // namespace
}  // namespace torchext
