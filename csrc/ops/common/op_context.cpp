#include "ops/common/op_context.h"

#include <algorithm>

namespace torchext {

OpContext::OpContext(RowLayout& params, const Tensor& input, const char* name, int64_t dim)
    : layout_(params), input_(input, name), geometry_(input_, dim) {
  TORCHEXT_CHECK_ARG(input_.is_on_cpu() != (get_dispatch_key() == std::string_view("CUDA")));
  if (!input_.is_on_cpu()) device_guard_.emplace(input_.device_index);
  params.class_count = input_.get_rank() ? input_.sizes[get_class_dim()] : 1;
  params.errors = &errors_;
  bind_input_shaped(params.input, input_);
  bind_contiguous(params.row_indexer, nullptr, Dtype::kInt64);
}

OpContext::OpContext(RowParams& params, const Tensor& input, const char* name, int64_t dim)
    : OpContext(static_cast<RowLayout&>(params), input, name, dim) {
  params.vocab_size = params.class_count;
  label_bound_ = &params.vocab_size;
}

void OpContext::bind_strided(TensorRef& ref, const TensorArg& tensor, bool has_class_dim) {
  tensor.check_same_device(input_);
  geometry_.add_strided(ref, tensor, has_class_dim);
}

void OpContext::bind_input_shaped(TensorRef& ref, const TensorArg& tensor) {
  tensor.check_floating();
  TORCHEXT_CHECK_ARG(std::ranges::equal(tensor.sizes, input_.sizes));
  bind_strided(ref, tensor, true);
  if (tensor.dtype == Dtype::kFloat64) layout_.compute_dtype = Dtype::kFloat64;
}

void OpContext::bind_mask(TensorRef& ref, const OptionalTensor& mask) {
  if (!mask) return;
  const TensorArg tensor(*mask, "mask");
  TORCHEXT_CHECK_ARG(!is_floating(tensor.dtype) && get_element_size(tensor.dtype) == 1);
  if (tensor.get_rank() == 1 && tensor.element_count == layout_.class_count)
    return bind_vector(ref, tensor);
  bind_broadcast(ref, tensor);
}

void OpContext::bind_broadcast(TensorRef& ref, const TensorArg& tensor) {
  TORCHEXT_CHECK_ARG(tensor.get_rank() == input_.get_rank());
  if (tensor.get_rank() > 0) {
    const int64_t class_count = tensor.sizes[get_class_dim()];
    TORCHEXT_CHECK_ARG(geometry_.has_row_shape(tensor, true, true));
    TORCHEXT_CHECK_ARG(class_count == layout_.class_count || class_count == 1);
  }
  bind_strided(ref, tensor, true);
  if (tensor.dtype == Dtype::kFloat64) layout_.compute_dtype = Dtype::kFloat64;
}

void OpContext::bind_bitmask(TensorRef& ref, const OptionalTensor& bitmask, int64_t word_count) {
  if (!bitmask) return;
  const TensorArg words(*bitmask, "bitmask");
  TORCHEXT_CHECK_ARG(words.dtype == Dtype::kInt32 && words.get_rank() > 0);
  TORCHEXT_CHECK_ARG(words.sizes.back() <= word_count &&
                     (words.sizes.back() > 0 || word_count == 0));
  if (words.get_rank() > 1) {
    TORCHEXT_CHECK_ARG(geometry_.has_row_shape(words, true, true));
    return bind_strided(ref, words, true);
  }
  words.check_same_device(input_);
  ref = {.data = words.data, .class_stride = words.strides[0], .dtype = words.dtype};
}

void OpContext::bind_class_vector(TensorRef& ref, const OptionalTensor& tensor, const char* name) {
  if (!tensor) return;
  const TensorArg vector(*tensor, name);
  vector.check_floating();
  bind_vector(ref, vector);
}

void OpContext::bind_vector(TensorRef& ref, const TensorArg& tensor) {
  tensor.check_same_device(input_);
  TORCHEXT_CHECK_ARG(tensor.get_rank() == 1 && tensor.element_count == layout_.class_count);
  ref = {.data = tensor.data, .class_stride = tensor.strides[0], .dtype = tensor.dtype};
}

void OpContext::bind_per_row(TensorRef& ref, const TensorArg& tensor) {
  if (tensor.element_count == 1) {
    ref.data = tensor.data;
    ref.dtype = tensor.dtype;
    if (!tensor.is_on_cpu() || input_.is_on_cpu()) return tensor.check_same_device(input_);
    // As in PyTorch, a scalar on the CPU may accompany tensors on any device.
    if (is_floating(tensor.dtype)) {
      ref.float_constant = ref.load_float<double>(0);
    } else {
      ref.integer_constant = ref.load_bits(0);
    }
    ref.data = nullptr;
    return;
  }
  const bool has_class_dim =
      tensor.get_rank() == input_.get_rank() && tensor.sizes[get_class_dim()] == 1;
  TORCHEXT_CHECK_ARG(geometry_.has_row_shape(tensor, has_class_dim, true));
  bind_strided(ref, tensor, has_class_dim);
}

void OpContext::bind_per_row_float(TensorRef& ref, const OptionalTensor& tensor, const char* name,
                                   double value) {
  ref.float_constant = value;
  if (!tensor) return;
  const TensorArg values(*tensor, name);
  values.check_floating();
  bind_per_row(ref, values);
}

void OpContext::bind_per_row_integer(TensorRef& ref, const OptionalTensor& tensor, const char* name,
                                     int64_t value) {
  ref.integer_constant = value;
  if (!tensor) return;
  const TensorArg values(*tensor, name);
  values.check_integer();
  bind_per_row(ref, values);
}

void OpContext::bind_row_mask(RowParams& params, const OptionalTensor& row_mask) {
  bind_per_row_integer(params.row_mask, row_mask, "row_mask", 1);
}

void OpContext::bind_labels(RowParams& params, const TensorArg& labels, int64_t ignore_index,
                            bool allow_multiple_indices) {
  TORCHEXT_CHECK_ARG(labels.dtype != Dtype::kBool);
  if (allow_multiple_indices && labels.sizes.size() > geometry_.get_row_shape().size())
    params.label_count = labels.sizes[get_class_dim()];
  params.ignore_index = ignore_index;
  params.separates_label = params.label_count == 1;
  bind_per_label(params.labels, labels, params.label_count);
}

void OpContext::bind_per_label(TensorRef& ref, const TensorArg& tensor, int64_t label_count) {
  const bool has_class_dim = tensor.sizes.size() > geometry_.get_row_shape().size();
  TORCHEXT_CHECK_ARG(geometry_.has_row_shape(tensor, has_class_dim, false));
  TORCHEXT_CHECK_ARG((has_class_dim ? tensor.sizes[get_class_dim()] : 1) == label_count);
  bind_strided(ref, tensor, has_class_dim);
}

void OpContext::bind_contiguous(TensorRef& ref, void* data, Dtype dtype, int64_t count_per_row) {
  geometry_.add_contiguous(ref, data, dtype, count_per_row);
}

int64_t OpContext::get_statistics_size(const StatisticList& refs, int extra_count) const {
  return (std::ranges::find(refs, nullptr) - refs.begin()) * get_row_count() + extra_count;
}

void OpContext::bind_statistic_data(const StatisticList& refs, void* data) {
  const int64_t bytes = get_row_count() * get_element_size(get_compute_dtype());
  for (size_t i = 0; i < refs.size() && refs[i]; ++i)
    bind_contiguous(*refs[i], static_cast<char*>(data) + i * bytes, get_compute_dtype());
}

void OpContext::bind_statistics(const StatisticList& refs, const TensorArg& statistics,
                                int extra_count) {
  statistics.check_same_device(input_);
  TORCHEXT_CHECK_ARG(statistics.get_rank() == 1 && statistics.dtype == get_compute_dtype());
  TORCHEXT_CHECK_ARG(statistics.element_count == get_statistics_size(refs, extra_count));
  TORCHEXT_CHECK_ARG(statistics.element_count <= 1 || statistics.strides[0] == 1);
  bind_statistic_data(refs, statistics.data);
}

Tensor OpContext::allocate_like(TensorRef& ref, const TensorArg& like, std::optional<Dtype> dtype) {
  Tensor tensor = empty_like(like, dtype.value_or(like.dtype));
  bind_input_shaped(ref, TensorArg(tensor, "output"));
  return tensor;
}

Tensor OpContext::allocate_per_row(TensorRef& ref, std::optional<Dtype> dtype,
                                   std::optional<int64_t> count_per_row) {
  std::vector<int64_t> sizes = geometry_.get_row_shape();
  if (count_per_row) sizes.push_back(*count_per_row);
  const Dtype element_dtype = dtype.value_or(get_compute_dtype());
  Tensor tensor = empty(sizes, element_dtype, input_);
  bind_contiguous(ref, tensor.data_ptr(), element_dtype, count_per_row.value_or(1));
  return tensor;
}

Tensor OpContext::allocate_statistics(const StatisticList& refs, int extra_count) {
  Tensor tensor = empty({{get_statistics_size(refs, extra_count)}}, get_compute_dtype(), input_);
  bind_statistic_data(refs, tensor.data_ptr());
  return tensor;
}

void* OpContext::allocate(size_t bytes) {
  // Creating a tensor takes as long as a small call's arithmetic.
  constexpr size_t kMaxSmallTemporaryBytes = 4096;
  if (input_.is_on_cpu() && bytes <= kMaxSmallTemporaryBytes && !small_temporary_)
    return (small_temporary_ = std::make_unique_for_overwrite<char[]>(bytes)).get();
  return temporaries_.emplace_back(empty({{int64_t(bytes)}}, Dtype::kUInt8, input_)).data_ptr();
}

}  // namespace torchext
