// A few adjacent rows that are processed together. Per-row arithmetic has one row in each lane, so
// that a logarithm or a division is computed once for a vector of rows.
#pragma once

#include <bit>

#include "core/row_op.h"
#include "core/sorted_labels.h"
#include "cpu/row/staging.h"
#include "cpu/simd/wide_vec.h"
#include "cpu/tuning.h"
#include "cpu/workspace.h"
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

// The labels of each row of a batch, in the order of their tiles, so that a tile reads only its
// own.
template <class ComputeType>
struct LabelBuckets {
  struct Entry {
    int offset;  // In its tile.
    ComputeType amount;
  };

  LabelBuckets() = default;
  // With `interleaves_rows`, a tile reads one class of several rows at once.
  LabelBuckets(BumpAllocator& allocator, const RowParams& params, int64_t row_count, int tile_size,
               int64_t tile_count, bool interleaves_rows)
      : tile_shift(std::countr_zero(unsigned(tile_size))), tile_count(tile_count) {
    if (params.class_count > kMaxDenseClassesPerLabel * params.label_count) {
      bounds = allocator.allocate<int64_t>(row_count * (tile_count + 2));
      entries = allocator.allocate<Entry>(row_count * params.label_count);
      return;
    }
    if (interleaves_rows)
      row_count = ceil_div(row_count, kStagedRowCount<ComputeType>) * kStagedRowCount<ComputeType>;
    sum_count = row_count * params.class_count;
    sums = allocator.allocate<ComputeType>(sum_count);
    row_group_size = interleaves_rows ? kStagedRowCount<ComputeType> : 1;
  }

  int tile_shift = 0;
  int64_t tile_count = 0;  // It is 0 for a call with one tile or one label a row.
  // For each row, where each tile's entries begin, and the last ones end.
  int64_t* bounds = nullptr;
  Entry* entries = nullptr;
  // With many labels, each class has the sum of its amounts instead. These are in the order of
  // groups of rows, then classes, and then the rows of a group.
  ComputeType* sums = nullptr;
  int64_t sum_count = 0, row_group_size = 1;
};

template <class ComputeType>
class RowBatch {
 public:
  // The labels and temperatures are read and checked here, once, and padded to whole vectors.
  RowBatch(const RowParams& params, RowCoordinates first, int count, int lane_count,
           const LabelBuckets<ComputeType>& buckets);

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

  // Call this before add_at_labels with the same `amounts`, if there are buckets.
  void fill_buckets(const TensorRef& amounts) const;

  // For each of the row's labels in the tile of `size` classes from first_class on, adds `factor`
  // times its amount to values[stride * its offset in the tile].
  void add_at_labels(int row, int64_t first_class, int size, const TensorRef& amounts,
                     ComputeType factor, ComputeType* values, int64_t stride) const;

  // If it is not null, a tile adds these sums in place of calling add_at_labels.
  ComputeType* get_amount_sums(int row, int64_t first_class) const {
    const int64_t size = buckets_.row_group_size, lane = row & (size - 1);
    return buckets_.sums
               ? buckets_.sums + (row - lane) * params_.class_count + first_class * size + lane
               : nullptr;
  }

  // Prefetches the input at the next batch's labels.
  void prefetch_next_at_labels() const;

