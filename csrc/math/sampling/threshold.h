// Top-k, top-p and min-p reduce to one threshold for each row, so nothing is sorted.
#pragma once

#include "core/scalar_math.h"

namespace torchext {

// Among equal logits, those of lower index win. NaN is not below any threshold.
template <class Vector, class Mask>
TORCHEXT_INLINE Mask is_below_threshold(Vector x, Vector threshold, Mask loses_tie) {
  return (x < threshold) | ((x == threshold) & loses_tie);
}

// Selects the classes above `value`, and those equal to it with an index below tie_end_index.
template <class ComputeType>
struct Threshold {
  ComputeType value;
  int64_t tie_end_index;

  TORCHEXT_INLINE static Threshold make_empty() { return {infinity<ComputeType>(), 0}; }

  TORCHEXT_INLINE bool selects(ComputeType x, int64_t class_index) const {
    return !is_below_threshold(x, value, class_index >= tie_end_index);
  }

  // Whether the class is selected and has a probability above 0.
  TORCHEXT_INLINE bool supports(ComputeType x, int64_t class_index) const {
    return x > -infinity<ComputeType>() && selects(x, class_index);
  }
};

// Selects the classes above `value`, and the first tie_count of those equal to it.
template <class ComputeType>
struct ThresholdCount {
  static constexpr int64_t kAllTies = INT64_MAX;

  ComputeType value = -infinity<ComputeType>();
  int64_t tie_count = kAllTies;

  // Of `count` classes at `value`, removes up to removable_count, but never all.
  TORCHEXT_INLINE static ThresholdCount remove_ties(ComputeType value, int64_t count,
                                                    int64_t removable_count) {
    const int64_t removed_count = removable_count < count ? removable_count : count - 1;
    return {value, removed_count > 0 ? count - removed_count : kAllTies};
  }

  // Removes as many as removable_weight covers.
  TORCHEXT_INLINE static ThresholdCount break_ties(ComputeType value, int64_t count,
                                                   double class_weight, double removable_weight) {
    return remove_ties(
        value, count,
        int64_t(maximum(minimum(removable_weight / class_weight, double(count)), 0.0)));
  }

  TORCHEXT_INLINE bool has_all_ties() const { return tie_count == kAllTies; }
};

// One row's options.
struct Filters {
  double temperature;
  int64_t top_k;  // 0 disables it.
  double top_p, min_p;

  TORCHEXT_INLINE bool is_disabled() const { return top_k == 0 && top_p == 1 && min_p == 0; }

  // A backend's Selector finds the order statistics:
  //   ThresholdCount find_top_k_top_p(k, p)        top-p among the classes that top-k selects
  //   int64_t find_tie_end_index(ThresholdCount)   one past the last selected tie
  template <class ComputeType, class Selector>
  TORCHEXT_INLINE Threshold<ComputeType> find_threshold(Selector& selector, ComputeType row_max,
                                                        int64_t class_count) const {
    ThresholdCount<ComputeType> found{row_max, 1};
    if (top_k != 1) found = selector.find_top_k_top_p(top_k, top_p);
    if (min_p > 0) {
      // Renormalization preserves ratios, so this step does not depend on the others.
      const double exact = row_max + temperature * log(min_p);
      const ComputeType lowest = ComputeType(exact) < exact
                                     ? std::nextafter(ComputeType(exact), infinity<ComputeType>())
                                     : ComputeType(exact);
      if (lowest > found.value) found = {lowest};
    }
    const bool has_all_ties = found.has_all_ties() || found.value == -infinity<ComputeType>();
    return {found.value, has_all_ties ? class_count : selector.find_tie_end_index(found)};
  }
};

}  // namespace torchext
