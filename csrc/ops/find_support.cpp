// The find_support operator.
#include "math/find_support.h"

#include "ops/common/op_context.h"

namespace torchext {
namespace {

// Returns the outputs of FindSupport. Only the shape of `logits` is used, whose classes are last.
std::tuple<Tensor, Tensor, Tensor, Tensor> find_support(const Tensor& logits, const Tensor& support,
                                                        const Tensor& index, int64_t ignore_index) {
  FindSupport op;
  OpContext context(op, logits, "logits", -1);
  context.bind_labels(op, {index, "index"}, ignore_index, /*allow_multiple_indices=*/true);
  const TensorArg entries(support, "support");
  TORCHEXT_CHECK_ARG(!is_floating(entries.dtype) && entries.dtype != Dtype::kBool);
  TORCHEXT_CHECK_ARG(entries.get_rank() == std::max(context.get_input().get_rank(), 1));
  op.support_size = entries.sizes.back();
  TORCHEXT_CHECK_ARG(op.support_size <= INT32_MAX);
  context.bind_per_label(op.support, entries, op.support_size);
  const int64_t width = std::max<int64_t>(op.support_size, 1);
  std::tuple outputs{context.allocate_per_row(op.classes, Dtype::kInt64, width),
                     context.allocate_per_row(op.is_padding, Dtype::kBool, width),
                     context.allocate_per_row(op.positions, Dtype::kInt64, op.label_count),
                     context.allocate_per_row(op.is_excluded, Dtype::kBool, op.label_count)};
  context.retain(context.allocate_per_row(op.slots, Dtype::kUInt32, op.get_max_slot_count()));
  context.launch([&] { for_each_row(op, width + op.label_count, context); });
  return outputs;
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(find_support));

}  // namespace
}  // namespace torchext
