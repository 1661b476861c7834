// The operator that scales the fused linear layer's precomputed gradients.
#include "math/scale_rows.h"

#include "ops/common/op_context.h"

namespace torchext {
namespace {

// `output` may be `input`.
void scale_rows_(const Tensor& output, const Tensor& input, const Tensor& scale) {
  make_writable(output);
  ScaleRows op;
  OpContext context(op, input, "input", -1);
  context.bind_input_shaped(op.output, {output, "output"});
  context.bind_per_row_float(op.scale, scale, "scale");
  context.run(op);
}

TORCHEXT_REGISTER(TORCHEXT_KERNEL(scale_rows_));

}  // namespace
}  // namespace torchext
