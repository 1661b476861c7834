// Compiles the CPU kernels of math/top_k_kl_div.h.
#include "math/top_k_kl_div.h"

#include "cpu/row/row_kernel.h"

TORCHEXT_INSTANTIATE_ROW_OP(TopKKlDiv);
TORCHEXT_INSTANTIATE_ROW_OP(TopKKlDivBackward);
