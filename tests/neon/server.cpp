// Runs the operators without libtorch, so that they can run under qemu-user. It implements the part
// of PyTorch's C interface that csrc/ops calls, and serves the requests of __init__.py on stdin.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>

#include "ops/common/tensor_arg.h"

using torch::headeronly::ScalarType;
using Words = std::vector<int64_t>;
using Bytes = std::vector<char>;
using Kernel = void (*)(StableIValue*, uint64_t, uint64_t);

struct AtenTensorOpaque {
  int64_t dtype;  // A ScalarType.
  Words sizes, strides;
  int64_t offset;
  std::shared_ptr<Bytes> storage;

  int get_element_size() const {
    return torchext::get_element_size(torchext::to_dtype(ScalarType(dtype)));
  }
  int64_t get_element_count() const {
    return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
  }
  // `index` is in row-major order.
  char* get_pointer(int64_t index = 0) const {
    int64_t sum = offset;
    for (size_t d = sizes.size(); index > 0 && d-- > 0; index /= sizes[d])
      sum += index % sizes[d] * strides[d];
    return storage->data() + sum * get_element_size();
  }
};

struct StableListOpaque : Words {};

namespace {

enum ValueKind : int64_t { kWord, kOptional, kList, kTensor };

std::map<std::string, Kernel>& get_kernels() {
  static std::map<std::string, Kernel> kernels;
  return kernels;
}

int64_t thread_count;

AtenTensorHandle allocate_tensor(int64_t dtype, const Words& sizes, const Words& strides) {
  const auto tensor = new AtenTensorOpaque{dtype, sizes, strides, 0};
  int64_t extent = 1;
  for (size_t d = 0; d < sizes.size(); ++d) extent += (sizes[d] - 1) * strides[d];
  const int64_t byte_count = tensor->get_element_count() ? extent * tensor->get_element_size() : 0;
  tensor->storage = std::make_shared<Bytes>(byte_count, char(0xff));  // NaN, until it is written.
  return tensor;
}

// With the dimensions in the order of the strides of `like`.
AtenTensorHandle allocate_like(const AtenTensorOpaque& like, int64_t dtype) {
  Words order(like.sizes.size()), strides(like.sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t d) { return like.strides[d]; });
  int64_t stride = 1;
  for (const int64_t d : order) strides[d] = std::exchange(stride, stride * like.sizes[d]);
  return allocate_tensor(dtype, like.sizes, strides);
}

int64_t read_word() {
  int64_t word;
  if (std::fread(&word, sizeof word, 1, stdin) != 1) std::exit(0);
  return word;
}

template <class Container>
Container read_sequence() {
  Container items(read_word(), 0);
  if (std::fread(items.data(), sizeof items[0], items.size(), stdin) != items.size()) std::exit(1);
  return items;
}

// Appends each tensor's storage to `storages`.
StableIValue read_value(std::vector<std::shared_ptr<Bytes>>& storages) {
  switch (read_word()) {
    case kOptional:
      return StableIValue(new StableIValue(read_value(storages)));
    case kList:
      return StableIValue(new StableListOpaque{read_sequence<Words>()});
    case kTensor:
      storages.push_back(std::make_shared<Bytes>(read_sequence<Bytes>()));
      return StableIValue(new AtenTensorOpaque{read_word(), read_sequence<Words>(),
                                               read_sequence<Words>(), read_word(),
                                               storages.back()});
    default:
      return read_word();
  }
}

void write_word(int64_t word) { std::fwrite(&word, sizeof word, 1, stdout); }

void write_sequence(const auto& items) {
  write_word(items.size());
  std::fwrite(items.data(), sizeof items[0], items.size(), stdout);
}

