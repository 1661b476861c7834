// The operators that reduce a shard of the classes, merge the shards, and differentiate one.
#include "math/distributed.h"

#include "math/log_prob.h"
#include "ops/common/cross_entropy_record.h"
#include "ops/common/loss.h"
#include "ops/common/sorted_labels.h"

namespace torchext {
namespace {

// _KernelParams in torchext/_sharding/kernels.py. With `target`, an operator computes a
// cross-entropy, and otherwise the log-probabilities of `index`, if any.
struct ShardRecord {
  OptionalTensorField weight_at_label;
  int64_t vocab_start, vocab_size;
  OptionalTensorField target, index, temperature_tensor, weight, row_mask, row_weight;
  bool return_statistics;
  int64_t dim, ignore_index, reduction;
  double temperature, label_smoothing, softcap, z_loss;

  auto tie_fields() const {
    return std::tie(weight_at_label, vocab_start, vocab_size, target, index, temperature_tensor,
                    weight, row_mask, row_weight, return_statistics, dim, ignore_index, reduction,
                    temperature, label_smoothing, softcap, z_loss);
  }

  bool has_soft_labels() const { return target && is_floating(TensorArg(*target, "target").dtype); }

  void bind_range(RowParams& params) const {
    TORCHEXT_CHECK_ARG(vocab_start >= 0 && vocab_size >= 0 && !(target && index));
    params.vocab_start = vocab_start;
    params.vocab_size = vocab_size;
  }

  // Without the tensors that have a value for each class.
  void bind_rows(OpContext& context, auto& params) const {
    bind_range(params);
    if (index || (target && !has_soft_labels()))
      context.bind_labels(params, {index ? *index : *target, index ? "index" : "target"},
                          ignore_index, /*allow_multiple_indices=*/index.has_value());
    context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
    context.bind_row_mask(params, row_mask);
    params.softcap = Softcap::make(softcap);
  }

  void bind_loss(OpContext& context, CrossEntropyParams& params) const {
    bind_range(params);
    const CrossEntropyRecord loss{.target = *target,
                                  .temperature_tensor = temperature_tensor,
                                  .weight = weight,
                                  .row_mask = row_mask,
                                  .row_weight = row_weight,
                                  .return_statistics = return_statistics,
                                  .dim = dim,
                                  .ignore_index = ignore_index,
                                  .reduction = reduction,
                                  .temperature = temperature,
                                  .label_smoothing = label_smoothing,
                                  .softcap = softcap,
                                  .z_loss = z_loss};
    loss.bind(context, params);
    context.bind_per_row_float(params.targets.weight_at_label, weight_at_label, "weight");
  }

