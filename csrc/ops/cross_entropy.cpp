// The cross_entropy and softmax_with_cross_entropy operators.
#include "math/cross_entropy_statistics.h"
#include "ops/common/cross_entropy_record.h"
#include "ops/common/loss.h"
#include "ops/common/mean_logit.h"

namespace torchext {
namespace {

// Returns a vector of every row's argmax, then every logsumexp, then every entropy.
template <class Params>
Tensor allocate_row_statistics(OpContext& context, WithRowStatistics<Params>& op) {
  TORCHEXT_CHECK_ARG(op.class_count <= kMaxArgmaxClassCount);
  return context.allocate_statistics({&op.argmax, &op.logsumexp, &op.entropy});
}

std::tuple<Tensor, OptionalTensor, OptionalTensor> cross_entropy(const CrossEntropyRecord& record,
                                                                 const Tensor& input,
                                                                 bool needs_saved_statistics) {
  CrossEntropyWithStatistics op;
  OpContext context(op, input, "input", record.dim);
  record.bind(context, op);
  LossOutputs outputs(context, op, record.reduction, op.z_loss != 0, needs_saved_statistics);
  OptionalTensor row_statistics;
  if (record.return_statistics) row_statistics = allocate_row_statistics(context, op);
  record.return_statistics ? context.run(op) : context.run<CrossEntropy>(op);
  auto [loss, saved_statistics] = outputs.reduce();
  return {std::move(loss), std::move(row_statistics), std::move(saved_statistics)};
}

std::tuple<Tensor, Tensor, OptionalTensor> softmax_with_cross_entropy(
    const CrossEntropyRecord& record, const Tensor& input, std::optional<ScalarType> dtype) {
  SoftmaxWithCrossEntropy op;
  OpContext context(op, input, "input", record.dim);
  record.bind(context, op);
  const Tensor softmax = context.allocate_like(op.softmax, context.get_input(), to_dtype(dtype));
  LossOutputs outputs(context, op, record.reduction, op.z_loss != 0);
  context.run(op);
  const auto [loss, saved_statistics] = outputs.reduce();
  return {loss, softmax, saved_statistics};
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
    OpContext& context, CrossEntropyBackwardParams& params, const CrossEntropyRecord& record,
    const Tensor& saved_statistics, const Tensor& grad_output, const OptionalTensor& grad_softmax,
    bool needs_grad_target, bool needs_grad_temperature) {
  if (grad_softmax)
    context.bind_input_shaped(params.grad_softmax, TensorArg(*grad_softmax, "grad_softmax"));
  bind_loss_backward(context, params, params.get_statistics(), saved_statistics, grad_output,
                     record.reduction);
  OptionalTensor grad_target, grad_temperature;
  if (needs_grad_target)
    grad_target = context.allocate_like(params.grad_target, TensorArg(record.target, "target"));
  if (needs_grad_temperature)
    grad_temperature = allocate_grad_temperature(context, params, grad_softmax.has_value());
  grad_softmax ? context.run_as<SoftmaxWithCrossEntropyBackward>(params)
               : context.run_as<CrossEntropyBackward>(params);
  return {std::move(grad_target), std::move(grad_temperature)};
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> cross_entropy_backward(
    const CrossEntropyRecord& record, const Tensor& input, const Tensor& saved_statistics,
    const Tensor& grad_output, const OptionalTensor& grad_softmax, const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 3);
  CrossEntropyBackwardParams params;
  OpContext context(params, input, "input", record.dim);
  record.bind(context, params);
  OptionalTensor grad_input;
  if (output_mask[0]) grad_input = context.allocate_like(params.grad_input, context.get_input());
  return std::tuple_cat(std::tuple(std::move(grad_input)),
                        run_backward(context, params, record, saved_statistics, grad_output,
                                     grad_softmax, output_mask[1], output_mask[2]));
}

// Overwrites the input with its gradient, and returns those of the soft labels and the temperature.
// An unneeded one has 0 elements: PyTorch cannot functionalize an in-place operator that returns
// None.
std::tuple<Tensor, Tensor> cross_entropy_backward_(
    const CrossEntropyRecord& record, const Tensor& input, const Tensor& saved_statistics,
    const Tensor& grad_output, const OptionalTensor& grad_softmax, const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  make_writable(input);
  CrossEntropyBackwardParams params;
  OpContext context(params, input, "input", record.dim);
  record.bind(context, params);
  context.bind_input_shaped(params.grad_input, context.get_input());
  const auto [grad_target, grad_temperature] =
      run_backward(context, params, record, saved_statistics, grad_output, grad_softmax,
                   output_mask[0], output_mask[1]);
  const auto get_or_empty = [&](const OptionalTensor& grad) {
    return grad ? *grad : empty(std::array{int64_t{0}}, params.compute_dtype, context.get_input());
  };
  return {get_or_empty(grad_target), get_or_empty(grad_temperature)};
}

// Overwrites the input with its gradient. Returns each row's loss, the row statistics, and the
// gradients of the soft labels and the temperature. `reduction` is not used.
std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> cross_entropy_with_gradient_(
    const CrossEntropyRecord& record, const Tensor& input, const Tensor& grad_output,
    const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  make_writable(input);
  CrossEntropyWithGradient op;
  OpContext context(op, input, "input", record.dim);
  record.bind(context, op);
  context.bind_input_shaped(op.grad_input, context.get_input());
  context.bind_per_row_float(op.grad_output, grad_output, "grad_output");
  OptionalTensor row_statistics, grad_target, grad_temperature;
  if (output_mask[0])
    grad_target = context.allocate_like(op.grad_target, TensorArg(record.target, "target"));
  const Tensor row_loss = context.allocate_per_row(op.row_loss);
  if (record.return_statistics) row_statistics = allocate_row_statistics(context, op);
  if (output_mask[1]) grad_temperature = allocate_grad_temperature(context, op, false);
  context.run(op);
  return {row_loss, row_statistics, grad_target, grad_temperature};
}

TORCHEXT_REGISTER(TORCHEXT_RECORD_KERNEL(cross_entropy)
                      TORCHEXT_RECORD_KERNEL(cross_entropy_with_gradient_)
                          TORCHEXT_RECORD_KERNEL(softmax_with_cross_entropy)
                              TORCHEXT_RECORD_KERNEL(cross_entropy_backward)
                                  TORCHEXT_RECORD_KERNEL(cross_entropy_backward_));

}  // namespace
}  // namespace torchext
