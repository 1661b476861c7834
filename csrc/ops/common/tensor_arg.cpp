#include "ops/common/tensor_arg.h"

#include <algorithm>
#include <array>

namespace torchext {
namespace {

// In the order of Dtype.
constexpr std::array<DtypeInfo, 13> kDtypes{{
    {ScalarType::Float, "float32", aoti_torch_dtype_float32},
    {ScalarType::Double, "float64", aoti_torch_dtype_float64},
    {ScalarType::Half, "float16", aoti_torch_dtype_float16},
    {ScalarType::BFloat16, "bfloat16", aoti_torch_dtype_bfloat16},
    {ScalarType::Long, "int64", aoti_torch_dtype_int64},
    {ScalarType::Int, "int32", aoti_torch_dtype_int32},
    {ScalarType::Short, "int16", aoti_torch_dtype_int16},
    {ScalarType::Char, "int8", aoti_torch_dtype_int8},
    {ScalarType::UInt64, "uint64", aoti_torch_dtype_uint64},
    {ScalarType::UInt32, "uint32", aoti_torch_dtype_uint32},
    {ScalarType::UInt16, "uint16", aoti_torch_dtype_uint16},
    {ScalarType::Byte, "uint8", aoti_torch_dtype_uint8},
    {ScalarType::Bool, "bool", aoti_torch_dtype_bool},
}};

// A storage can be resized under its views, as FSDP and activation offloading do. That of a zero
// tensor or a functional tensor has a size but no memory, so `data` is only the view's offset.
void check_storage_size(const TensorArg& arg) {
  int64_t storage_bytes = 0, last_index = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(arg.tensor.get(), &storage_bytes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(arg.tensor.get(), &last_index));
  const int64_t element_bytes = get_element_size(arg.dtype);
  if (!arg.data || reinterpret_cast<intptr_t>(arg.data) == last_index * element_bytes)
    storage_bytes = 0;
  for (int d = 0; d < arg.get_rank(); ++d) last_index += (arg.sizes[d] - 1) * arg.strides[d];
  const int64_t required_bytes = (last_index + 1) * element_bytes;
  if (storage_bytes >= required_bytes) return;
  throw std::runtime_error(std::string(arg.name) + " needs a storage of " +
                           std::to_string(required_bytes) + " bytes, got " +
                           std::to_string(storage_bytes) + ": its storage was freed or resized");
}

}  // namespace

TensorArg::TensorArg(const Tensor& tensor, const char* name) : tensor(tensor), name(name) {
  data = const_cast<void*>(tensor.const_data_ptr());
  const auto shape = tensor.sizes();
  sizes = {shape.data(), shape.size()};
  strides = {tensor.strides().data(), shape.size()};
  element_count = tensor.numel();
  dtype = to_dtype(tensor.scalar_type());
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &device_index));
  if (element_count > 0) check_storage_size(*this);
}

bool TensorArg::is_on_cpu() const { return device_type == aoti_torch_device_type_cpu(); }

void TensorArg::check_floating() const { TORCHEXT_CHECK_ARG(is_floating(dtype)); }

void TensorArg::check_integer() const { TORCHEXT_CHECK_ARG(!is_floating(dtype)); }

void TensorArg::check_same_device(const TensorArg& other) const {
  TORCHEXT_CHECK_ARG(device_type == other.device_type);
  TORCHEXT_CHECK_ARG(is_on_cpu() || device_index == other.device_index);
}

Dtype to_dtype(ScalarType type) {
  const auto entry = std::ranges::find(kDtypes, type, &DtypeInfo::type);
  TORCHEXT_CHECK_ARG(entry != kDtypes.end());
  return Dtype(entry - kDtypes.begin());
}

std::optional<Dtype> to_dtype(std::optional<ScalarType> type) {
  return type ? std::optional(to_dtype(*type)) : std::nullopt;
}

const DtypeInfo& get_dtype_info(Dtype dtype) { return kDtypes[int(dtype)]; }

std::string to_string(Shape sizes) {
  std::string text = "[";
  for (const int64_t size : sizes) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

}  // namespace torchext
