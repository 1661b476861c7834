// Reading a tensor argument's metadata through PyTorch's stable ABI.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/dtype.h"

// A precondition on an operator's arguments. Python recognizes the prefix, and replaces the error
// with the detailed one of torchext/_row_layout.py.
#define TORCHEXT_CHECK_ARG(...) \
  ((__VA_ARGS__) ? void() : throw std::invalid_argument("failed precondition: " #__VA_ARGS__))

namespace torchext {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
// Which gradients a backward operator returns, in the order of its outputs.
using OutputMask = std::vector<bool>;
using Shape = std::span<const int64_t>;

// Read once, since each accessor is a call into libtorch.
struct TensorArg {
  // `name` is the argument's, for error messages.
  TensorArg(const Tensor& tensor, const char* name);

  const Tensor& tensor;
  const char* name;
  void* data;  // To write to an argument, call make_writable first.
  Shape sizes, strides;
  int64_t element_count;
  Dtype dtype;
  int32_t device_type, device_index;

  int get_rank() const { return int(sizes.size()); }
  bool is_on_cpu() const;
  void check_floating() const;
  void check_integer() const;
  void check_same_device(const TensorArg& other) const;
};

// Gives a copy-on-write tensor its own memory. That moves its views too, so an operator calls this
// before it constructs any TensorArg.
inline void make_writable(const Tensor& tensor) { tensor.mutable_data_ptr(); }

struct DtypeInfo {
  ScalarType type;
  const char* name;
  int32_t (*code)();
};

const DtypeInfo& get_dtype_info(Dtype dtype);
Dtype to_dtype(ScalarType type);
std::optional<Dtype> to_dtype(std::optional<ScalarType> type);

std::string to_string(Shape sizes);

}  // namespace torchext
