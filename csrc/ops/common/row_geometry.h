// Maps the row dimensions of a call's tensors to the few that a kernel indexes.
#pragma once

#include "core/row_layout.h"
#include "ops/common/tensor_arg.h"

namespace torchext {

class RowGeometry {
 public:
  RowGeometry(const TensorArg& input, int64_t dim);

  int get_class_dim() const { return class_dim_; }
  const std::vector<int64_t>& get_row_shape() const { return row_shape_; }
  int64_t get_row_count() const { return row_count_; }

  // Whether `tensor` has the row shape, apart from a dimension at the class dimension.
  bool has_row_shape(const TensorArg& tensor, bool has_class_dim, bool may_broadcast) const;

  // These two point `ref` at the data. `coalesce_dims` then sets its row strides.
  void add_strided(TensorRef& ref, const TensorArg& tensor, bool has_class_dim);
  void add_contiguous(TensorRef& ref, void* data, Dtype dtype, int64_t count_per_row);

  // Merges adjacent dimensions that are contiguous in every tensor. Returns the number of launches,
  // which exceeds 1 if more than kMaxRowDims dimensions remain. A first dimension shorter than
  // min_inner_row_count is swapped with a longer second one.
  int64_t coalesce_dims(RowLayout& layout, int64_t min_inner_row_count);
  // Points every TensorRef at one index of the dimensions beyond kMaxRowDims.
  void set_outer_offsets(RowLayout& layout, int64_t launch_index) const;

 private:
  // A tensor's size fits in 63 bits, which bounds its number of non-singleton dimensions.
  static constexpr int kMaxDimCount = 63;
  static constexpr int kMaxBindingCount = 32;

  struct Binding {
    TensorRef* ref;
    char* data;
    int64_t strides[kMaxDimCount];  // In the order of dims_.
  };

  Binding& add_binding(TensorRef& ref, void* data, Dtype dtype);

  int class_dim_;
  std::vector<int64_t> row_shape_;
  int64_t row_count_ = 1;
  // The non-singleton dimensions of row_shape_, by the input's stride, smallest first.
  int dims_[kMaxDimCount];
  int dim_count_ = 0;
  // The coalesced dimensions: the index in dims_ at which each starts, and its size.
  int coalesced_starts_[kMaxDimCount];
  int64_t coalesced_sizes_[kMaxDimCount];
  int coalesced_count_ = 0;
  Binding bindings_[kMaxBindingCount];
  int binding_count_ = 0;
};

}  // namespace torchext
