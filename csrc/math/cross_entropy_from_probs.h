// Cross-entropy from probabilities: -sum(u * log(max(p, eps))), with u as in common/targets.h.
#pragma once

#include "math/common/loss_reduction.h"
#include "math/common/targets.h"

namespace torchext {

struct FromProbsParams : LossParams {
  Targets targets;
  double eps = 0;
};

template <class Vector>
TORCHEXT_INLINE Vector compute_nll(Vector p, Vector eps) {
  return -log(clamp_min(p, eps));
}

template <class Vector>
TORCHEXT_INLINE Vector compute_grad_nll(Vector p, Vector eps) {
  return select(p < eps, Vector(0), Vector(-1) / p);
}

// Class indices need one element of each row, so this functor has no pass over tiles.
struct FromProbs : FromProbsParams {
  static constexpr bool kIsLoss = true, kVectorizable = false;

  template <class Vector>
  struct Row {
    Vector divisor_term;
  };

  TORCHEXT_INLINE auto get_tile_operands() const { return list_operands(input); }
  TORCHEXT_INLINE bool reads_labels_only() const { return true; }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {targets.load_divisor_term(accessor, accessor.is_valid_row())};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>&) const {
    const Vector nll = compute_nll(accessor.load_at_label(input), Vector(eps));
    accessor.store(row_loss, multiply_or_zero(row.divisor_term, nll));
    accessor.store(divisor_term, row.divisor_term);
  }
};

struct FromProbsSoftLabels : FromProbsParams {
  static constexpr bool kIsLoss = true;

  template <class Vector>
  struct Row {
    Vector is_valid_row;
  };

  template <class Vector>
  struct State {
    Vector loss;
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, targets.dense, targets.weight);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {accessor.is_valid_row()};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>&) const {
    tile.load(input);
    targets.load_dense(tile);
    const auto compute_term = [eps = Vector(eps)](Vector u, Vector p) {
      return multiply_or_zero(u, compute_nll(p, eps));
    };
    return {tile.sum(compute_term, targets.dense, input)};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    accessor.store(row_loss, multiply_or_zero(row.is_valid_row, state.loss));
    accessor.store(divisor_term, row.is_valid_row);
  }
};

struct FromProbsBackward : FromProbsParams {
  static constexpr bool kHasMapPass = true;

  PerClassOutput<struct GradInputTag> grad_input;
  PerClassOutput<struct GradTargetTag> grad_target;

  template <class Vector>
  struct Row {
    Vector grad_scale, grad_at_label;
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, grad_input, targets.dense, targets.weight, grad_target);
  }

  TORCHEXT_INLINE bool reads_labels_only() const { return !targets.is_soft; }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    const Vector grad_scale = multiply_or_zero(
        targets.load_divisor_term(accessor, accessor.is_valid_row()), load_grad_row_loss(accessor));
    if (targets.is_soft) return {grad_scale, Vector(0)};
    return {grad_scale, multiply_or_zero(grad_scale, compute_grad_nll(accessor.load_at_label(input),
                                                                      Vector(eps)))};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row) const {
    if (targets.is_soft) {
      tile.load(input);
      targets.load_dense(tile);
      const auto compute_grad_input = [&row, eps = Vector(eps)](Vector u, Vector p) {
        return multiply_or_zero(multiply_or_zero(row.grad_scale, u), compute_grad_nll(p, eps));
      };
      tile.set(grad_input, compute_grad_input, targets.dense, input);
      if (grad_target.is_present()) {
        const auto compute_grad_target = [&row, eps = Vector(eps)](Vector p) {
          return multiply_or_zero(row.grad_scale, compute_nll(p, eps));
        };
        tile.set(grad_target, compute_grad_target, input);
        targets.store_grad_soft_labels(tile, grad_target);
      }
    } else {
      tile.set(grad_input, [] { return Vector(0); });
      tile.add_at_label(grad_input, Vector(0), row.grad_at_label);
    }
    tile.store(grad_input);
  }
};

}  // namespace torchext
