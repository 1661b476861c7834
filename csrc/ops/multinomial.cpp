// The multinomial operators.
#include "math/multinomial.h"

#include "ops/common/sampling.h"
#include "ops/common/sorted_labels.h"

namespace torchext {
namespace {

// Returns the log-probabilities and the samples.
std::tuple<OptionalTensor, Tensor> run_sampler(const Tensor& input, const Tensor& key,
                                               int64_t sample_count, bool replacement,
                                               std::optional<ScalarType> dtype,
                                               bool with_log_prob) {
  MultinomialParams params;
  OpContext context(params, input, "input", -1);
  TORCHEXT_CHECK_ARG(replacement || sample_count <= params.class_count);
  params.is_without_replacement = !replacement && sample_count > 1;
  const Tensor samples = allocate_samples(context, params, key, sample_count, dtype);
  OptionalTensor log_prob;
  if (with_log_prob) log_prob = context.allocate_per_row(params.log_prob, {}, sample_count);
  if (sample_count > 0) context.launch([&] { launch_sampler(params, context); });
  return {log_prob, samples};
}

Tensor multinomial(const Tensor& input, const Tensor& key, int64_t sample_count, bool replacement,
                   std::optional<ScalarType> dtype) {
  return std::get<1>(run_sampler(input, key, sample_count, replacement, dtype, false));
}

std::tuple<Tensor, Tensor> multinomial_with_log_prob(const Tensor& input, const Tensor& key,
                                                     int64_t sample_count, bool replacement,
                                                     std::optional<ScalarType> dtype) {
  const auto [log_prob, samples] = run_sampler(input, key, sample_count, replacement, dtype, true);
  if (sample_count == 1) {
    RefineSampleLogProb op;
    OpContext context(op, input, "input", -1);
    context.bind_labels(op, {samples, "samples"}, kNoLabel);
    context.bind_per_label(op.log_prob, {*log_prob, "log_prob"}, 1);
    context.run(op);
  }
  return {*log_prob, samples};
}

Tensor multinomial_backward(const Tensor& input, const Tensor& log_prob, const Tensor& samples,
                            const Tensor& grad_output, bool replacement) {
  MultinomialBackward op;
  OpContext context(op, input, "input", -1);
  const TensorArg labels(samples, "samples"), log_probs(log_prob, "log_prob"),
      grads(grad_output, "grad_output");
  log_probs.check_floating();
  grads.check_floating();
  context.bind_labels(op, labels, kNoLabel, /*allow_multiple_indices=*/true);
  bind_sorted_labels(context, op, op.sorted_labels, labels);
  context.bind_per_label(op.log_prob, log_probs, op.label_count);
  context.bind_per_label(op.grad_log_prob, grads, op.label_count);
  Tensor grad_input = context.allocate_like(op.grad_input, context.get_input());
  context.launch([&] {
    launch_row_op(op, context);
    if (!replacement && op.label_count > 1)
      for_each_row(CorrectSampledClassGrads{op}, op.label_count, context);
  });
  return grad_input;
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(multinomial) TORCHEXT_KERNEL(multinomial_with_log_prob)
                      TORCHEXT_KERNEL(multinomial_backward));

}  // namespace
}  // namespace torchext