void write_output(StableIValue value, bool is_optional) {
  write_word(value != 0);
  if (!value) return;
  if (is_optional) value = *std::unique_ptr<StableIValue>(reinterpret_cast<StableIValue*>(value));
  const std::unique_ptr<AtenTensorOpaque> tensor(reinterpret_cast<AtenTensorHandle>(value));
  write_sequence(*tensor->storage);
  write_word(tensor->dtype);
  write_sequence(tensor->sizes);
  write_sequence(tensor->strides);
}

// Responds with an error message, and if that is empty, with the inputs' storages and the outputs.
void serve_request() {
  const Kernel kernel = get_kernels().at(read_sequence<std::string>());
  thread_count = read_word();
  const Words is_output_optional = read_sequence<Words>();
  const size_t argument_count = read_word(), output_count = is_output_optional.size();
  std::vector<StableIValue> stack(std::max(argument_count, output_count));
  std::vector<std::shared_ptr<Bytes>> storages;
  for (size_t i = 0; i < argument_count; ++i) stack[i] = read_value(storages);
  try {
    kernel(stack.data(), argument_count, output_count);
  } catch (const std::exception& error) {
    return write_sequence(std::string(error.what()));
  }
  write_sequence(std::string());
  for (const auto& storage : storages) write_sequence(*storage);
  for (size_t i = 0; i < output_count; ++i) write_output(stack[i], is_output_optional[i]);
}

}  // namespace

int main() {
  while (true) {
    serve_request();
    std::fflush(stdout);
  }
}

#define DEFINE_DTYPE(name, type) \
  int32_t aoti_torch_dtype_##name() { return int32_t(ScalarType::type); }
#define DEFINE_GETTER(name, Result, ...)                         \
  AOTITorchError name(AtenTensorHandle tensor, Result* result) { \
    *result = __VA_ARGS__;                                       \
    return AOTI_TORCH_SUCCESS;                                   \
  }
#define DEFINE_FUNCTION(signature, ...) \
  AOTITorchError signature {            \
    __VA_ARGS__;                        \
    return AOTI_TORCH_SUCCESS;          \
  }

extern "C" {

DEFINE_DTYPE(bool, Bool)
DEFINE_DTYPE(int8, Char)
DEFINE_DTYPE(int16, Short)
DEFINE_DTYPE(int32, Int)
DEFINE_DTYPE(int64, Long)
DEFINE_DTYPE(uint8, Byte)
DEFINE_DTYPE(uint16, UInt16)
DEFINE_DTYPE(uint32, UInt32)
DEFINE_DTYPE(uint64, UInt64)
DEFINE_DTYPE(bfloat16, BFloat16)
DEFINE_DTYPE(float16, Half)
DEFINE_DTYPE(float32, Float)
DEFINE_DTYPE(float64, Double)
DEFINE_DTYPE(float8_e4m3fn, Float8_e4m3fn)
DEFINE_DTYPE(float8_e4m3fnuz, Float8_e4m3fnuz)
DEFINE_DTYPE(float8_e5m2, Float8_e5m2)
DEFINE_DTYPE(float8_e5m2fnuz, Float8_e5m2fnuz)
DEFINE_DTYPE(complex32, ComplexHalf)
DEFINE_DTYPE(complex64, ComplexFloat)
DEFINE_DTYPE(complex128, ComplexDouble)

int32_t aoti_torch_device_type_cpu() { return 0; }
uint64_t aoti_torch_abi_version() { return TORCH_ABI_VERSION; }

DEFINE_GETTER(aoti_torch_get_data_ptr, void*, tensor->get_pointer())
DEFINE_GETTER(torch_get_mutable_data_ptr, void*, tensor->get_pointer())
DEFINE_GETTER(torch_get_const_data_ptr, const void*, tensor->get_pointer())
DEFINE_GETTER(aoti_torch_get_device_index, int32_t, -1)
DEFINE_GETTER(aoti_torch_get_device_type, int32_t, aoti_torch_device_type_cpu())
DEFINE_GETTER(aoti_torch_get_dim, int64_t, tensor->sizes.size())
DEFINE_GETTER(aoti_torch_get_dtype, int32_t, tensor->dtype)
DEFINE_GETTER(aoti_torch_get_numel, int64_t, tensor->get_element_count())
DEFINE_GETTER(aoti_torch_get_sizes, int64_t*, tensor->sizes.data())
DEFINE_GETTER(aoti_torch_get_strides, int64_t*, tensor->strides.data())
DEFINE_GETTER(aoti_torch_get_storage_offset, int64_t, tensor->offset)
DEFINE_GETTER(aoti_torch_get_storage_size, int64_t, tensor->storage->size())
DEFINE_GETTER(aoti_torch_is_contiguous, bool, false)  // Callers then use aten::empty_like.
DEFINE_GETTER(aoti_torch_new_tensor_handle, AtenTensorHandle, new AtenTensorOpaque(*tensor))

DEFINE_FUNCTION(aoti_torch_delete_tensor_object(AtenTensorHandle tensor), delete tensor)
DEFINE_FUNCTION(aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides,
                                         int32_t dtype, int32_t, int32_t, AtenTensorHandle* result),
                *result = allocate_tensor(dtype, {sizes, sizes + rank}, {strides, strides + rank}))
