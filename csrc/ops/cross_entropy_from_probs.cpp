// The cross_entropy_from_probs operator.
#include "math/cross_entropy_from_probs.h"

#include "ops/common/loss.h"
#include "ops/common/targets.h"

namespace torchext {
namespace {

std::tuple<Tensor, OptionalTensor> cross_entropy_from_probs(const Tensor& input,
                                                            const Tensor& target,
                                                            const OptionalTensor& weight,
                                                            const OptionalTensor& row_mask,
                                                            int64_t dim, int64_t ignore_index,
                                                            int64_t reduction, double eps) {
  FromProbsParams params;
  OpContext context(params, input, "input", dim);
  bind_targets(context, params, params.targets, target, weight, row_mask, ignore_index);
  params.eps = eps;
  LossOutputs outputs(context, params, reduction);
  params.targets.is_soft ? context.run_as<FromProbsSoftLabels>(params)
                         : context.run_as<FromProbs>(params);
  return outputs.reduce();
}

std::tuple<OptionalTensor, OptionalTensor> cross_entropy_from_probs_backward(
    const Tensor& saved_statistics, const Tensor& grad_output, const OutputMask& output_mask,
    const Tensor& input, const Tensor& target, const OptionalTensor& weight,
    const OptionalTensor& row_mask, int64_t dim, int64_t ignore_index, int64_t reduction,
    double eps) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  FromProbsBackward op;
  OpContext context(op, input, "input", dim);
  bind_targets(context, op, op.targets, target, weight, row_mask, ignore_index);
  op.eps = eps;
  bind_loss_backward(context, op, op.get_statistics(), saved_statistics, grad_output, reduction);
  OptionalTensor grad_input, grad_target;
  if (output_mask[0]) grad_input = context.allocate_like(op.grad_input, context.get_input());
  if (output_mask[1]) grad_target = context.allocate_like(op.grad_target, {target, "target"});
  context.run(op);
  return {std::move(grad_input), std::move(grad_target)};
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(cross_entropy_from_probs)
                      TORCHEXT_KERNEL(cross_entropy_from_probs_backward));

}  // namespace
}  // namespace torchext
