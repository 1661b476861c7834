// Compiles the CUDA kernels of logsumexp.h.
#include "cuda/row/row_kernel.h"
#include "logsumexp.h"

TORCHEXT_INSTANTIATE_ROW_OP(LogSumExp);
