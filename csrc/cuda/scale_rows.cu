// Compiles the CUDA kernels of math/scale_rows.h.
#include "math/scale_rows.h"

#include "cuda/row/row_kernel.h"

TORCHEXT_INSTANTIATE_ROW_OP(ScaleRows);
