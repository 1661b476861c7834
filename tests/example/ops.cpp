// Binds tensors to the functor. The parameters are the fields of the Python record.
#include "logsumexp.h"
#include "ops/common/op_context.h"

namespace torchext {
namespace {

Tensor logsumexp(const Tensor& input, int64_t dim, double temperature) {
  LogSumExp op;
  OpContext context(op, input, "input", dim);
  context.bind_per_row_float(op.temperature, std::nullopt, "temperature", temperature);
  Tensor output = context.allocate_per_row(op.output);
  context.run(op);
  return output;
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(logsumexp));

}  // namespace
}  // namespace torchext
