#include "ops/common/allocation.h"

#include <array>

#include "core/huge_pages.h"

// In PyTorch's stable ABI from version 2.13 on. Earlier versions only log the cause of a failure.
extern "C" __attribute__((weak, visibility("default"))) const char*
torch_exception_get_what_without_backtrace();

namespace torchext {
namespace {

std::string get_device_name(const TensorArg& arg) {
  if (arg.is_on_cpu()) return "cpu";
  return "cuda:" + std::to_string(arg.device_index);
}

bool is_out_of_memory(const std::string& cause) {
  const auto contains = [&](const char* text) { return cause.find(text) != std::string::npos; };
  return contains("out of memory") || contains("can't allocate memory") || contains("bad_alloc");
}

// The stable ABI reduces every exception to a status. Python turns a message that starts with
// "out of memory" into torch.OutOfMemoryError.
void check_allocation(AOTITorchError status, Shape sizes, Dtype dtype, const TensorArg& like) {
  if (status == AOTI_TORCH_SUCCESS) return;
  const auto get_cause = torch_exception_get_what_without_backtrace;
  const std::string cause = get_cause ? get_cause() : "torch has logged the cause";
  const bool lacks_memory = !get_cause || is_out_of_memory(cause);
  throw std::runtime_error(std::string(lacks_memory ? "out of memory: " : "") +
                           "failed to allocate a " + get_dtype_info(dtype).name +
                           " tensor of shape " + to_string(sizes) + " on " + get_device_name(like) +
                           ": " + cause);
}

Tensor finish_allocation(AOTITorchError status, AtenTensorHandle handle, Shape sizes, Dtype dtype,
                         const TensorArg& like) {
  check_allocation(status, sizes, dtype, like);
  Tensor tensor(handle);
  if (like.is_on_cpu()) {
    uintptr_t bytes = get_element_size(dtype);
    for (const int64_t size : sizes) bytes *= size;
    request_huge_pages(tensor.data_ptr(), bytes);
  }
  return tensor;
}

Tensor empty_strided(Shape sizes, const int64_t* strides, Dtype dtype, const TensorArg& like) {
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status =
      aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, get_dtype_info(dtype).code(),
                               like.device_type, like.device_index, &handle);
  return finish_allocation(status, handle, sizes, dtype, like);
}

}  // namespace

Tensor empty(Shape sizes, Dtype dtype, const TensorArg& like) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t d = sizes.size(); d > 1; --d)
    strides[d - 2] = strides[d - 1] * std::max<int64_t>(sizes[d - 1], 1);
  return empty_strided(sizes, strides.data(), dtype, like);
}

Tensor empty_like(const TensorArg& like, Dtype dtype) {
  if (like.element_count > 0 && like.tensor.is_contiguous())
    return empty_strided(like.sizes, like.strides.data(), dtype, like);
  using torch::stable::detail::from;
  const StableIValue none = from(std::nullopt);
  std::array stack{
      from(like.tensor), from(std::optional(get_dtype_info(dtype).type)), none, none, none, none};
  const AOTITorchError status =
      torch_call_dispatcher("aten::empty_like", "", stack.data(), TORCH_ABI_VERSION);
  return finish_allocation(status, torch::stable::detail::to<AtenTensorHandle>(stack[0]),
                           like.sizes, dtype, like);
}

std::pair<Tensor, Tensor> sort_as_int64(const TensorArg& arg, int dim) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  const auto call = [&](const char* name, const char* overload, auto& stack) {
    check_allocation(torch_call_dispatcher(name, overload, stack.data(), TORCH_ABI_VERSION),
                     arg.sizes, Dtype::kInt64, arg);
  };
  const StableIValue none = from(std::nullopt);
  std::array conversion{
      from(arg.tensor), from(std::optional(ScalarType::Long)), none, none, none, from(false), none};
  call("aten::_to_copy", "", conversion);
  std::array sort{conversion[0], from(std::optional(true)), from(int64_t{dim}), from(false)};
  call("aten::sort", "stable", sort);
  return {to<Tensor>(sort[0]), to<Tensor>(sort[1])};
}

}  // namespace torchext
