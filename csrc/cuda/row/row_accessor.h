// A functor's accessor on a GPU. Every thread of a row's group loads, and one stores.
#pragma once

#include "core/row_op.h"
#include "cuda/primitives.h"
#include "math/common/compensated_sum.h"

namespace torchext {

template <class ComputeType>
class RowAccessor {
 public:
  using ValueType = ComputeType;

  // is_owner is true in the one group that stores this row's results.
  TORCHEXT_INLINE RowAccessor(const RowParams& params, RowCoordinates row, int thread_rank,
                              int group_size, bool is_owner)
      : params_(params),
        row_(row),
        label_(params.read_label(row, 0)),
        label_class_index_(keep_in_register(find_class_index(label_))),
        separated_class_index_(
            keep_in_register(params.separates_label ? find_class_index(label_) : -1)),
        thread_rank_(thread_rank),
        group_size_(group_size),
        is_owner_(is_owner),
        is_writer_(is_owner && thread_rank == 0) {}

  TORCHEXT_INLINE const RowParams& get_params() const { return params_; }
  TORCHEXT_INLINE const RowCoordinates& get_row() const { return row_; }
  // These two are -1 if the classes here include no such label.
  TORCHEXT_INLINE int64_t get_label_class_index() const { return label_class_index_; }
  TORCHEXT_INLINE int64_t get_separated_class_index() const { return separated_class_index_; }
  TORCHEXT_INLINE bool is_writer() const { return is_writer_; }

  // Whether this thread stores a result for the row or for one of its labels.
  TORCHEXT_INLINE bool has_results() const {
    return is_writer_ || (is_owner_ && thread_rank_ < params_.label_count);
  }

  TORCHEXT_INLINE bool is_ignored() const { return params_.label_count == 1 && label_ == kNoLabel; }
  TORCHEXT_INLINE ComputeType is_valid_row() const { return ComputeType(label_ != kNoLabel); }
  TORCHEXT_INLINE static bool has_only_valid_labels() { return false; }
  TORCHEXT_INLINE ComputeType load_temperature() const {
    return ComputeType(params_.read_temperature(row_));
  }

  TORCHEXT_INLINE ComputeType load(const TensorRef& ref) const {
    return ref.load_float<ComputeType>(ref.get_offset(row_, k_));
  }

  TORCHEXT_INLINE ComputeType load(const PerRowRef& ref) const {
    return ref.is_present() ? *ref.get_pointer<ComputeType>(ref.get_offset(row_, k_))
                            : ComputeType(ref.float_constant);
  }

  TORCHEXT_INLINE void store(const PerRowRef& ref, ComputeType value) const {
    if (is_writer_ && ref.is_present())
      *ref.get_pointer<ComputeType>(ref.get_offset(row_, k_)) = value;
  }

  TORCHEXT_INLINE ComputeType load_at_label(const TensorRef& operand) const {
    if (label_class_index_ < 0) return 0;
    return operand.load_float<ComputeType>(operand.get_offset(row_, label_class_index_));
  }

  TORCHEXT_INLINE static ComputeType align_row(ComputeType value) { return value; }

  // The group's threads divide the labels among them.
  template <class F>
  TORCHEXT_INLINE void for_each_label(F f) const {
    for (int64_t k = thread_rank_; is_owner_ && k < params_.label_count; k += group_size_) {
      RowAccessor accessor = select_label(k);
      accessor.is_writer_ = true;
      f(accessor);
    }
  }

  template <class F>
  TORCHEXT_INLINE ComputeType sum_over_labels(F f) const {
    CompensatedSum<ComputeType> sum;
    for (int64_t k = 0; k < params_.label_count; ++k) sum.add(f(select_label(k)));
    return sum.get_total();
  }

  // The same row at its k-th label.
  TORCHEXT_INLINE RowAccessor select_label(int64_t k) const {
    RowAccessor accessor = *this;
    accessor.k_ = k;
    if (k > 0) {
      accessor.label_ = params_.read_label(row_, k);
      accessor.label_class_index_ = find_class_index(accessor.label_);
    }
    return accessor;
  }

 private:
  TORCHEXT_INLINE int64_t find_class_index(int64_t label) const {
    const uint64_t class_index = params_.get_local_class_index(label);
    return class_index < uint64_t(params_.class_count) ? int64_t(class_index) : -1;
  }

  const RowParams& params_;
  RowCoordinates row_;
  int64_t label_, label_class_index_, separated_class_index_, k_ = 0;
  int thread_rank_, group_size_;
  bool is_owner_, is_writer_;
};

}  // namespace torchext
