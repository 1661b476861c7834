// Checks the per-row data of a loss and weights its rows, without reading the logits.
#pragma once

#include "math/common/loss_reduction.h"

namespace torchext {

// For for_each_row. Every row's loss is 0, so a LossReduction gives only its two divisors.
struct ReduceTargets : LossParams {
  TensorRef weight{.float_constant = 1};
  TensorRef lengths;

  TORCHEXT_INLINE void operator()(const RowCoordinates& row) const {
    // Each read reports an invalid value.
    read_temperature(row);
    read_length(lengths, row);
    int64_t label = kNoLabel;
    for (int64_t k = 0; k < label_count; ++k) label = read_label(row, k);

    const auto store = [&](const PerRowRef& ref, double value) {
      ref.store_float(ref.get_offset(row), value);
    };
    const bool is_valid_row = label != kNoLabel;
    store(row_loss, 0);
    store(divisor_term,
          is_valid_row ? weight.load_float<double>(weight.get_offset(row, label)) : 0);
    store(z_loss_term, 0);
    store(z_loss_weight, is_valid_row);
  }
};

}  // namespace torchext
