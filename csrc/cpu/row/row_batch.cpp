#include "cpu/row/row_batch.h"

#include <algorithm>
#include <numeric>

#include "cpu/simd/vec_load_store.h"
#include "cpu/workspace.h"

namespace torchext {

template <class ComputeType>
RowBatch<ComputeType>::RowBatch(const RowParams& params, RowCoordinates first, int count,
                                int lane_count, const LabelBuckets<ComputeType>& buckets)
    : params_(params),
      first_(first),
      size_(count),
      has_uniform_temperature_(params.temperature.row_strides[0] == 0),
      buckets_(buckets) {
  const int padded_count = (count + lane_count - 1) & -lane_count;
  temperatures_[0] = params.read_temperature(first);
  if (!has_uniform_temperature_) read_temperatures(padded_count);
  has_plain_labels_ = vectorizes_labels() && are_labels_plain();
  is_all_valid_ = count == padded_count && try_stored_labels();
  if (is_all_valid_) return;
  labels_ = label_buffer_;
  read_labels(0, count, 0, label_buffer_, padded_count);
  convert_to_flags(labels_, padded_count, is_valid_);
}

// Points labels_ at labels that need no copy, because every row is valid.
template <class ComputeType>
bool RowBatch<ComputeType>::try_stored_labels() {
  static constexpr int64_t kZeros[kMaxBatchSize<ComputeType>] = {};
  const TensorRef &source = params_.labels, &mask = params_.row_mask;
  if (mask.is_present() || !mask.integer_constant || params_.label_count == 0) return false;
  labels_ = kZeros;
  if (!source.is_present()) return true;
  if (source.dtype != Dtype::kInt64 || source.row_strides[0] != 1) return false;
  const int64_t* stored = labels_ = source.get_pointer<int64_t>(get_offset(source, 0));
  for (int row = 0; row < size_; row += 8) prefetch(stored + row, kPerRowPrefetchDistanceBytes);
  return are_in_range(stored, size_);
}

template <class ComputeType>
bool RowBatch<ComputeType>::are_labels_plain() const {
  const TensorRef &source = params_.labels, &mask = params_.row_mask;
  bool is_plain = !mask.is_present() && mask.integer_constant && source.dtype == Dtype::kInt64 &&
                  source.class_stride == 1;
  for (int row = 0; is_plain && row < size_; ++row)
    is_plain =
        are_in_range(source.get_pointer<int64_t>(get_offset(source, row)), params_.label_count);
  return is_plain;
}

// Whether every label is a class, and none is ignored.
template <class ComputeType>
bool RowBatch<ComputeType>::are_in_range(const int64_t* labels, int64_t count) const {
  // The sign bit is set for a label outside [0, vocab_size).
  const uint64_t last_class = params_.vocab_size - 1;
  uint64_t sign_bits = 0;
  for (int64_t i = 0; i < count; ++i) sign_bits |= labels[i] | (last_class - labels[i]);
  return int64_t(sign_bits) >= 0 &&
         (params_.ignore_index < 0 || !std::count(labels, labels + count, params_.ignore_index));
}

template <class ComputeType>
void RowBatch<ComputeType>::convert_to_flags(const int64_t* labels, int count, ComputeType* flags) {
  for (int i = 0; i < count; ++i) flags[i] = int32_t(labels[i] >> 63) + 1;
}

template <class ComputeType>
void RowBatch<ComputeType>::read_temperatures(int padded_count) {
  using Vector = Vec<ComputeType>;
  const TensorRef& source = params_.temperature;
  gather(source, {get_offset(source, 0), source.row_strides[0], size_}, temperatures_);
  std::fill(temperatures_ + size_, temperatures_ + padded_count, 1);
  for (int first = 0; first < size_; first += Vector::kLaneCount) {
    const Vector t = Vector::load(temperatures_ + first);
    if (!any(!((t > Vector(0)) & (t < infinity<Vector>())))) continue;
    // An invalid value, or a float64 that is out of the range of ComputeType.
    for (int row = first; row < std::min(first + Vector::kLaneCount, size_); ++row)
      temperatures_[row] = params_.read_temperature(get_coordinates(row));
  }
}

template <class ComputeType>
void RowBatch<ComputeType>::read_labels(int first, int count, int64_t k, int64_t* labels,
                                        int padded_count) const {
  std::fill(labels + count, labels + padded_count, kNoLabel);
  if (params_.label_count > 0 && read_contiguous_labels(first, count, k, labels)) return;
  for (int row = 0; row < count; ++row)
    labels[row] = params_.read_label(get_coordinates(first + row), k);
}

template <class ComputeType>
void RowBatch<ComputeType>::copy_row_labels(int row, int64_t k, int count, int64_t* labels,
                                            int padded_count) const {
  std::fill(labels + count, labels + padded_count, kNoLabel);
  const TensorRef &source = params_.labels, &mask = params_.row_mask;
  const int64_t offset = get_offset(source, row) + k * source.class_stride;
  if (source.dtype == Dtype::kInt64 && mask.load_bits(get_offset(mask, row)) &&
      read_int64_labels(offset, source.class_stride, count, labels))
    return;
  for (int64_t i = 0; i < count; ++i) labels[i] = params_.read_label(get_coordinates(row), k + i);
}

// Returns whether all are valid. It reports no error.
template <class ComputeType>
bool RowBatch<ComputeType>::read_int64_labels(int64_t offset, int64_t stride, int64_t count,
                                              int64_t* labels) const {
  const int64_t* stored = params_.labels.get_pointer<int64_t>(offset);
  const int64_t ignore_index = params_.ignore_index, vocab_size = params_.vocab_size;
  int64_t has_invalid_label = 0;
  const auto read = [&](int64_t step) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t label = stored[i * step];
      has_invalid_label |= (label != ignore_index) & ((label < 0) | (label >= vocab_size));
      labels[i] = label == ignore_index ? kNoLabel : label;
    }
  };
  for (int64_t i = 0; stride == 1 && i < count; i += 8)
    prefetch(stored + i, kPerRowPrefetchDistanceBytes);
  stride == 1 ? read(1) : read(stride);  // The first loop vectorizes.
  return !has_invalid_label;
}

