// Compiles the CPU kernels of math/find_support.h.
#include "math/find_support.h"

#include "cpu/row/row_kernel.h"

namespace torchext {

template void for_each_row(const FindSupport&, int64_t, DeviceContext&);

}  // namespace torchext
