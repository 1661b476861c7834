// The operators of log_prob and entropy.
#include "math/log_prob.h"

#include "ops/common/masking.h"
#include "ops/common/mean_logit.h"
#include "ops/common/sorted_labels.h"

namespace torchext {
namespace {

// LogProbParams in torchext/_ops/log_prob.py.
struct LogProbRecord {
  OptionalTensorField index, temperature_tensor, row_mask, threshold, tie_end_index;
  int64_t dim, ignore_index;
  bool return_entropy;
  double temperature, softcap;

  auto tie_fields() const {
    return std::tie(index, temperature_tensor, row_mask, threshold, tie_end_index, dim,
                    ignore_index, return_entropy, temperature, softcap);
  }

  void bind(OpContext& context, LogProbParams& params) const {
    if (index)
      context.bind_labels(params, {*index, "index"}, ignore_index, /*allow_multiple_indices=*/true);
    context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
    context.bind_row_mask(params, row_mask);
    bind_threshold(context, params.threshold, threshold, tie_end_index);
    params.softcap = Softcap::make(softcap);
    params.has_entropy = return_entropy;
  }
};

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> log_prob(const LogProbRecord& record,
                                                                    const Tensor& logits) {
  LogProb op;
  OpContext context(op, logits, "logits", record.dim);
  record.bind(context, op);
  OptionalTensor log_probs, entropy;
  if (record.index) {
    log_probs =
        empty(TensorArg(*record.index, "index").sizes, op.compute_dtype, context.get_input());
    context.bind_per_label(op.log_prob, {*log_probs, "log_probs"}, op.label_count);
  }
  if (record.return_entropy) entropy = context.allocate_per_row(op.entropy);
  Tensor saved_statistics = context.allocate_statistics(op.get_statistics());
  context.run(op);
  return {std::move(log_probs), std::move(entropy), std::move(saved_statistics)};
}

// Call this after grad_input is bound. Returns the temperature's gradient.
OptionalTensor run_backward(OpContext& context, LogProbBackward& op, const OptionalTensor& index,
                            const Tensor& saved_statistics, const OptionalTensor& grad_output,
                            const OptionalTensor& grad_entropy, bool needs_grad_temperature) {
  context.bind_statistics(op.get_statistics(), {saved_statistics, "saved_statistics"});
  if (grad_output) {
    const TensorArg grad_log_prob(*grad_output, "grad_output");
    grad_log_prob.check_floating();
    context.bind_per_label(op.grad_log_prob, grad_log_prob, op.label_count);
    if (index) bind_sorted_labels(context, op, op.sorted_labels, {*index, "index"});
  }
  context.bind_per_row_float(op.grad_entropy, grad_entropy, "grad_entropy");
  // With entropy, the statistics already include mean_logit.
  if (needs_grad_temperature && op.label_count > 1 && !op.has_entropy)
    bind_mean_logit(context, op, op.input, op.mean_logit, op.softcap, op.threshold);
  op.has_entropy &= grad_entropy.has_value();
  OptionalTensor grad_temperature;
  if (needs_grad_temperature) grad_temperature = context.allocate_per_row(op.grad_temperature);
  context.run(op);
  return grad_temperature;
}

std::tuple<OptionalTensor, OptionalTensor> log_prob_backward(const LogProbRecord& record,
                                                             const Tensor& logits,
                                                             const Tensor& saved_statistics,
                                                             const OptionalTensor& grad_output,
                                                             const OptionalTensor& grad_entropy,
                                                             const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  LogProbBackward op;
  OpContext context(op, logits, "logits", record.dim);
  record.bind(context, op);
  OptionalTensor grad_logits;
  if (output_mask[0]) grad_logits = context.allocate_like(op.grad_input, context.get_input());
  return {std::move(grad_logits), run_backward(context, op, record.index, saved_statistics,
                                               grad_output, grad_entropy, output_mask[1])};
}

// Overwrites the logits with their gradient.
OptionalTensor log_prob_backward_(const LogProbRecord& record, const Tensor& logits,
                                  const Tensor& saved_statistics, const OptionalTensor& grad_output,
                                  const OptionalTensor& grad_entropy,
                                  const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 2);
  make_writable(logits);
  LogProbBackward op;
  OpContext context(op, logits, "logits", record.dim);
  record.bind(context, op);
  context.bind_input_shaped(op.grad_input, context.get_input());
  return run_backward(context, op, record.index, saved_statistics, grad_output, grad_entropy,
                      output_mask[1]);
}

TORCHEXT_REGISTER(TORCHEXT_RECORD_KERNEL(log_prob) TORCHEXT_RECORD_KERNEL(log_prob_backward)
                      TORCHEXT_RECORD_KERNEL(log_prob_backward_));

}  // namespace
}  // namespace torchext
