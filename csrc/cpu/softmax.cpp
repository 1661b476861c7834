// Compiles the CPU kernels of math/softmax.h and math/softmax_grad_temperature.h.
#include "math/softmax_grad_temperature.h"

#include "cpu/row/row_kernel.h"

TORCHEXT_INSTANTIATE_ROW_OP(Softmax<false>);
TORCHEXT_INSTANTIATE_ROW_OP(Softmax<true>);
TORCHEXT_INSTANTIATE_ROW_OP(SoftmaxBackward<false>);
TORCHEXT_INSTANTIATE_ROW_OP(SoftmaxBackward<true>);
TORCHEXT_INSTANTIATE_ROW_OP(SoftmaxGradTemperature);
