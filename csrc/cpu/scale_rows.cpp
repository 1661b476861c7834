// Compiles the CPU kernels of math/scale_rows.h.
#include "math/scale_rows.h"

#include "cpu/row/row_kernel.h"

TORCHEXT_INSTANTIATE_ROW_OP(ScaleRows);
