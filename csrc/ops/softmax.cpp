// The operators of softmax, log_softmax, softmin and filtered_softmax.
#include "math/softmax_grad_temperature.h"
#include "ops/common/masking.h"

namespace torchext {
namespace {

enum class SoftmaxMode { kSoftmax, kLogSoftmax, kSoftmin };

template <template <bool> class Op, class Params>
void dispatch_mode(OpContext& context, Params& params, SoftmaxMode mode) {
  if (params.class_count == 0) return;  // There may be 2**40 such rows, and none has a result.
  params.is_softmin = mode == SoftmaxMode::kSoftmin;
  mode == SoftmaxMode::kLogSoftmax ? context.run_as<Op<true>>(params)
                                   : context.run_as<Op<false>>(params);
}

void bind_softmax_inputs(OpContext& context, SoftmaxInputParams& params,
                         const OptionalTensor& temperature_tensor, const OptionalTensor& mask,
                         const OptionalTensor& lengths, const OptionalTensor& threshold,
                         const OptionalTensor& tie_end_index, const OptionalTensor& bias,
                         double temperature, double softcap) {
  params.softcap = Softcap::make(softcap);
  if (bias) {
    const TensorArg values(*bias, "bias");
    values.check_floating();
    context.bind_broadcast(params.bias, values);
  }
  context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
  bind_class_mask(context, params.class_mask, mask, lengths);
  bind_threshold(context, params.threshold, threshold, tie_end_index);
}

Tensor softmax(const Tensor& input, const OptionalTensor& temperature_tensor,
               const OptionalTensor& mask, const OptionalTensor& lengths,
               const OptionalTensor& threshold, const OptionalTensor& tie_end_index,
               const OptionalTensor& bias, std::optional<ScalarType> dtype, int64_t dim,
               int64_t mode, double temperature, double softcap) {
  SoftmaxParams params;
  OpContext context(params, input, "input", dim);
  bind_softmax_inputs(context, params, temperature_tensor, mask, lengths, threshold, tie_end_index,
                      bias, temperature, softcap);
  Tensor output = context.allocate_like(params.output, context.get_input(), to_dtype(dtype));
  dispatch_mode<Softmax>(context, params, SoftmaxMode(mode));
  return output;
}

// Returns the gradient of the input and that of the expanded bias, each if it has a dtype.
std::tuple<OptionalTensor, OptionalTensor> softmax_backward(
    const Tensor& grad_output, const Tensor& output, const OptionalTensor& temperature_tensor,
    const OptionalTensor& mask, const OptionalTensor& lengths, const OptionalTensor& input,
    std::optional<ScalarType> input_dtype, std::optional<ScalarType> bias_dtype, int64_t dim,
    int64_t mode, double temperature, double softcap) {
  SoftmaxBackwardParams params;
  OpContext context(params, output, "output", dim);
  context.bind_input_shaped(params.grad_output, {grad_output, "grad_output"});
  context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
  bind_class_mask(context, params.class_mask, mask, lengths);
  if (softcap != 0 && input_dtype) {
    TORCHEXT_CHECK_ARG(input.has_value());
    params.softcap = Softcap::make(softcap);
    context.bind_input_shaped(params.logits, {*input, "input"});
  }
  OptionalTensor grad_input, grad_bias;
  if (input_dtype)
    grad_input =
        context.allocate_like(params.grad_input, context.get_input(), to_dtype(input_dtype));
  if (bias_dtype)
    grad_bias = context.allocate_like(params.grad_bias, context.get_input(), to_dtype(bias_dtype));
  dispatch_mode<SoftmaxBackward>(context, params, SoftmaxMode(mode));
  return {std::move(grad_input), std::move(grad_bias)};
}

// Returns a gradient for each row.
Tensor softmax_grad_temperature(const Tensor& grad_output, const Tensor& input,
                                const OptionalTensor& temperature_tensor,
                                const OptionalTensor& mask, const OptionalTensor& lengths,
                                const OptionalTensor& threshold,
                                const OptionalTensor& tie_end_index, const OptionalTensor& bias,
                                std::optional<ScalarType> /*dtype*/, int64_t dim, int64_t mode,
                                double temperature, double softcap) {
  SoftmaxGradTemperature op;
  OpContext context(op, input, "input", dim);
  context.bind_input_shaped(op.grad_output, {grad_output, "grad_output"});
  bind_softmax_inputs(context, op, temperature_tensor, mask, lengths, threshold, tie_end_index,
                      bias, temperature, softcap);
  op.is_softmin = SoftmaxMode(mode) == SoftmaxMode::kSoftmin;
  op.is_log = SoftmaxMode(mode) == SoftmaxMode::kLogSoftmax;
  Tensor grad_temperature = context.allocate_per_row(op.grad_temperature);
  context.run(op);
  return grad_temperature;
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(softmax) TORCHEXT_KERNEL(softmax_backward)
                      TORCHEXT_KERNEL(softmax_grad_temperature));

}  // namespace
}  // namespace torchext