template <class ComputeType>
template <class F>
TORCHEXT_INLINE void RowBatch<ComputeType>::for_each_row_label(int row, const TensorRef* amounts,
                                                               F f) const {
  constexpr int kBlockSize = 256;
  int64_t buffer[kBlockSize];
  ComputeType values[kBlockSize];
  const uint64_t class_count = params_.class_count, vocab_start = params_.vocab_start;
  for (int64_t k = 0; k < params_.label_count; k += kBlockSize) {
    const int size = std::min<int64_t>(kBlockSize, params_.label_count - k);
    const int64_t* labels = read_row_labels(row, k, size, buffer, size);
    if (amounts) {
      const int64_t stride = amounts->class_stride;
      gather(*amounts, {get_offset(*amounts, row) + k * stride, stride, size}, values);
    }
    for (int i = 0; i < size; ++i) {
      if (labels[i] - vocab_start < class_count)
        f(labels[i] - vocab_start, amounts ? values[i] : 0);
    }
  }
}

// Either way, the amounts of equal labels are added in their order.
template <class ComputeType>
void RowBatch<ComputeType>::fill_buckets(const TensorRef& amounts) const {
  if (buckets_.sums) {
    std::fill_n(buckets_.sums, buckets_.sum_count, 0);
    for (int row = 0; row < size_; ++row) {
      for_each_row_label(
          row, &amounts,
          [sums = get_amount_sums(row, 0), stride = buckets_.row_group_size](
              uint64_t index, ComputeType amount) { sums[index * stride] += amount; });
    }
    return;
  }
  const int shift = buckets_.tile_shift;
  const uint64_t tile_count = buckets_.tile_count;
  const auto get_tile = [=](uint64_t index) { return std::min(index >> shift, tile_count - 1); };
  for (int row = 0; row < size_; ++row) {
    // bounds[tile + 1] is first the tile's beginning, and then advances to its end.
    int64_t* bounds = buckets_.bounds + row * (tile_count + 2);
    auto* entries = buckets_.entries + row * params_.label_count;
    std::fill_n(bounds, tile_count + 2, 0);
    for_each_row_label(row, nullptr,
                       [=](uint64_t index, ComputeType) { ++bounds[get_tile(index) + 2]; });
    std::partial_sum(bounds, bounds + tile_count + 1, bounds);
    for_each_row_label(row, &amounts, [=](uint64_t index, ComputeType amount) {
      const uint64_t tile = get_tile(index);
      entries[bounds[tile + 1]++] = {int(index - (tile << shift)), amount};
    });
  }
}

