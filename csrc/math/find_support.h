// Removes the duplicates from each row's support, and finds the row's labels in it.
#pragma once

#include "core/row_params.h"
#include "math/common/class_hash.h"

namespace torchext {

// For for_each_row.
struct FindSupport : RowParams {
  TensorRef support;
  int64_t support_size = 0;
  // These outputs have a value for each entry of the support, and at least one. Padding has class
  // 0. It includes a duplicate, and every entry of a row whose labels are all ignored.
  TensorRef classes, is_padding;
  // These have one for each label. A label that is neither ignored nor in the support is excluded.
  // It gets the position of another class, so that its row still has an entropy.
  TensorRef positions, is_excluded;
  TensorRef slots;  // A row's hash table, whose slots have 0 or one more than a position.

  TORCHEXT_INLINE int64_t get_max_slot_count() const { return 2 * support_size + 1; }

  TORCHEXT_INLINE void operator()(const RowCoordinates& row) const {
    int64_t* const row_classes = classes.get_pointer<int64_t>(classes.get_offset(row));
    bool* const padding_flags = is_padding.get_pointer<bool>(is_padding.get_offset(row));
    const int64_t size = support_size, entry_count = copy_support(row, row_classes);
    // Few collisions save mispredicted branches, and a padded row clears only a part of its table.
    const uint32_t slot_count =
        uint32_t(4 * entry_count < 2 * size ? 4 * entry_count + 1 : get_max_slot_count());
    uint32_t* const table = slots.get_pointer<uint32_t>(slots.get_offset(row));
    for (uint32_t i = 0; i < slot_count; ++i) table[i] = 0;
    const auto find_slot = [=](int64_t class_index) -> uint32_t& {
      uint32_t slot = hash_class(class_index, slot_count);
      while (table[slot] != 0 && row_classes[table[slot] - 1] != class_index)
        slot = slot + 1 < slot_count ? slot + 1 : 0;
      return table[slot];
    };
    int64_t other_position = kNoLabel;
    for (int64_t i = 0; i < size; ++i) {
      if (row_classes[i] < 0) continue;
      uint32_t& slot = find_slot(row_classes[i]);
      if (slot == 0) {
        slot = uint32_t(i + 1), other_position = i;
      } else {
        row_classes[i] = -1;
      }
    }
    bool has_label = false;
    for (int64_t k = 0; k < label_count; ++k) {
      const int64_t label = read_label(row, k);
      const int64_t position = label == kNoLabel ? kNoLabel : int64_t{find_slot(label)} - 1;
      const bool is_missing = label != kNoLabel && position == kNoLabel;
      *positions.get_pointer<int64_t>(positions.get_offset(row, k)) =
          is_missing ? other_position : position;
      *is_excluded.get_pointer<bool>(is_excluded.get_offset(row, k)) = is_missing;
      has_label |= label != kNoLabel;
    }
    for (int64_t i = 0; i < (size > 0 ? size : 1); ++i) {
      const bool is_unused = !has_label | (row_classes[i] < 0);
      padding_flags[i] = is_unused;
      row_classes[i] = is_unused ? 0 : row_classes[i];
    }
  }

 private:
  // Returns the number of entries that are not padding.
  TORCHEXT_INLINE int64_t copy_support(const RowCoordinates& row, int64_t* row_classes) const {
    const int64_t offset = support.get_offset(row), stride = support.class_stride,
                  size = support_size;
    row_classes[0] = -1;
    if (support.dtype == Dtype::kInt64) {
      const int64_t* entries = support.get_pointer<int64_t>(0);
      for (int64_t i = 0; i < size; ++i) row_classes[i] = entries[offset + i * stride];
    } else {
      for (int64_t i = 0; i < size; ++i) row_classes[i] = support.load_integer(offset + i * stride);
    }
    int64_t entry_count = 0, highest = -1;
    for (int64_t i = 0; i < size; ++i) {
      entry_count += row_classes[i] >= 0;
      highest = row_classes[i] > highest ? row_classes[i] : highest;
    }
    if (highest >= class_count) report_error(DataError::kSupport, row, double(highest));
    return entry_count;
  }
};

}  // namespace torchext
