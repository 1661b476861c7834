// The operators of softmax_kl_div and softmax_js_div. The schemas have `beta` only for the second.
#include "math/divergence.h"

#include "ops/common/loss.h"
#include "ops/common/mean_logit.h"

namespace torchext {
namespace {

// DivergenceParams in torchext/_ops/divergence.py.
struct DivergenceRecord {
  OptionalTensorField temperature_tensor, row_mask;
  int64_t dim, reduction;
  double temperature;
  std::optional<double> beta;
  double softcap, target_softcap;

  auto tie_fields() const {
    return std::tie(temperature_tensor, row_mask, dim, reduction, temperature, beta, softcap,
                    target_softcap);
  }

  void bind(OpContext& context, DivergenceParams& params, const Tensor& target) const {
    params.mode = beta ? DivergenceMode::kJs : DivergenceMode::kKl;
    params.beta = beta.value_or(0);
    params.input_softcap = Softcap::make(softcap);
    params.target_softcap = Softcap::make(target_softcap);
    context.bind_input_shaped(params.target, {target, "target_logits"});
    context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
    context.bind_row_mask(params, row_mask);
  }
};

std::tuple<Tensor, OptionalTensor> divergence(const DivergenceRecord& record, const Tensor& input,
                                              const Tensor& target) {
  DivergenceParams params;
  OpContext context(params, input, "input_logits", record.dim);
  record.bind(context, params, target);
  LossOutputs outputs(context, params, record.reduction);
  params.mode == DivergenceMode::kJs ? context.run_as<JsDiv>(params)
                                     : context.run_as<KlDiv>(params);
  return outputs.reduce();
}

// Call this after the gradients of the logits are bound. Returns the temperature's gradient.
OptionalTensor run_backward(OpContext& context, DivergenceBackwardParams& params,
                            const Tensor& saved_statistics, const Tensor& grad_output,
                            int64_t reduction, bool needs_grad_temperature) {
  bind_loss_backward(context, params, params.get_statistics(), saved_statistics, grad_output,
                     reduction);
  OptionalTensor grad_temperature;
  if (needs_grad_temperature) {
    grad_temperature = context.allocate_per_row(params.grad_temperature);
    bind_mean_logit(context, params, params.input, params.input_mean_logit, params.input_softcap);
    bind_mean_logit(context, params, params.target, params.target_mean_logit,
                    params.target_softcap);
  }
  params.mode == DivergenceMode::kJs ? context.run_as<DivergenceBackward<true>>(params)
                                     : context.run_as<DivergenceBackward<false>>(params);
  return grad_temperature;
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> divergence_backward(
    const DivergenceRecord& record, const Tensor& input, const Tensor& target,
    const Tensor& saved_statistics, const Tensor& grad_output, const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 3);
  DivergenceBackwardParams params;
  OpContext context(params, input, "input_logits", record.dim);
  record.bind(context, params, target);
  OptionalTensor grad_input, grad_target;
  if (output_mask[0]) grad_input = context.allocate_like(params.grad_input, context.get_input());
  if (output_mask[1])
    grad_target = context.allocate_like(params.grad_target, {target, "target_logits"});
  return {std::move(grad_input), std::move(grad_target),
          run_backward(context, params, saved_statistics, grad_output, record.reduction,
                       output_mask[2])};
}

// Overwrites each of the logits in output_mask with its gradient.
OptionalTensor divergence_backward_(const DivergenceRecord& record, const Tensor& input,
                                    const Tensor& target, const Tensor& saved_statistics,
                                    const Tensor& grad_output, const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 3);
  if (output_mask[0]) make_writable(input);
  if (output_mask[1]) make_writable(target);
  DivergenceBackwardParams params;
  OpContext context(params, input, "input_logits", record.dim);
  record.bind(context, params, target);
  if (output_mask[0]) context.bind_input_shaped(params.grad_input, context.get_input());
  if (output_mask[1]) context.bind_input_shaped(params.grad_target, {target, "target_logits"});
  return run_backward(context, params, saved_statistics, grad_output, record.reduction,
                      output_mask[2]);
}

TORCHEXT_REGISTER(TORCHEXT_RECORD_KERNEL(divergence) TORCHEXT_RECORD_KERNEL(divergence_backward)
                      TORCHEXT_RECORD_KERNEL(divergence_backward_));

}  // namespace
}  // namespace torchext
