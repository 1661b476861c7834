#include "ops/common/loss.h"

namespace torchext {
namespace {

int get_divisor_count(Reduction reduction) { return reduction == Reduction::kNone ? 0 : 2; }

// They are the last two elements of the statistics.
template <class Params>
void bind_divisors(Params& params, void* statistics, int64_t size, Dtype dtype) {
  char* end = static_cast<char*>(statistics) + size * get_element_size(dtype);
  params.inverse_total_weight = {{.data = end - 2 * get_element_size(dtype), .dtype = dtype}};
  params.inverse_z_loss_weight = {{.data = end - get_element_size(dtype), .dtype = dtype}};
}

}  // namespace

LossOutputs::LossOutputs(OpContext& context, LossParams& params, const StatisticList& refs,
                         Reduction reduction, bool has_z_loss, bool saves_statistics)
    : context_(context),
      loss_(reduction == Reduction::kNone ? context.allocate_per_row(params.row_loss)
                                          : empty({}, params.compute_dtype, context.get_input())) {
  if (saves_statistics)
    statistics_ = context.allocate_statistics(refs, get_divisor_count(reduction));
  params.reduction = reduction;
  if (reduction == Reduction::kNone) return;
  context.pending_reduction = &pending_.emplace();
  const Dtype dtype = params.compute_dtype;
  LossReduction& op = pending_->op;
  op.class_count = context.get_row_count();
  op.compute_dtype = dtype;
  op.reduction = reduction;
  op.loss = {{.data = loss_.data_ptr(), .dtype = dtype}};

  // Each temporary is an output of the loss and an input of the reduction.
  const std::pair<TensorRef&, TensorRef&> temporaries[] = {
      {params.row_loss, op.input},
      {params.divisor_term, op.divisor_term},
      {params.z_loss_term, op.z_loss_term},
      {params.z_loss_weight, op.z_loss_weight}};
  const int temporary_count = reduction != Reduction::kMean ? 1 : has_z_loss ? 4 : 2;
  const int64_t bytes = op.class_count * get_element_size(dtype);
  // The counter, the divisors if they are not saved, and then the temporaries.
  constexpr int kHeaderWordCount = 3;
  pending_->counter = static_cast<uint64_t*>(
      context.allocate(kHeaderWordCount * sizeof(uint64_t) + temporary_count * bytes));
  statistics_ ? bind_divisors(op, statistics_->data_ptr(), statistics_->numel(), dtype)
              : bind_divisors(op, pending_->counter + 1, get_divisor_count(reduction), dtype);
  for (int i = 0; i < temporary_count; ++i) {
    char* data = reinterpret_cast<char*>(pending_->counter + kHeaderWordCount) + i * bytes;
    context.bind_contiguous(temporaries[i].first, data, dtype);
    temporaries[i].second = {.data = data, .class_stride = 1, .dtype = dtype};
  }
}

std::tuple<Tensor, OptionalTensor> LossOutputs::reduce() {
  context_.pending_reduction = nullptr;
  if (pending_ && !pending_->is_done) launch_row_op(pending_->op, context_);
  return {std::move(loss_), std::move(statistics_)};
}

void bind_loss_backward(OpContext& context, LossParams& params, const StatisticList& refs,
                        const Tensor& statistics, const Tensor& grad_output, int64_t reduction) {
  const TensorArg saved(statistics, "statistics");
  params.reduction = Reduction(reduction);
  context.bind_statistics(refs, saved, get_divisor_count(params.reduction));
  context.bind_per_row_float(params.grad_output, grad_output, "grad_output");
  if (params.reduction != Reduction::kNone)
    bind_divisors(params, saved.data, saved.element_count, saved.dtype);
}

}  // namespace torchext
