#include "ops/common/row_geometry.h"

#include <algorithm>

namespace torchext {

RowGeometry::RowGeometry(const TensorArg& input, int64_t dim) {
  const int rank = std::max(input.get_rank(), 1);
  TORCHEXT_CHECK_ARG(dim >= -rank && dim < rank);
  class_dim_ = dim < 0 ? dim + rank : dim;
  row_shape_.reserve(rank);
  for (int d = 0; d < input.get_rank(); ++d) {
    if (d == class_dim_) continue;
    row_shape_.push_back(input.sizes[d]);
    TORCHEXT_CHECK_ARG(!__builtin_mul_overflow(row_count_, input.sizes[d], &row_count_));
  }
  // A stride of 0 sorts last.
  const auto get_key = [&](int d) { return uint64_t(input.strides[d + (d >= class_dim_)] - 1); };
  for (int d = row_shape_.size(); row_count_ > 0 && d-- > 0;) {
    if (row_shape_[d] == 1) continue;
    int i = dim_count_++;
    for (; i > 0 && get_key(dims_[i - 1]) > get_key(d); --i) dims_[i] = dims_[i - 1];
    dims_[i] = d;
  }
}

bool RowGeometry::has_row_shape(const TensorArg& tensor, bool has_class_dim,
                                bool may_broadcast) const {
  if (tensor.sizes.size() != row_shape_.size() + has_class_dim) return false;
  for (int d = 0; d < int(row_shape_.size()); ++d) {
    const int64_t size = tensor.sizes[d + (has_class_dim && d >= class_dim_)];
    if (size != row_shape_[d] && !(may_broadcast && size == 1)) return false;
  }
  return true;
}

RowGeometry::Binding& RowGeometry::add_binding(TensorRef& ref, void* data, Dtype dtype) {
  TORCHEXT_CHECK_ARG(binding_count_ < kMaxBindingCount);
  ref.data = data;
  ref.dtype = dtype;
  Binding& binding = bindings_[binding_count_++];
  binding.ref = &ref;
  binding.data = static_cast<char*>(data);
  return binding;
}

void RowGeometry::add_strided(TensorRef& ref, const TensorArg& tensor, bool has_class_dim) {
  Binding& binding = add_binding(ref, tensor.data, tensor.dtype);
  const auto get_stride = [&](int d) {
    return d < tensor.get_rank() && tensor.sizes[d] > 1 ? tensor.strides[d] : 0;
  };
  ref.class_stride = has_class_dim ? get_stride(class_dim_) : 0;
  for (int i = 0; i < dim_count_; ++i)
    binding.strides[i] = get_stride(dims_[i] + (has_class_dim && dims_[i] >= class_dim_));
}

void RowGeometry::add_contiguous(TensorRef& ref, void* data, Dtype dtype, int64_t count_per_row) {
  Binding& binding = add_binding(ref, data, dtype);
  ref.class_stride = 1;
  for (int i = 0; i < dim_count_; ++i) {
    binding.strides[i] = count_per_row;
    for (size_t d = dims_[i] + 1; d < row_shape_.size(); ++d) binding.strides[i] *= row_shape_[d];
  }
}

int64_t RowGeometry::coalesce_dims(RowLayout& layout, int64_t min_inner_row_count) {
  if (row_count_ == 0) return 0;
  const std::span bindings(bindings_, binding_count_);
  coalesced_count_ = 0;
  for (int i = 0; i < dim_count_; ++i) {
    const int last = coalesced_count_ - 1;
    const auto is_contiguous = [&](const Binding& binding) {
      return binding.strides[i] ==
             binding.strides[coalesced_starts_[last]] * coalesced_sizes_[last];
    };
    if (last >= 0 && std::ranges::all_of(bindings, is_contiguous)) {
      coalesced_sizes_[last] *= row_shape_[dims_[i]];
    } else {
      coalesced_starts_[coalesced_count_] = i;
      coalesced_sizes_[coalesced_count_++] = row_shape_[dims_[i]];
    }
  }
  if (coalesced_count_ > 1 &&
      coalesced_sizes_[0] < std::min(min_inner_row_count, coalesced_sizes_[1] / 2)) {
    std::swap(coalesced_starts_[0], coalesced_starts_[1]);
    std::swap(coalesced_sizes_[0], coalesced_sizes_[1]);
  }
  for (int d = 0; d < std::min(coalesced_count_, kMaxRowDims); ++d) {
    layout.sizes[d] = coalesced_sizes_[d];
    for (const Binding& binding : bindings)
      binding.ref->row_strides[d] = binding.strides[coalesced_starts_[d]];
  }
  return row_count_ / layout.get_row_count();
}

void RowGeometry::set_outer_offsets(RowLayout& layout, int64_t launch_index) const {
  for (const Binding& binding : std::span(bindings_, binding_count_)) {
    int64_t offset = 0, quotient = launch_index;
    for (int d = kMaxRowDims; d < coalesced_count_; quotient /= coalesced_sizes_[d++])
      offset += quotient % coalesced_sizes_[d] * binding.strides[coalesced_starts_[d]];
    TensorRef& ref = *binding.ref;
    if (binding.data) ref.data = binding.data + offset * get_element_size(ref.dtype);
    if (&ref == &layout.row_indexer) ref.integer_constant = offset;
  }
}

}  // namespace torchext
