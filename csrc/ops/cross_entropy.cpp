// The cross_entropy and softmax_with_cross_entropy operators.
#include "math/cross_entropy_statistics.h"
#include "ops/common/loss.h"
#include "ops/common/loss_options.h"
#include "ops/common/mean_logit.h"

namespace torchext {
namespace {

// Returns a vector of every row's argmax, then every logsumexp, then every entropy.
template <class Params>
Tensor allocate_row_statistics(OpContext& context, WithRowStatistics<Params>& op) {
  TORCHEXT_CHECK_ARG(op.class_count <= kMaxArgmaxClassCount);
  return context.allocate_statistics({&op.argmax, &op.logsumexp, &op.entropy});
}

std::tuple<Tensor, OptionalTensor, OptionalTensor> cross_entropy(
    const LossOptions& options, const Tensor& input, const Tensor& target,
    const OptionalTensor& temperature_tensor, const OptionalTensor& weight,
    const OptionalTensor& row_mask, const OptionalTensor& row_weight, bool return_statistics,
    bool save_statistics, int64_t dim) {
  CrossEntropyWithStatistics op;
  OpContext context(op, input, "input", dim);
  options.bind(context, op, target, temperature_tensor, weight, row_mask, row_weight);
  LossOutputs outputs(context, op, options.reduction, op.z_loss != 0, save_statistics);
  OptionalTensor row_statistics;
  if (return_statistics) row_statistics = allocate_row_statistics(context, op);
  return_statistics ? context.run(op) : context.run<CrossEntropy>(op);
  auto [loss, statistics] = outputs.reduce();
  return {std::move(loss), std::move(row_statistics), std::move(statistics)};
}

std::tuple<Tensor, Tensor, OptionalTensor> softmax_with_cross_entropy(
    const LossOptions& options, const Tensor& input, const Tensor& target,
    const OptionalTensor& temperature_tensor, const OptionalTensor& weight,
    const OptionalTensor& row_mask, const OptionalTensor& row_weight,
    std::optional<ScalarType> dtype, int64_t dim) {
  SoftmaxWithCrossEntropy op;
  OpContext context(op, input, "input", dim);
  options.bind(context, op, target, temperature_tensor, weight, row_mask, row_weight);
  const Tensor softmax = context.allocate_like(op.softmax, context.get_input(), to_dtype(dtype));
  LossOutputs outputs(context, op, options.reduction, op.z_loss != 0);
  context.run(op);
  const auto [loss, statistics] = outputs.reduce();
  return {loss, softmax, statistics};
}

// Call this after every tensor of the input's shape is bound.
Tensor allocate_grad_temperature(OpContext& context, CrossEntropyBackwardParams& params,
                                 bool has_grad_softmax) {
  Tensor grad_temperature = context.allocate_per_row(params.grad_temperature);
  if (params.targets.is_dense() || has_grad_softmax)
    bind_mean_logit(context, params, params.input, params.mean_logit, params.softcap);
  return grad_temperature;
}

// Call this after grad_input is bound. Returns the gradients of the soft labels and the
// temperature.
std::tuple<OptionalTensor, OptionalTensor> run_backward(
    OpContext& context, CrossEntropyBackwardParams& params, int64_t reduction, const Tensor& target,
    const Tensor& statistics, const Tensor& grad_output, const OptionalTensor& grad_softmax,
    bool needs_grad_target, bool needs_grad_temperature) {
  if (grad_softmax)
    context.bind_input_shaped(params.grad_softmax, TensorArg(*grad_softmax, "grad_softmax"));
  bind_loss_backward(context, params, params.get_statistics(), statistics, grad_output, reduction);
  OptionalTensor grad_target, grad_temperature;
  if (needs_grad_target)
    grad_target = context.allocate_like(params.grad_target, TensorArg(target, "target"));
  if (needs_grad_temperature)
    grad_temperature = allocate_grad_temperature(context, params, grad_softmax.has_value());
  grad_softmax ? context.run_as<SoftmaxWithCrossEntropyBackward>(params)
               : context.run_as<CrossEntropyBackward>(params);
  return {std::move(grad_target), std::move(grad_temperature)};
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> cross_entropy_backward(
    const LossOptions& options, const Tensor& input, const Tensor& target,
    const OptionalTensor& temperature_tensor, const OptionalTensor& weight,
    const OptionalTensor& row_mask, const OptionalTensor& row_weight, const Tensor& statistics,
    const Tensor& grad_output, const OptionalTensor& grad_softmax, const OutputMask& output_mask,
    int64_t dim) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 3);
  CrossEntropyBackwardParams params;
  OpContext context(params, input, "input", dim);
  options.bind(context, params, target, temperature_tensor, weight, row_mask, row_weight);
  OptionalTensor grad_input;
  if (output_mask[0]) grad_input = context.allocate_like(params.grad_input, context.get_input());
  return std::tuple_cat(std::tuple(std::move(grad_input)),
                        run_backward(context, params, options.reduction, target, statistics,
                                     grad_output, grad_softmax, output_mask[1], output_mask[2]));
}

// Overwrites the input with its gradient, and returns those of the soft labels and the temperature.
// An unneeded one has 0 elements: PyTorch cannot functionalize an in-place operator that returns
// None.
std::tuple<Tensor, Tensor> cross_entropy_backward_(
    const LossOptions& options, const Tensor& input, const Tensor& target,
    const OptionalTensor& temperature_tensor, const OptionalTensor& weight,
    const OptionalTensor& row_mask, const OptionalTensor& row_weight, const Tensor& statistics,
    const Tensor& grad_output, const OutputMask& output_mask, int64_t dim) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  make_writable(input);
  CrossEntropyBackwardParams params;
  OpContext context(params, input, "input", dim);
  options.bind(context, params, target, temperature_tensor, weight, row_mask, row_weight);
  context.bind_input_shaped(params.grad_input, context.get_input());
  const auto [grad_target, grad_temperature] =
      run_backward(context, params, options.reduction, target, statistics, grad_output, {},
                   output_mask[0], output_mask[1]);
  const auto get_or_empty = [&](const OptionalTensor& grad) {
    return grad ? *grad : empty(std::array{int64_t{0}}, params.compute_dtype, context.get_input());
  };
  return {get_or_empty(grad_target), get_or_empty(grad_temperature)};
}