  // In the shape of the labels.
  Tensor allocate_per_label(OpContext& context, RowParams& params, TensorRef& ref) const {
    const TensorArg labels(index ? *index : *target, "labels");
    Tensor tensor = empty(labels.sizes, params.compute_dtype, context.get_input());
    context.bind_per_label(ref, {tensor, "output"}, params.label_count);
    return tensor;
  }
};

// Returns a vector of the state's fields, one after the other, and the logits of the labels.
std::tuple<Tensor, OptionalTensor> vocab_parallel_reduce(const ShardRecord& shard,
                                                         const Tensor& input) {
  VocabParallelReduce op;
  OpContext context(op, input, "input", shard.dim);
  shard.target ? shard.bind_loss(context, op) : shard.bind_rows(context, op);
  op.has_statistics = shard.return_statistics;
  OptionalTensor label_logits;
  if (shard.index || (shard.target && !op.targets.is_soft))
    label_logits = shard.allocate_per_label(context, op, op.label_logit);
  Tensor state = context.allocate_statistics(op.get_statistics());
  context.run(op);
  return {state, label_logits};
}

// The first five tensors have the shards along `dim`. Returns the loss or the log-probabilities,
// each row's entropy, argmax and logsumexp, and the statistics for the backward pass.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>
vocab_parallel_merge(const ShardRecord& shard, const Tensor& row_max, const Tensor& sum_exp,
                     const Tensor& target_weight_sum, const Tensor& target_dot_logits,
                     const Tensor& exp_dot_logits, const OptionalTensor& label_logits,
                     const OptionalTensor& merged_argmax) {
  VocabParallelMerge op;
  OpContext context(op, row_max, "row_max", shard.dim);
  context.bind_input_shaped(op.shard_sum_exp, {sum_exp, "sum_exp"});
  context.bind_input_shaped(op.shard_target_weight_sum, {target_weight_sum, "target_weight_sum"});
  context.bind_input_shaped(op.shard_target_dot_logits, {target_dot_logits, "target_dot_logits"});
  context.bind_input_shaped(op.shard_exp_dot_logits, {exp_dot_logits, "exp_dot_logits"});
  shard.bind_rows(context, op);
  context.bind_per_row_float(op.merged_argmax, merged_argmax, "argmax");
  if (label_logits && op.label_count > 0) {
    const TensorArg tensor(*label_logits, "label_logits");
    tensor.check_floating();
    context.bind_per_label(op.label_logit, tensor, op.label_count);
  }
  OptionalTensor values, entropy, argmax, logsumexp;
  if (shard.return_statistics) {
    entropy = context.allocate_per_row(op.entropy);
    argmax = context.allocate_per_row(op.argmax);
    logsumexp = context.allocate_per_row(op.logsumexp);
  }
  if (!shard.target) {
    if (shard.index) values = shard.allocate_per_label(context, op, op.log_prob);
    const Tensor saved_statistics = context.allocate_statistics(op.get_statistics());
    context.run(op);
    return {values, entropy, argmax, logsumexp, saved_statistics};
  }
  op.targets.is_soft = shard.has_soft_labels();
  op.separates_label &= shard.label_smoothing == 0;
  op.targets.on_value = 1 - shard.label_smoothing;
  op.z_loss = shard.z_loss;
  context.bind_per_row_float(op.targets.weight_at_label, shard.weight_at_label, "weight");
  context.bind_per_row_float(op.row_weight, shard.row_weight, "row_weight", 1);
  LossOutputs outputs(context, op, shard.reduction, op.z_loss != 0);
  context.run(op);
  const auto [loss, saved_statistics] = outputs.reduce();
  return {loss, entropy, argmax, logsumexp, saved_statistics};
}

// Returns the gradients of the input and the soft labels, and this shard's part of the gradient of
// each row's temperature. With kIsInplace, the first is written over the input instead.
template <bool kIsInplace>
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> differentiate_shard(
    const ShardRecord& shard, const Tensor& input, const Tensor& saved_statistics,
    const OptionalTensor& grad_output, const OptionalTensor& grad_entropy,
    const OutputMask& output_mask) {
  TORCHEXT_CHECK_ARG(output_mask.size() == 3);
  if (kIsInplace) make_writable(input);
  OptionalTensor grad_input, grad_target, grad_temperature;
  const auto run = [&](OpContext& context, auto& op) {
    if (kIsInplace) {
      context.bind_input_shaped(op.grad_input, context.get_input());
    } else if (output_mask[0]) {
      grad_input = context.allocate_like(op.grad_input, context.get_input());
    }
    if (output_mask[2]) grad_temperature = context.allocate_per_row(op.grad_temperature);
    context.run(op);
  };
  if (shard.target) {
    TORCHEXT_CHECK_ARG(grad_output.has_value());
    CrossEntropyBackward op;
    OpContext context(op, input, "input", shard.dim);
    shard.bind_loss(context, op);
    bind_loss_backward(context, op, VocabParallelMerge::list_statistics(op, op.target_weight_sum),
                       saved_statistics, *grad_output, shard.reduction);
    if (output_mask[1])
      grad_target = context.allocate_like(op.grad_target, {*shard.target, "target"});
    run(context, op);
  } else {
    LogProbBackward op;
    PerRowRef unused_weight_sum;
    OpContext context(op, input, "input", shard.dim);
    shard.bind_rows(context, op);
    context.bind_statistics(VocabParallelMerge::list_statistics(op, unused_weight_sum),
                            {saved_statistics, "saved_statistics"});
    if (grad_output && shard.index) {
      const TensorArg grad_log_prob(*grad_output, "grad_output");
      grad_log_prob.check_floating();
      context.bind_per_label(op.grad_log_prob, grad_log_prob, op.label_count);
      bind_sorted_labels(context, op, op.sorted_labels, {*shard.index, "index"});
    }
    context.bind_per_row_float(op.grad_entropy, grad_entropy, "grad_entropy");
    op.has_entropy = grad_entropy.has_value();
    run(context, op);
  }
  return {grad_input, grad_target, grad_temperature};
}

constexpr auto& vocab_parallel_backward = differentiate_shard<false>;
constexpr auto& vocab_parallel_backward_ = differentiate_shard<true>;

TORCHEXT_REGISTER(TORCHEXT_RECORD_KERNEL(vocab_parallel_reduce)
                      TORCHEXT_RECORD_KERNEL(vocab_parallel_merge)
                          TORCHEXT_RECORD_KERNEL(vocab_parallel_backward)
                              TORCHEXT_RECORD_KERNEL(vocab_parallel_backward_));

}  // namespace
}  // namespace torchext
