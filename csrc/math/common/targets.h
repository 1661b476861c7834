// What a cross-entropy is measured against: the weighted targets
//   u[c] = weight[c] * ((1 - label_smoothing) * target[c] + label_smoothing / class_count).
// They have a dense part (soft labels, smoothing), which is loaded tile by tile, and a part at the
// label, which is one value for each row.
#pragma once

#include "core/row_op.h"

namespace torchext {

struct Targets {
  bool is_soft = false;  // Otherwise the targets are class indices, in RowParams::labels.
  double on_value = 1;   // 1 - label_smoothing
  double off_value = 0;  // label_smoothing / class_count
  PerClassInput<struct DenseTargetsTag> dense;  // Soft labels in memory, and u after load_dense.
  ClassVector<struct WeightTag> weight;
  TensorRef weight_at_label;  // For each row of a shard, whose `weight` may lack the label.

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    visit(is_soft, false);
    visit(off_value, 0);
    visit(dense, nullptr);
    visit(weight_at_label, nullptr);
  }

  TORCHEXT_INLINE bool is_dense() const { return is_soft || off_value != 0; }

  template <class Tile, class Vector = ValueTypeOf<Tile>>
  TORCHEXT_INLINE void load_dense(Tile& tile) const {
    const Vector on = Vector(on_value), off = Vector(off_value);
    if (is_soft) {
      tile.load(dense);
      if (off_value != 0) tile.set(dense, [&](Vector t) { return fma(t, on, off); }, dense);
    } else {
      tile.set(dense, [&] { return off; });
    }
    if (weight.is_present()) {
      tile.load(weight);
      tile.set(dense, [](Vector w, Vector t) { return multiply_or_zero(w, t); }, weight, dense);
    }
  }

  // The row's term of a mean's divisor: its label's weight, 1 for soft labels, and 0 if ignored.
  template <class Accessor, class Vector>
  TORCHEXT_INLINE Vector load_divisor_term(const Accessor& accessor, Vector is_valid_row) const {
    if (weight_at_label.is_present())
      return multiply_or_zero(is_valid_row, accessor.load(weight_at_label));
    return !is_soft && weight.is_present() ? accessor.load_at_label(weight) : is_valid_row;
  }

  // The part of u at the label.
  template <class Vector>
  TORCHEXT_INLINE Vector get_label_weight(Vector divisor_term) const {
    return is_soft ? Vector(0) : divisor_term * Vector(on_value);
  }

  // `grad` has the gradient with respect to u, after load_dense. A term of weight 0 has no
  // non-finite gradient, such as that of a logit of -inf.
  template <class Tile, class Grad, class Vector = ValueTypeOf<Tile>>
  TORCHEXT_INLINE void store_grad_soft_labels(Tile& tile, const Grad& grad) const {
    const auto zero_if_unused = [](Vector u, Vector g) {
      return select((u != Vector(0)) | (abs(g) < infinity<Vector>()), g, Vector(0));
    };
    tile.set(grad, zero_if_unused, dense, grad);
    if (weight.is_present())
      tile.set(grad, [](Vector w, Vector g) { return multiply_or_zero(w, g); }, weight, grad);
    tile.store(grad);
  }
};

}  // namespace torchext
