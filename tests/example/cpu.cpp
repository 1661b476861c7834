// Compiles the CPU kernels of logsumexp.h.
#include "cpu/row/row_kernel.h"
#include "logsumexp.h"

TORCHEXT_INSTANTIATE_ROW_OP(LogSumExp);
