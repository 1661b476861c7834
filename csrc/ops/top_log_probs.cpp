// The operator of top_log_probs. Its backward pass is that of log_prob.
#include "math/top_log_probs.h"

#include "ops/common/op_context.h"

namespace torchext {
namespace {

// Returns the log-probabilities, their classes and the statistics.
std::tuple<Tensor, Tensor, OptionalTensor> top_log_probs(const Tensor& logits,
                                                         const OptionalTensor& temperature_tensor,
                                                         int64_t k, double temperature,
                                                         double softcap) {
  TopLogProbParams params;
  OpContext context(params, logits, "logits", -1);
  TORCHEXT_CHECK_ARG(context.get_input().get_rank() > 0 && k >= 0 && k <= params.class_count);
  context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
  params.k = k;
  params.softcap = Softcap::make(softcap);
  Tensor log_probs = context.allocate_per_row(params.log_prob, {}, k);
  Tensor index = context.allocate_per_row(params.index, Dtype::kInt64, k);
  Tensor saved_statistics = context.allocate_statistics({&params.row_max, &params.tail_sum});
  context.launch_rows([&] { launch_top_log_probs(params, context); });
  return {std::move(log_probs), std::move(index), std::move(saved_statistics)};
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(top_log_probs));

}  // namespace
}  // namespace torchext
