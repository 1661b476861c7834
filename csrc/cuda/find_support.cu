// Compiles the CUDA kernels of math/find_support.h.
#include "math/find_support.h"

#include "cuda/launch.h"

namespace torchext {

template void for_each_row(const FindSupport&, int64_t, DeviceContext&);

}  // namespace torchext