template <class ComputeType>
void RowBatch<ComputeType>::add_at_labels(int row, int64_t first_class, int size,
                                          const TensorRef& amounts, ComputeType factor,
                                          ComputeType* values, int64_t stride) const {
  // `factor` is finite and not 0.
  const auto add = [=](uint64_t offset, ComputeType amount) {
    values[offset * stride] += amount * factor;
  };
  if (params_.label_count == 1) {
    const uint64_t offset = get_label_class_index(row) - first_class;
    if (offset < uint64_t(size))
      add(offset, amounts.load_float<ComputeType>(get_offset(amounts, row)));
  } else if (buckets_.tile_count == 0) {
    for_each_row_label(row, &amounts, add);
  } else {
    const int64_t* bounds =
        buckets_.bounds + row * (buckets_.tile_count + 2) + (first_class >> buckets_.tile_shift);
    const auto* entries = buckets_.entries + row * params_.label_count;
    for (int64_t i = bounds[0]; i < bounds[1]; ++i) add(entries[i].offset, entries[i].amount);
  }
}

// RowParams::read_label for int64 labels and dense byte masks, in loops that vectorize.
template <class ComputeType>
bool RowBatch<ComputeType>::read_contiguous_labels(int first, int count, int64_t k,
                                                   int64_t* labels) const {
  const TensorRef &source = params_.labels, &mask = params_.row_mask;
  if (source.is_present() && source.dtype != Dtype::kInt64) return false;
  if (mask.is_present() && (get_element_size(mask.dtype) != 1 || mask.row_strides[0] != 1))
    return false;
  if (source.is_present()) {
    const int64_t offset = get_offset(source, first) + k * source.class_stride;
    if (!read_int64_labels(offset, source.row_strides[0], count, labels)) return false;
  } else {
    std::fill_n(labels, count, 0);
  }
  if (mask.is_present()) {
    const uint8_t* __restrict is_unmasked = mask.get_pointer<uint8_t>(get_offset(mask, first));
    for (int row = 0; row < count; ++row) labels[row] = is_unmasked[row] ? labels[row] : kNoLabel;
  }
  return true;
}

template <class ComputeType>
void RowBatch<ComputeType>::read_lengths_in_tile(const TensorRef& lengths, int first_row,
                                                 int row_count, int64_t first_class, int size,
                                                 ComputeType* lanes, int lane_count) const {
  std::fill(lanes + row_count, lanes + lane_count, 0);
  const int64_t stride = lengths.row_strides[0];
  const uint64_t class_count = params_.class_count;
  dispatch_integer_dtype(lengths.dtype, [&]<class StorageType>(StorageType) {
    const StorageType* stored = lengths.get_pointer<StorageType>(get_offset(lengths, first_row));
    for (int i = 0; i < row_count; ++i) {
      uint64_t length = stored[i * stride];
      if (length > class_count) [[unlikely]]
        length = params_.read_length(lengths, get_coordinates(first_row + i));
      lanes[i] = std::clamp<int64_t>(length - first_class, 0, size);
    }
  });
}

