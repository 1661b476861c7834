// The operators of apply_penalties.
#include "math/penalties.h"

#include <torch/csrc/stable/ops.h>

#include "ops/common/op_context.h"

namespace torchext {
namespace {

// Binds a list of class indices for each row, and returns its length.
int64_t bind_class_indices(OpContext& context, TensorRef& ref, const TensorArg& indices) {
  indices.check_integer();
  TORCHEXT_CHECK_ARG(indices.dtype != Dtype::kBool);
  TORCHEXT_CHECK_ARG(indices.get_rank() > 0 &&
                     indices.get_rank() == context.get_input().get_rank());
  context.bind_per_label(ref, indices, indices.sizes.back());
  return indices.sizes.back();
}

// Each option's tensor overrides its scalar.
void apply_penalties_(const Tensor& logits, const Tensor& token_ids,
                      const OptionalTensor& bias_index, const OptionalTensor& bias_value,
                      const OptionalTensor& prompt_lengths_tensor,
                      const OptionalTensor& repetition_tensor,
                      const OptionalTensor& presence_tensor, const OptionalTensor& frequency_tensor,
                      int64_t prompt_lengths, double repetition, double presence,
                      double frequency) {
  make_writable(logits);
  PenaltyParams params;
  OpContext context(params, logits, "logits", -1);
  params.token_count = bind_class_indices(context, params.token_ids, {token_ids, "token_ids"});
  TORCHEXT_CHECK_ARG(bias_index.has_value() == bias_value.has_value());
  if (bias_index) {
    params.bias_count = bind_class_indices(context, params.bias_index, {*bias_index, "bias_index"});
    const TensorArg values(*bias_value, "bias_value");
    values.check_floating();
    TORCHEXT_CHECK_ARG(values.get_rank() == context.get_input().get_rank());
    context.bind_per_label(params.bias_value, values, params.bias_count);
  }
  TORCHEXT_CHECK_ARG(params.token_count <= PenaltyParams::kMaxEntryCount - params.bias_count);
  context.bind_per_row_integer(params.prompt_lengths, prompt_lengths_tensor, "prompt_lengths",
                               prompt_lengths);
  context.bind_per_row_float(params.repetition_penalty, repetition_tensor, "repetition_penalty",
                             repetition);
  context.bind_per_row_float(params.presence_penalty, presence_tensor, "presence_penalty",
                             presence);
  context.bind_per_row_float(params.frequency_penalty, frequency_tensor, "frequency_penalty",
                             frequency);
  context.launch([&] { check_penalties(params); });
  context.launch([&] { launch_penalties(params, context); });
}

Tensor apply_penalties(const Tensor& logits, const Tensor& token_ids,
                       const OptionalTensor& bias_index, const OptionalTensor& bias_value,
                       const OptionalTensor& prompt_lengths_tensor,
                       const OptionalTensor& repetition_tensor,
                       const OptionalTensor& presence_tensor,
                       const OptionalTensor& frequency_tensor, int64_t prompt_lengths,
                       double repetition, double presence, double frequency) {
  const TensorArg input(logits, "logits");
  Tensor output = empty_like(input, input.dtype);
  torch::stable::copy_(output, logits);
  apply_penalties_(output, token_ids, bias_index, bias_value, prompt_lengths_tensor,
                   repetition_tensor, presence_tensor, frequency_tensor, prompt_lengths, repetition,
                   presence, frequency);
  return output;
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(apply_penalties) TORCHEXT_KERNEL(apply_penalties_));

}  // namespace
}  // namespace torchext