DEFINE_FUNCTION(aoti_torch_create_device_guard(int32_t, DeviceGuardHandle*))
DEFINE_FUNCTION(aoti_torch_delete_device_guard(DeviceGuardHandle))
DEFINE_FUNCTION(aoti_torch_library_init_def(const char*, const char*, uint32_t,
                                            TorchLibraryHandle*))
DEFINE_FUNCTION(aoti_torch_library_init_fragment(const char*, const char*, uint32_t,
                                                 TorchLibraryHandle*))
DEFINE_FUNCTION(aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t,
                                             TorchLibraryHandle*))
DEFINE_FUNCTION(aoti_torch_delete_library_object(TorchLibraryHandle))
DEFINE_FUNCTION(torch_library_impl(TorchLibraryHandle, const char* name, Kernel kernel, uint64_t),
                get_kernels()[name] = kernel)
DEFINE_FUNCTION(torch_list_size(StableListHandle list, size_t* size), *size = list->size())
DEFINE_FUNCTION(torch_list_get_item(StableListHandle list, size_t index, StableIValue* item),
                *item = list->at(index))
DEFINE_FUNCTION(torch_delete_list(StableListHandle list), delete list)
// The thread count selects the schedule, but all tasks run on this thread.
DEFINE_FUNCTION(torch_get_num_threads(uint32_t* count), *count = thread_count)
DEFINE_FUNCTION(torch_parallel_for(int64_t begin, int64_t end, int64_t, ParallelFunc body,
                                   void* closure),
                body(begin, end, closure))

// For equal dtypes and shapes.
AOTITorchError aoti_torch_copy_(AtenTensorHandle destination, AtenTensorHandle source, int32_t) {
  const int element_size = source->get_element_size();
  for (int64_t i = 0, count = source->get_element_count(); i < count; ++i)
    std::memcpy(destination->get_pointer(i), source->get_pointer(i), element_size);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError torch_call_dispatcher(const char* name, const char*, StableIValue* stack, uint64_t) {
  const auto tensor = reinterpret_cast<AtenTensorHandle>(stack[0]);
  if (name == std::string_view("aten::empty_like")) {
    stack[0] = StableIValue(allocate_like(*tensor, *reinterpret_cast<StableIValue*>(stack[1])));
    delete tensor;
  } else if (name == std::string_view("aten::select")) {
    const int64_t dim = stack[1], index = stack[2];
    tensor->offset += index * tensor->strides[dim];
    tensor->sizes.erase(tensor->sizes.begin() + dim);
    tensor->strides.erase(tensor->strides.begin() + dim);
  } else {
    throw std::runtime_error(std::string("the NEON server does not implement ") + name);
  }
  return AOTI_TORCH_SUCCESS;
}

}  // extern "C"