template <class ComputeType>
void RowBatch<ComputeType>::prefetch_next_at_labels() const {
  const TensorRef &source = params_.labels, &input = params_.input;
  if (!source.is_present() || source.dtype != Dtype::kInt64) return;
  const int64_t* stored = source.get_pointer<int64_t>(get_offset(source, 0));
  const uint64_t bytes = get_element_size(input.dtype), start = get_offset(input, 0);
  const int64_t end = std::min<int64_t>(2 * size_, params_.sizes[0] - first_.at[0]);
  for (int64_t row = size_; row < end; ++row) {
    const uint64_t label = stored[row * source.row_strides[0]];  // Unchecked, hence unsigned.
    prefetch(input.data, (start + row * input.row_strides[0] + label * input.class_stride) * bytes);
  }
}

template <class ComputeType>
template <class Vector>
Vector RowBatch<ComputeType>::Accessor<Vector>::read(const TensorRef& operand) const {
  const StridedSpan rows = get_span(operand);
  if (rows.stride == 0) return Vector(operand.load_float<ComputeType>(rows.offset));
  if (is_one_vector(operand)) {
    const ComputeType* source = operand.get_pointer<ComputeType>(rows.offset);
    prefetch_vector<Vector>(source, kPerRowPrefetchDistanceBytes);
    return Vector::load(source);
  }
  Vector value(0);
  gather(operand, rows, reinterpret_cast<ComputeType*>(&value));
  return value;
}

template <class ComputeType>
template <class Vector>
void RowBatch<ComputeType>::Accessor<Vector>::write(const TensorRef& operand,
                                                    const Vector& value) const {
  const StridedSpan rows = get_span(operand);
  if (!is_one_vector(operand))
    return scatter(operand, rows, reinterpret_cast<const ComputeType*>(&value));
  ComputeType* destination = operand.get_pointer<ComputeType>(rows.offset);
  prefetch_vector<Vector>(destination, kPerRowPrefetchDistanceBytes);
  value.store(destination);
}

template <class ComputeType>
template <class Vector>
Vector RowBatch<ComputeType>::Accessor<Vector>::load_at_label(const TensorRef& operand) const {
  using Part = Vec<ComputeType>;
  const RowParams& params = batch_.params_;
  const int64_t row_stride = row_lane_ < 0 ? operand.row_strides[0] : 0,
                class_stride = operand.class_stride;
  // Every label of a full vector is then a class of the operand.
  const bool is_in_range =
      (is_at_first_label() ? batch_.is_all_valid_
                           : batch_.has_plain_labels_ && size_ == Vector::kLaneCount) &&
      params.labels.is_present() && params.vocab_start == 0 &&
      params.vocab_size <= params.class_count;
  alignas(Vector) ComputeType lanes[Vector::kLaneCount];
  dispatch_floating_dtype(operand.dtype, [&]<class StorageType>(StorageType) {
    const StorageType* rows = operand.get_pointer<StorageType>(batch_.get_offset(operand, first_));
    static const StorageType kZero{};
    const auto load_parts = [&](auto get_address) {
      for (int first = 0; first < Vector::kLaneCount; first += Part::kLaneCount) {
        [&]<int... I>(std::integer_sequence<int, I...>) -> Part {
          return Native<ComputeType>{convert<ComputeType>(*get_address(first + I))...};
        }(std::make_integer_sequence<int, Part::kLaneCount>{})
                                                               .store(lanes + first);
      }
    };
    if (is_in_range)
      return load_parts(
          [&](int row) { return rows + row * row_stride + labels_[row] * class_stride; });
    // Choosing an address instead of a value avoids a branch that would be mispredicted.
    load_parts([&](int row) {
      const uint64_t class_index = params.get_local_class_index(labels_[row]);
      const StorageType* address = rows + row * row_stride + int64_t(class_index) * class_stride;
      return class_index < uint64_t(params.class_count) ? address : &kZero;
    });
  });
  return Vector::load(lanes);
}

template class RowBatch<float>;
template class RowBatch<double>;
template class RowBatch<float>::Accessor<Vec<float>>;
template class RowBatch<float>::Accessor<WideVec<float>>;
template class RowBatch<double>::Accessor<Vec<double>>;
template class RowBatch<double>::Accessor<WideVec<double>>;

}  // namespace torchext
