// Compiles the CUDA kernels of math/cross_entropy.h and math/cross_entropy_statistics.h.
#include "math/cross_entropy_statistics.h"

#include "cuda/row/row_kernel.h"

TORCHEXT_INSTANTIATE_ROW_OP(CrossEntropy);
TORCHEXT_INSTANTIATE_ROW_OP(SoftmaxWithCrossEntropy);
TORCHEXT_INSTANTIATE_ROW_OP(SoftmaxWithCrossEntropyBackward);
TORCHEXT_INSTANTIATE_ROW_OP(CrossEntropyWithStatistics);
TORCHEXT_INSTANTIATE_ROW_OP(CrossEntropyWithGradient);
