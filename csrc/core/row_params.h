// The per-row arguments that a backend reads and validates for every row operator.
#pragma once

#include "core/row_layout.h"

namespace torchext {

// The label of a row that is ignored, masked or invalid.
inline constexpr int64_t kNoLabel = -1;

struct RowParams : RowLayout {
  TensorRef temperature{.float_constant = 1};
  TensorRef row_mask{.integer_constant = 1};
  TensorRef labels;
  int64_t label_count = 1;  // For each row.
  int64_t ignore_index = kNoLabel;
  // A tile's sum_without_label omits the row's one label. Otherwise it is an ordinary sum.
  bool separates_label = false;
  // A shard has class_count of vocab_size classes, from vocab_start on.
  int64_t vocab_start = 0, vocab_size = 0;

  TORCHEXT_INLINE double read_temperature(const RowCoordinates& row) const {
    const double value = temperature.load_float<double>(temperature.get_offset(row));
    if (value > 0 && value < infinity<double>()) return value;
    report_error(DataError::kTemperature, row, value);
    return 1;
  }

  TORCHEXT_INLINE int64_t read_length(const TensorRef& lengths, const RowCoordinates& row) const {
    const int64_t value = lengths.load_integer(lengths.get_offset(row));
    if (value >= 0 && value <= class_count) return value;
    report_error(DataError::kLength, row, double(value));
    return 0;
  }

  // The row's k-th label. Without labels, a valid row has label 0.
  TORCHEXT_INLINE int64_t read_label(const RowCoordinates& row, int64_t k) const {
    if (!row_mask.load_bits(row_mask.get_offset(row)) || k >= label_count) return kNoLabel;
    if (!labels.is_present()) return 0;
    const int64_t offset = labels.get_offset(row, k);
    return is_floating(labels.dtype) ? check_label(labels.load_float<double>(offset), row)
                                     : check_label(labels.load_integer(offset), row);
  }

  // At least class_count if the label is kNoLabel or in another shard.
  TORCHEXT_INLINE uint64_t get_local_class_index(int64_t label) const {
    return uint64_t(label - vocab_start);
  }

  // Returns the class index that a stored label represents, or kNoLabel.
  template <class T>
  TORCHEXT_INLINE int64_t check_label(T stored, const RowCoordinates& row) const {
    int64_t label;
    if constexpr (std::is_integral_v<T>) {
      label = int64_t(stored);
    } else {
      const double value = convert<double>(stored);
      label = abs(value) < 0x1p62 && double(int64_t(value)) == value ? int64_t(value) : INT64_MIN;
    }
    if (label == ignore_index) return kNoLabel;
    if (label >= 0 && label < vocab_size) return label;
    report_error(DataError::kLabel, row, convert<double>(stored));
    return kNoLabel;
  }
};

}  // namespace torchext
