// The operators of top_k_kl_div.
#include "math/top_k_kl_div.h"

#include "ops/common/loss.h"

namespace torchext {
namespace {

// _TopKArguments in torchext/_ops/top_k_kl_div.py.
struct TopKKlRecord {
  TensorField log_probs, target_log_probs;
  OptionalTensorField row_mask;
  int64_t dim, reduction;
  bool is_reversed;

  auto tie_fields() const {
    return std::tie(log_probs, target_log_probs, row_mask, dim, reduction, is_reversed);
  }

  void bind(OpContext& context, TopKKlParams& params) const {
    TORCHEXT_CHECK_ARG(context.get_input().get_rank() > 0);
    context.bind_input_shaped(params.target, {target_log_probs, "target_log_probs"});
    context.bind_row_mask(params, row_mask);
    params.is_reversed = is_reversed;
  }
};

std::tuple<Tensor, OptionalTensor> top_k_kl_div(const TopKKlRecord& record) {
  TopKKlDiv op;
  OpContext context(op, record.log_probs, "log_probs", record.dim);
  record.bind(context, op);
  LossOutputs outputs(context, op, record.reduction);
  context.run(op);
  return outputs.reduce();
}

std::tuple<OptionalTensor, OptionalTensor> top_k_kl_div_backward(const TopKKlRecord& record,
                                                                 const Tensor& saved_statistics,
                                                                 const Tensor& grad_output,
                                                                 const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  TopKKlDivBackward op;
  OpContext context(op, record.log_probs, "log_probs", record.dim);
  record.bind(context, op);
  bind_loss_backward(context, op, op.get_statistics(), saved_statistics, grad_output,
                     record.reduction);
  OptionalTensor grad_input, grad_target;
  if (output_mask[0]) grad_input = context.allocate_like(op.grad_input, context.get_input());
  if (output_mask[1])
    grad_target =
        context.allocate_like(op.grad_target, {record.target_log_probs, "target_log_probs"});
  context.run(op);
  return {std::move(grad_input), std::move(grad_target)};
}

TORCHEXT_REGISTER(TORCHEXT_RECORD_KERNEL(top_k_kl_div)
                      TORCHEXT_RECORD_KERNEL(top_k_kl_div_backward));

}  // namespace
}  // namespace torchext
