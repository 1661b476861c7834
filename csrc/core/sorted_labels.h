// Finds a row's labels that fall in a GPU's tile, without scanning all of them for every tile. A
// functor that calls add_at_labels has one, named sorted_labels, and its amounts in grad_log_prob.
// A CPU reads those to group the labels by tile.
#pragma once

#include "core/row_params.h"

namespace torchext {

struct SortedLabels {
  bool is_enabled = false;
  // int64: the result of a stable sort of each row's labels, and their indices before it.
  TensorRef values, indices;

  // Calls f(k) for at least every k whose label is among the classes [class_begin, class_end).
  // Equal labels come in the order of k.
  template <class F>
  TORCHEXT_INLINE void for_each_candidate(const RowParams& params, const RowCoordinates& row,
                                          int64_t class_begin, int64_t class_end, F f) const {
    const int64_t begin = is_enabled ? find_lower_bound(params, row, class_begin) : 0;
    const int64_t end = is_enabled ? find_lower_bound(params, row, class_end) : params.label_count;
    for (int64_t i = begin; i < end; ++i)
      f(is_enabled ? *indices.get_pointer<int64_t>(indices.get_offset(row, i)) : i);
  }

 private:
  TORCHEXT_INLINE int64_t find_lower_bound(const RowParams& params, const RowCoordinates& row,
                                           int64_t class_index) const {
    int64_t low = 0, high = params.label_count;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (*values.get_pointer<int64_t>(values.get_offset(row, middle)) <
          params.vocab_start + class_index) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace torchext
