// A few adjacent rows that are processed together. Per-row arithmetic has one row in each lane, so
// that a logarithm or a division is computed once for a vector of rows.
#pragma once

#include "core/row_op.h"
#include "core/sorted_labels.h"
#include "cpu/row/staging.h"
#include "cpu/simd/wide_vec.h"
#include "cpu/tuning.h"
#include "math/common/compensated_sum.h"
#include "math/common/loss_reduction.h"

namespace torchext {

// Such an output is staged, since a functor may read after it begins to write.
template <class Op>
bool aliases_input(const Op& op, const TensorRef& output) {
  bool is_aliased = false;
  op.get_tile_operands().for_each([&]<class Ref>(const Ref& operand) {
    is_aliased |= Ref::kKind == OperandKind::kInput && operand.data == output.data;
  });
  return is_aliased;
}

template <class ComputeType>
class RowBatch {
 public:
  // The labels and temperatures are read and checked here, once, and padded to whole vectors.
  RowBatch(const RowParams& params, RowCoordinates first, int count, int lane_count);

  const RowParams& get_params() const { return params_; }
  int get_size() const { return size_; }

  // At least class_count if the row has no label among these classes.
  uint64_t get_label_class_index(int row) const {
    return params_.get_local_class_index(labels_[row]);
  }

  RowCoordinates get_coordinates(int row) const {
    RowCoordinates index = first_;
    index.at[0] += row;
    return index;
  }

  int64_t get_offset(const TensorRef& operand, int row) const {
    return operand.get_offset(first_) + row * operand.row_strides[0];
  }

  // For row_count rows from first_row on, counts how many of the `size` classes from first_class on
  // are within the row's length. The other lanes get 0.
  void read_lengths_in_tile(const TensorRef& lengths, int first_row, int row_count,
                            int64_t first_class, int size, ComputeType* lanes,
                            int lane_count) const;

  // Each row's label relative to first_class, exact if it is in [0, kStagedClassCount).
  template <class Vector>
  TORCHEXT_INLINE Vector load_labels_in_tile(int first_row, int64_t first_class) const {
    alignas(Vector) ComputeType lanes[Vector::kLaneCount];
    // The loop is vectorized only without a branch and without a sum of 32-bit indices.
    const int64_t* labels = labels_ + first_row;
    for (int i = 0; i < Vector::kLaneCount; ++i) {
      const uint64_t index = params_.get_local_class_index(labels[i]) - first_class;
      lanes[i] = int32_t(index) | -int32_t(int32_t(index >> 32) != 0);
    }
    return Vector::load(lanes);
  }

  // Calls add(index in the tile, amount) for each of the row's labels among those classes.
  template <class Add>
  void for_each_label_in_tile(int row, int64_t first_class, int size,
                              const SortedLabels& sorted_labels, const TensorRef& amounts,
                              Add add) const {
    const RowCoordinates coordinates = get_coordinates(row);
    sorted_labels.for_each_candidate(
        params_, coordinates, first_class, first_class + size, [&](int64_t k) {
          const int64_t label = k ? params_.read_label(coordinates, k) : labels_[row];
          const uint64_t index = params_.get_local_class_index(label) - first_class;
          if (index < uint64_t(size))
            add(index, amounts.load_float<ComputeType>(amounts.get_offset(coordinates, k)));
        });
  }

  // Prefetches the input at the next batch's labels.
  void prefetch_next_at_labels() const;

  // A functor's accessor: up to one Vector of the batch's rows, at one of their labels.
  template <class Vector>
  class Accessor {
   public:
    using ValueType = Vector;

    // With `loss_sums`, the terms of a loss are added to them instead of being stored.
    Accessor(const RowBatch& batch, int first, Vec<ComputeType>* loss_sums = nullptr)
        : batch_(batch),
          first_(first),
          size_(std::min(Vector::kLaneCount, batch.size_ - first)),
          labels_(batch.labels_ + first),
          loss_sums_(loss_sums) {}

    TORCHEXT_INLINE Vector load_temperature() const {
      return batch_.has_uniform_temperature_ ? Vector(batch_.temperatures_[0])
                                             : Vector::load(batch_.temperatures_ + first_);
    }

    TORCHEXT_INLINE Vector is_valid_row() const {
      if (k_ == 0)
        return batch_.is_all_valid_ ? Vector(1) : Vector::load(batch_.is_valid_ + first_);
      alignas(Vector) ComputeType lanes[Vector::kLaneCount];
      convert_to_flags(labels_, Vector::kLaneCount, lanes);
      return Vector::load(lanes);
    }

    TORCHEXT_INLINE Vector load(const TensorRef& operand) const {
      return operand.is_present() ? read(operand) : Vector(operand.float_constant);
    }

    TORCHEXT_INLINE void store(const TensorRef& operand, const Vector& value) const {
      if (operand.is_present()) write(operand, value);
    }

    // A lane past the last row is an ignored row, whose terms are 0.
    template <int kIndex>
    TORCHEXT_INLINE void store(const LossTermRef<kIndex>& term, const Vector& value) const {
      if (!loss_sums_) return store(static_cast<const TensorRef&>(term), value);
      loss_sums_[kIndex] = loss_sums_[kIndex] + combine_parts(value, kAdd);
    }

    Vector load_at_label(const TensorRef& operand) const;

    template <class F>
    void for_each_label(F f) const {
      int64_t labels[Vector::kLaneCount];
      Accessor accessor = *this;
      for (; accessor.k_ < batch_.params_.label_count; ++accessor.k_) {
        if (accessor.k_ > 0) {
          batch_.read_labels(first_, size_, accessor.k_, labels, Vector::kLaneCount);
          accessor.labels_ = labels;
        }
        f(accessor);
      }
    }

    template <class F>
    Vector sum_over_labels(F f) const {
      CompensatedSum<Vector> sum;
      for_each_label([&](const Accessor& accessor) { sum.add(f(accessor)); });
      return sum.get_total();
    }

   private:
    StridedSpan get_span(const TensorRef& operand) const {
      return {batch_.get_offset(operand, first_) + k_ * operand.class_stride,
              operand.row_strides[0], size_};
    }

    bool is_one_vector(const TensorRef& operand) const {
      return operand.dtype == kDtypeOf<ComputeType> && operand.row_strides[0] == 1 &&
             size_ == Vector::kLaneCount;
    }

    Vector read(const TensorRef& operand) const;
    void write(const TensorRef& operand, const Vector& value) const;

    const RowBatch& batch_;
    int first_, size_;
    const int64_t* labels_;
    Vec<ComputeType>* loss_sums_;
    int64_t k_ = 0;
  };

 private:
  // 0 for kNoLabel, and otherwise 1.
  static void convert_to_flags(const int64_t* labels, int count, ComputeType* flags);

  void read_temperatures(int padded_count);
  // Pads with kNoLabel.
  void read_labels(int first, int count, int64_t k, int64_t* labels, int padded_count) const;
  bool read_contiguous_labels(int first, int count, int64_t k, int64_t* labels) const;
  bool try_stored_labels();

  const RowParams& params_;
  RowCoordinates first_;
  int size_;
  bool has_uniform_temperature_, is_all_valid_;
  const int64_t* labels_;
  alignas(64) ComputeType temperatures_[kMaxBatchSize<ComputeType>];
  alignas(64) ComputeType is_valid_[kMaxBatchSize<ComputeType>];
  alignas(64) int64_t label_buffer_[kMaxBatchSize<ComputeType>];
};

extern template class RowBatch<float>;
extern template class RowBatch<double>;

}  // namespace torchext