// Overwrites the input with its gradient. Returns each row's loss, the row statistics, and the
// gradients of the soft labels and the temperature. `reduction` is not used.
std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> cross_entropy_with_gradient_(
    const LossOptions& options, const Tensor& input, const Tensor& target,
    const OptionalTensor& temperature_tensor, const OptionalTensor& weight,
    const OptionalTensor& row_mask, const OptionalTensor& row_weight, const Tensor& grad_output,
    bool return_statistics, const OutputMask& output_mask, int64_t dim) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  make_writable(input);
  CrossEntropyWithGradient op;
  OpContext context(op, input, "input", dim);
  options.bind(context, op, target, temperature_tensor, weight, row_mask, row_weight);
  context.bind_input_shaped(op.grad_input, context.get_input());
  context.bind_per_row_float(op.grad_output, grad_output, "grad_output");
  OptionalTensor row_statistics, grad_target, grad_temperature;
  if (output_mask[0])
    grad_target = context.allocate_like(op.grad_target, TensorArg(target, "target"));
  const Tensor row_loss = context.allocate_per_row(op.row_loss);
  if (return_statistics) row_statistics = allocate_row_statistics(context, op);
  if (output_mask[1]) grad_temperature = allocate_grad_temperature(context, op, false);
  context.run(op);
  return {row_loss, row_statistics, grad_target, grad_temperature};
}

TORCHEXT_REGISTER(TORCHEXT_LOSS_KERNEL(cross_entropy)
                      TORCHEXT_LOSS_KERNEL(cross_entropy_with_gradient_)
                          TORCHEXT_LOSS_KERNEL(softmax_with_cross_entropy)
                              TORCHEXT_LOSS_KERNEL(cross_entropy_backward)
                                  TORCHEXT_LOSS_KERNEL(cross_entropy_backward_));

}  // namespace
}  // namespace torchext
