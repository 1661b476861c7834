// The operators of sample, filtered_softmax and verify_draft_tokens.
#include "math/sample.h"

#include <torch/csrc/stable/ops.h>

#include "ops/common/sampling.h"

namespace torchext {
namespace {

void bind_cap_and_mask(OpContext& context, CapAndMask& cap_and_mask, const OptionalTensor& bitmask,
                       double softcap, int64_t class_count) {
  cap_and_mask.softcap = Softcap::make(softcap);
  context.bind_bitmask(cap_and_mask.bitmask, bitmask, ceil_div(class_count, kClassesPerWord));
  if (bitmask) cap_and_mask.word_count = TensorArg(*bitmask, "bitmask").sizes.back();
}

// SamplingParams in torchext/_sampling.py. Each tensor overrides its scalar.
struct SamplingRecord {
  OptionalTensorField temperature_tensor, top_k_tensor, top_p_tensor, min_p_tensor, seed_tensor,
      offset_tensor;
  double temperature;
  int64_t top_k;
  double top_p, min_p;
  int64_t seed, offset;
  bool has_batch_seed;

  auto tie_fields() const {
    return std::tie(temperature_tensor, top_k_tensor, top_p_tensor, min_p_tensor, seed_tensor,
                    offset_tensor, temperature, top_k, top_p, min_p, seed, offset, has_batch_seed);
  }

  void bind(OpContext& context, LogitSamplingParams& params) const {
    context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
    context.bind_per_row_integer(params.top_k, top_k_tensor, "top_k", top_k);
    context.bind_per_row_float(params.top_p, top_p_tensor, "top_p", top_p);
    context.bind_per_row_float(params.min_p, min_p_tensor, "min_p", min_p);
    context.bind_per_row_integer(params.seed, seed_tensor, "seed", seed);
    context.bind_per_row_integer(params.seed_offset, offset_tensor, "offset", offset);
    params.has_batch_seed = has_batch_seed;
  }
};

// Returns the samples, and on request each row's threshold, tie_end_index and support.
std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> sample(
    const SamplingRecord& record, const Tensor& logits, const OptionalTensor& key,
    const OptionalTensor& bitmask, std::optional<int64_t> sample_count,
    std::optional<ScalarType> dtype, bool return_threshold, bool return_support, double softcap,
    std::optional<int64_t> invalid_index) {
  LogitSamplingParams params;
  OpContext context(params, logits, "logits", -1);
  record.bind(context, params);
  bind_cap_and_mask(context, params.cap_and_mask, bitmask, softcap, params.class_count);
  params.allows_invalid_rows = invalid_index.has_value();
  params.invalid_index = invalid_index.value_or(0);
  const Tensor samples = allocate_samples(context, params, key, sample_count, dtype);
  OptionalTensor threshold, tie_end_index, support;
  if (return_threshold) {
    threshold = context.allocate_per_row(params.threshold);
    tie_end_index = context.allocate_per_row(params.tie_end_index, Dtype::kInt64);
  }
  if (return_support) {
    TORCHEXT_CHECK_ARG(return_threshold && record.top_k > 0 && !record.top_k_tensor);
    params.support_size = record.top_k;
    support = context.allocate_per_row(params.support, Dtype::kInt64, record.top_k);
  }
  if (params.sample_count > 0 || return_threshold)
    context.launch_rows([&] { launch_sampler(params, context); });
  return {samples, threshold, tie_end_index, support};
}

// With softcap, the result has the compute dtype.
Tensor cap_and_mask(const Tensor& logits, const OptionalTensor& bitmask, double softcap) {
  CapAndMaskParams params;
  OpContext context(params, logits, "logits", -1);
  bind_cap_and_mask(context, params.cap_and_mask, bitmask, softcap, params.class_count);
  const TensorArg& input = context.get_input();
  const Tensor output = context.allocate_like(params.output, input,
                                              softcap ? context.get_compute_dtype() : input.dtype);
  context.launch([&] { launch_cap_and_mask(params, context); });
  return output;
}

// The first two dimensions of `tensor` are the requests and the draft's positions.
TensorRef make_draft_ref(const TensorArg& tensor, const TensorArg& target) {
  tensor.check_same_device(target);
  TORCHEXT_CHECK_ARG(tensor.sizes[0] == target.sizes[0] && tensor.sizes[1] + 1 == target.sizes[1]);
  return {.data = tensor.data,
          .class_stride = tensor.strides.back(),
          .row_strides = {tensor.strides[0], tensor.strides[1]},
          .dtype = tensor.dtype};
}

// Rounded probabilities do not sum to 1, which would bias the tokens.
Tensor sum_draft_probs(const Tensor& draft_probs) {
  LossReduction op;
  OpContext context(op, draft_probs, "draft_probs", -1);
  op.reduction = Reduction::kSum;
  Tensor sums = context.allocate_per_row(op.loss);
  context.run(op);
  return sums;
}

// Returns the tokens and accepted_count. The context's rows are the requests, so that each has one
// value of every option, and positions are a second coordinate that the backends iterate over.
std::tuple<Tensor, Tensor> verify_draft_tokens(const SamplingRecord& record,
                                               const Tensor& target_logits,
                                               const OptionalTensor& key,
                                               const Tensor& draft_tokens,
                                               const OptionalTensor& draft_probs,
                                               std::optional<int64_t> invalid_index) {
  const TensorArg target(target_logits, "target_logits"), tokens(draft_tokens, "draft_tokens");
  TORCHEXT_CHECK_ARG(target.get_rank() == 3 && tokens.get_rank() == 2);
  TORCHEXT_CHECK_ARG(!is_floating(tokens.dtype) && tokens.dtype != Dtype::kBool);
  LogitSamplingParams params;
  params.draft = {.tokens = make_draft_ref(tokens, target),
                  .length = tokens.sizes[1],
                  .invalid_token = invalid_index.value_or(-1)};
  params.allows_invalid_rows = invalid_index.has_value();
  OptionalTensor prob_sums;
  if (draft_probs) {
    const TensorArg probs(*draft_probs, "draft_probs");
    probs.check_floating();
    TORCHEXT_CHECK_ARG(probs.get_rank() == 3 && probs.sizes[2] == target.sizes[2]);
    params.draft.probs = make_draft_ref(probs, target);
    if (get_element_size(probs.dtype) == 2) {
      prob_sums = sum_draft_probs(*draft_probs);
      params.draft.prob_sums = make_draft_ref({*prob_sums, "prob_sums"}, target);
    }
  }
  const Tensor first_logits = torch::stable::select(target_logits, 1, 0);
  OpContext context(params, first_logits, "target_logits", -1);
  record.bind(context, params);
  const Tensor samples = allocate_samples(context, params, key, target.sizes[1], std::nullopt);
  const Tensor accepted_count =
      context.allocate_per_row(params.draft.accepted_count, Dtype::kInt64);
  params.sample_count = 1;
  params.samples.row_strides[1] = 1;
  params.input.row_strides[1] = target.strides[1];
  context.launch([&] { launch_sampler(params, context); });
  return {samples, accepted_count};
}

TORCHEXT_REGISTER(TORCHEXT_RECORD_KERNEL(sample) TORCHEXT_KERNEL(cap_and_mask)
                      TORCHEXT_RECORD_KERNEL(verify_draft_tokens));

}  // namespace
}  // namespace torchext
