// Creating tensors through PyTorch's stable ABI. A failure throws, with its cause.
#pragma once

#include "ops/common/tensor_arg.h"

namespace torchext {

// Contiguous, on the device of `like`.
Tensor empty(Shape sizes, Dtype dtype, const TensorArg& like);

// In the shape and memory format of `like`.
Tensor empty_like(const TensorArg& like, Dtype dtype);

// A stable sort along `dim`. Returns the values and their indices, both as int64.
std::pair<Tensor, Tensor> sort_as_int64(const TensorArg& arg, int dim);

}  // namespace torchext