  // A functor's accessor: up to one Vector of the batch's rows at one of their labels, or of one
  // row's labels.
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
      if (is_at_first_label())
        return batch_.is_all_valid_ ? Vector(1) : Vector::load(batch_.is_valid_ + first_);
      if (batch_.has_plain_labels_ && size_ == Vector::kLaneCount) return Vector(1);
      alignas(Vector) ComputeType lanes[Vector::kLaneCount];
      convert_to_flags(labels_, Vector::kLaneCount, lanes);
      return Vector::load(lanes);
    }

    TORCHEXT_INLINE bool has_only_valid_labels() const { return batch_.has_plain_labels_; }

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

    TORCHEXT_INLINE Vector align_row(const Vector& value) const {
      if (row_lane_ < 0) return value;
      alignas(Vector) ComputeType lanes[Vector::kLaneCount];
      value.store(lanes);
      return Vector(lanes[row_lane_]);
    }

    template <class F>
    void for_each_label(F f) const {
      for_each_label_vector(f, kDiscard);
    }

    template <class F>
    Vector sum_over_labels(F f) const {
      CompensatedSum<Vector> sum;
      alignas(Vector) ComputeType row_sums[Vector::kLaneCount] = {};
      for_each_label_vector([&](const Accessor& label) { sum.add(label.clear_padding(f(label))); },
                            [&](int lane) {
                              const auto lane_sums = combine_parts(sum.get_total(), kAdd);
                              row_sums[lane] = horizontal_reduce(lane_sums, kAdd).v[0];
                              sum = {};
                            });
      return batch_.vectorizes_labels() ? Vector::load(row_sums) : sum.get_total();
    }

   private:
    // If a vector has one row's labels, finish_row(that row's lane) follows its last vector.
    template <class F, class Finish>
    TORCHEXT_INLINE void for_each_label_vector(F f, Finish finish_row) const {
      const int64_t label_count = batch_.params_.label_count;
      const bool is_vectorized = batch_.vectorizes_labels();
      int64_t labels[Vector::kLaneCount];
      for (int lane = 0; lane < (is_vectorized ? size_ : 1); ++lane) {
        Accessor label = *this;
        for (; label.k_ < label_count; label.k_ += is_vectorized ? Vector::kLaneCount : 1) {
          if (is_vectorized) {
            label.row_lane_ = lane, label.first_ = first_ + lane;
            // The last vector overlaps the one before, because a partial one is read lane by lane.
            label.size_ = std::min<int64_t>(Vector::kLaneCount, label_count);
            label.repeated_count_ = std::max<int64_t>(label.k_ + label.size_ - label_count, 0);
            label.k_ -= label.repeated_count_;
            label.labels_ = batch_.read_row_labels(label.first_, label.k_, label.size_, labels,
                                                   Vector::kLaneCount);
          } else if (label.k_ > 0) {
            batch_.read_labels(first_, size_, label.k_, labels, Vector::kLaneCount);
            label.labels_ = labels;
          }
          f(label);
        }
        if (is_vectorized) finish_row(lane);
      }
    }

    // A lane may repeat a label, or be past the row's last one, where a formula may give NaN.
    TORCHEXT_INLINE Vector clear_padding(const Vector& value) const {
      if (row_lane_ < 0 || size_ - repeated_count_ == Vector::kLaneCount) return value;
      const Vector lane = Vector::iota();
      return select((lane >= Vector(repeated_count_)) & (lane < Vector(size_)), value, Vector(0));
    }

    bool is_at_first_label() const { return k_ == 0 && row_lane_ < 0; }

    int64_t get_lane_stride(const TensorRef& operand) const {
      return row_lane_ < 0 ? operand.row_strides[0] : operand.class_stride;
    }

    StridedSpan get_span(const TensorRef& operand) const {
      return {batch_.get_offset(operand, first_) + k_ * operand.class_stride,
              get_lane_stride(operand), size_};
    }

    bool is_one_vector(const TensorRef& operand) const {
      return operand.dtype == kDtypeOf<ComputeType> && get_lane_stride(operand) == 1 &&
             size_ == Vector::kLaneCount;
    }

    Vector read(const TensorRef& operand) const;
    void write(const TensorRef& operand, const Vector& value) const;

    const RowBatch& batch_;
    int first_, size_;
    const int64_t* labels_;
    Vec<ComputeType>* loss_sums_;
    int64_t k_ = 0;
    int repeated_count_ = 0;
    int row_lane_ = -1;  // If the lanes are one row's labels, that row's lane in per-row values.
  };

 private:
  // 0 for kNoLabel, and otherwise 1.
  static void convert_to_flags(const int64_t* labels, int count, ComputeType* flags);

  bool vectorizes_labels() const {
    return params_.label_count >= kMinVectorizedLabelCount &&
           params_.labels.class_stride <= kMaxInnerClassStride;
  }

  void read_temperatures(int padded_count);
  // They read the k-th label of `count` rows, and `count` labels of one row from its k-th on. Both
  // pad with kNoLabel.
  void read_labels(int first, int count, int64_t k, int64_t* labels, int padded_count) const;
  void copy_row_labels(int row, int64_t k, int count, int64_t* labels, int padded_count) const;

  // Returns the labels in their tensor if possible, and otherwise in `buffer`.
  TORCHEXT_INLINE const int64_t* read_row_labels(int row, int64_t k, int count, int64_t* buffer,
                                                 int padded_count) const {
    if (has_plain_labels_ && count == padded_count)
      return params_.labels.template get_pointer<int64_t>(get_offset(params_.labels, row) + k);
    copy_row_labels(row, k, count, buffer, padded_count);
    return buffer;
  }

  // Calls f(a label's index among these classes, its amount) for each of the row's labels that is.
  // Without `amounts`, they are 0.
  template <class F>
  void for_each_row_label(int row, const TensorRef* amounts, F f) const;
  bool are_labels_plain() const;
  bool are_in_range(const int64_t* labels, int64_t count) const;
  bool read_int64_labels(int64_t offset, int64_t stride, int64_t count, int64_t* labels) const;
  bool read_contiguous_labels(int first, int count, int64_t k, int64_t* labels) const;
  bool try_stored_labels();

  const RowParams& params_;
  RowCoordinates first_;
  int size_;
  bool has_uniform_temperature_, is_all_valid_;
  // Whether each row has many adjacent int64 labels, and all are valid.
  bool has_plain_labels_;
  const int64_t* labels_;
  const LabelBuckets<ComputeType>& buckets_;
  alignas(64) ComputeType temperatures_[kMaxBatchSize<ComputeType>];
  alignas(64) ComputeType is_valid_[kMaxBatchSize<ComputeType>];
  alignas(64) int64_t label_buffer_[kMaxBatchSize<ComputeType>];
};

extern template class RowBatch<float>;
extern template class RowBatch<double>;

}  // namespace torchext
