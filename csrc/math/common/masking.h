// Excluding rows and classes from a computation.
#pragma once

#include "core/row_op.h"
#include "math/sampling/threshold.h"

namespace torchext {

template <class Vector>
TORCHEXT_INLINE Vector select_valid(Vector is_valid_row, Vector value,
                                    Vector placeholder = Vector(0)) {
  return select(is_valid_row != Vector(0), value, placeholder);
}

// Whether every row of the vector is ignored.
template <class Vector>
TORCHEXT_INLINE bool is_skipped(Vector is_valid_row) {
  return !any(is_valid_row != Vector(0));
}

// Calls f with a function that equals multiply_or_zero for these per-row weights. Without a 0
// among them it is a plain product, which saves a selection for each element.
template <class F, class... Vectors>
TORCHEXT_INLINE void dispatch_multiply(F f, const Vectors&... weights) {
  if (!any(((weights == Vectors(0)) | ...)))
    return f([](const auto& weight, const auto& value) { return weight * value; });
  f([](const auto& weight, const auto& value) { return multiply_or_zero(weight, value); });
}

template <class Tile, class Output>
TORCHEXT_INLINE void store_zeros(Tile& tile, const Output& output) {
  if (!output.is_present()) return;
  tile.set(output, [] { return ValueTypeOf<Tile>(0); });
  tile.store(output);
}

// The `mask` and `lengths` of the softmax operators.
struct ClassMask {
  MaskRef<struct MaskTag> mask;
  PrefixMaskRef<struct LengthsTag> lengths;
  bool has_lengths = false;  // They may be a constant.

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    visit(mask, nullptr);
    visit(has_lengths, false);
  }

  template <class Tile, class Ref, class Vector>
  TORCHEXT_INLINE void masked_fill(Tile& tile, const Ref& operand, Vector fill_value) const {
    const auto fill = [&](Vector x, Vector is_unmasked) {
      return select(is_unmasked != Vector(0), x, fill_value);
    };
    if (mask.is_present()) {
      tile.load(mask);
      tile.set(operand, fill, operand, mask);
    }
    if (has_lengths) {
      tile.load(lengths);
      tile.set(operand, fill, operand, lengths);
    }
  }
};

// Each row's Threshold, as a sampler found it.
struct ThresholdMask {
  bool is_enabled = false;
  TensorRef value;
  PrefixMaskRef<struct TieEndIndexTag> tie_end_index;

  // Sets the logits below the threshold to -inf. NaN stays NaN.
  template <class Tile, class Logits, class Vector>
  TORCHEXT_INLINE void apply_threshold(Tile& tile, const Logits& logits, Vector threshold) const {
    if (!is_enabled) return;
    tile.load(tie_end_index);
    const auto mask_logit = [&](Vector x, Vector wins_tie) {
      return select(is_below_threshold(x, threshold, wins_tie == Vector(0)), -infinity<Vector>(),
                    x);
    };
    tile.set(logits, mask_logit, logits, tie_end_index);
  }
};

}  // namespace torchext
