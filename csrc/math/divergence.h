// Kullback-Leibler and Jensen-Shannon divergences between two rows of logits.
// q is the softmax of the input and p that of the target.
#pragma once

#include "math/common/loss_reduction.h"
#include "math/common/online_softmax.h"
#include "math/common/softcap.h"

namespace torchext {

enum class DivergenceMode { kKl, kJs };

template <class Vector>
struct DivergenceRow {
  TemperatureScale<Vector> scale;
  Vector is_valid_row;
  SoftmaxStatistics<Vector> q, p;
};

struct DivergenceParams : LossParams {
  static constexpr bool kSkipsIgnoredRows = true, kHasTypedKernels = true;

  DivergenceMode mode;
  double beta;  // JS measures against the mixture m = beta * p + (1 - beta) * q.
  PerClassInput<struct TargetTag> target;
  Softcap input_softcap, target_softcap;
  PerRowRef input_max, target_max, input_sum_exp, target_sum_exp;
  // KL saves KL(p || q) in the first. JS saves KL(p || m) and KL(q || m).
  PerRowRef target_divergence, input_divergence;

  StatisticList get_statistics() {
    return {&input_max,         &target_max,
            &input_sum_exp,     &target_sum_exp,
            &target_divergence, mode == DivergenceMode::kJs ? &input_divergence : nullptr};
  }

  TORCHEXT_INLINE auto get_tile_operands() const { return list_operands(input, target); }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    visit(input_softcap.cap, 0);
    visit(target_softcap.cap, 0);
  }

  template <class Tile>
  TORCHEXT_INLINE void load_logits(Tile& tile) const {
    input_softcap.load_capped(tile, input);
    target_softcap.load_capped(tile, target);
  }

  template <class Accessor, class Vector, class State>
  TORCHEXT_INLINE void store_statistics(Accessor& accessor, DivergenceRow<Vector>& row,
                                        const State& state) const {
    row.q = SoftmaxStatistics<Vector>::make(state.row_max, state.input_sum_exp, row.is_valid_row);
    row.p =
        SoftmaxStatistics<Vector>::make(state.target_max, state.target_sum_exp, row.is_valid_row);
    accessor.store(input_max, row.q.row_max);
    accessor.store(input_sum_exp, row.q.sum_exp);
    accessor.store(target_max, row.p.row_max);
    accessor.store(target_sum_exp, row.p.sum_exp);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void store_loss(Accessor& accessor, Vector is_valid_row,
                                  Vector divergence) const {
    accessor.store(row_loss, multiply_or_zero(is_valid_row, clamp_min(divergence, Vector(0))));
    accessor.store(divisor_term, is_valid_row);
  }
};

// KL(p || q) = sum(p * log_ratio) / T + log(input_sum_exp / target_sum_exp), where log_ratio is the
// target's logit less the input's, each relative to its own maximum.
struct KlDiv : DivergenceParams {
  static constexpr int kMaxCount = 2;
  static constexpr bool kIsLoss = true;

  template <class Vector>
  using Row = DivergenceRow<Vector>;

  template <class Vector>
  struct State {
    Vector row_max, target_max, input_sum_exp, target_sum_exp, exp_dot_log_ratio;
  };

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_scale(accessor), accessor.is_valid_row()};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {};
    load_logits(tile);
    const Vector x_max = compute_tile_max(tile, input), y_max = compute_tile_max(tile, target);
    const auto compute_terms = [&](Vector x, Vector y) {
      const Vector e = row.scale.exp(y - y_max);
      return Array<Vector, 3>{row.scale.exp(x - x_max), e,
                              multiply_log_ratio(e, (y - y_max) - (x - x_max))};
    };
    const Array<Vector, 3> sums = tile.sum(compute_terms, input, target);
    return {x_max, y_max, sums[0], sums[1], sums[2]};
  }

  template <class Vector>
  TORCHEXT_INLINE void rescale_state(const Row<Vector>& row, State<Vector>& state,
                                     const State<Vector>& merged) const {
    const Vector input_shift = state.row_max - merged.row_max;
    const Vector target_shift = state.target_max - merged.target_max;
    const Vector factor = row.scale.exp(target_shift), dot = state.exp_dot_log_ratio;
    const Vector shifted_dot =
        dot + multiply_or_zero(state.target_sum_exp, target_shift - input_shift);
    state.exp_dot_log_ratio =
        select(dot == infinity<Vector>(), dot, multiply_or_zero(factor, shifted_dot));
    state.target_sum_exp = state.target_sum_exp * factor;
    state.input_sum_exp = state.input_sum_exp * row.scale.exp(input_shift);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    store_statistics(accessor, row, state);
    const Vector divergence =
        fma(select_valid(row.is_valid_row, state.exp_dot_log_ratio) / row.p.sum_exp,
            row.scale.inverse_temperature, log(row.q.sum_exp / row.p.sum_exp));
    accessor.store(target_divergence, divergence);
    store_loss(accessor, row.is_valid_row, divergence);
  }

  // A class with q = 0 and p > 0 makes the divergence infinite, even if p underflows.
  template <class Vector>
  TORCHEXT_INLINE static Vector multiply_log_ratio(Vector weight, Vector log_ratio) {
    return select(log_ratio == infinity<Vector>(), log_ratio, multiply_or_zero(weight, log_ratio));
  }
};

// One class's probabilities, and the logarithms of their ratios to each other and to the mixture.
// The compiler removes those that a caller does not use.
template <class Vector>
struct Mixture {
  Vector q, p;
  Vector log_p_over_q, log_q_over_m, log_p_over_m;
};

template <class Vector>
struct MixtureRow : DivergenceRow<Vector> {
  Vector input_inverse_sum_exp, target_inverse_sum_exp, log_sum_ratio;

  TORCHEXT_INLINE void invert_sums() {
    input_inverse_sum_exp = Vector(1) / this->q.sum_exp;
    target_inverse_sum_exp = Vector(1) / this->p.sum_exp;
    log_sum_ratio = log(this->q.sum_exp / this->p.sum_exp);
  }

  TORCHEXT_INLINE Mixture<Vector> compute_mixture(Vector x, Vector y, double beta) const {
    const Vector a = x - this->q.row_max, b = y - this->p.row_max;
    const Vector q = this->scale.exp(a) * input_inverse_sum_exp;
    const Vector p = this->scale.exp(b) * target_inverse_sum_exp;
    const Vector log_p_over_q = fma(b - a, this->scale.inverse_temperature, log_sum_ratio);
    // One logarithm serves both: that of the larger probability, whose ratio to m is bounded.
    const auto is_p_larger = log_p_over_q > Vector(0);
    const Vector ratio = exp2(abs(log_p_over_q) * Vector(-kLog2E));
    const Vector larger_weight = select(is_p_larger, Vector(beta), Vector(1 - beta));
    const Vector smaller_weight = select(is_p_larger, Vector(1 - beta), Vector(beta));
    const Vector log_larger_over_m = -log_of_normal(fma(smaller_weight, ratio, larger_weight));
    return {q, p, log_p_over_q,
            select(is_p_larger, log_larger_over_m - log_p_over_q, log_larger_over_m),
            select(is_p_larger, log_larger_over_m, log_larger_over_m + log_p_over_q)};
  }
};

// JS = beta * KL(p || m) + (1 - beta) * KL(q || m).
// The mixture needs the statistics of both rows, so the divergences are sums of the map pass.
struct JsDiv : DivergenceParams {
  static constexpr int kMaxCount = 2, kMapSumCount = 2;
  static constexpr bool kIsLoss = true, kHasMapPass = true;

  template <class Vector>
  using Row = MixtureRow<Vector>;

  template <class Vector>
  struct State {
    Vector row_max, target_max, input_sum_exp, target_sum_exp;
  };

  TORCHEXT_INLINE bool needs_map_sums() const { return true; }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {{load_scale(accessor), accessor.is_valid_row()}};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_tile(Tile& tile, const Row<Vector>& row) const {
    if (!is_skipped(row.is_valid_row)) load_logits(tile);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {};
    const Vector x_max = compute_tile_max(tile, input), y_max = compute_tile_max(tile, target);
    return {x_max, y_max, compute_sum_exp(tile, input, row.scale, x_max),
            compute_sum_exp(tile, target, row.scale, y_max)};
  }

  template <class Vector>
  TORCHEXT_INLINE void rescale_state(const Row<Vector>& row, State<Vector>& state,
                                     const State<Vector>& merged) const {
    state.input_sum_exp = state.input_sum_exp * row.scale.exp(state.row_max - merged.row_max);
    state.target_sum_exp =
        state.target_sum_exp * row.scale.exp(state.target_max - merged.target_max);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    store_statistics(accessor, row, state);
    row.invert_sums();
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE Array<Vector, 2> map_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {Vector(0), Vector(0)};
    const auto compute_terms = [&row, beta = beta](Vector x, Vector y) {
      const auto m = row.compute_mixture(x, y, beta);
      return Array<Vector, 2>{multiply_or_zero(m.q, m.log_q_over_m),
                              multiply_or_zero(m.p, m.log_p_over_m)};
    };
    return tile.sum(compute_terms, input, target);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void store_map_sums(Accessor& accessor, const Row<Vector>& row,
                                      Array<Vector, 2> sums) const {
    // The sums can miss a NaN in the other argument, and are 0 in a row without classes.
    const Vector nan_or_zero = Vector(0) * row.log_sum_ratio;
    const Vector kl_q_m = sums[0] + nan_or_zero, kl_p_m = sums[1] + nan_or_zero;
    accessor.store(input_divergence, multiply_or_zero(row.is_valid_row, kl_q_m));
    accessor.store(target_divergence, multiply_or_zero(row.is_valid_row, kl_p_m));
    store_loss(accessor, row.is_valid_row, fma(Vector(beta), kl_p_m, Vector(1 - beta) * kl_q_m));
  }
};

struct DivergenceBackwardParams : WithGradTemperature<DivergenceParams> {
  PerRowRef input_mean_logit, target_mean_logit;
  PerClassOutput<struct GradInputTag> grad_input;
  PerClassOutput<struct GradTargetTag> grad_target;
};

// For KL: (q - p) / T to the input, and p * (log(p / q) - KL) / T to the target.
// For JS: (1 - beta) * q * (log(q / m) - KL(q || m)) / T to the input, and likewise to the target.
template <bool kIsJs>
struct DivergenceBackward : DivergenceBackwardParams {
  template <class Vector>
  struct Row : MixtureRow<Vector> {
    Vector grad_scale, input_divergence, target_divergence, input_mean_logit, target_mean_logit;
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, grad_input, target, grad_target);
  }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    DivergenceParams::visit_default_options(visit);
    visit(grad_output, Dtype::kFloat32);
    visit(grad_target, nullptr);
    visit(grad_temperature, nullptr);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    Row<Vector> row{{{load_scale(accessor),
                      accessor.is_valid_row(),
                      {accessor.load(input_max), accessor.load(input_sum_exp)},
                      {accessor.load(target_max), accessor.load(target_sum_exp)}}}};
    row.invert_sums();
    row.grad_scale =
        row.scale.apply_backward(multiply_or_zero(row.is_valid_row, load_grad_row_loss(accessor)));
    row.input_divergence = accessor.load(input_divergence);
    row.target_divergence = accessor.load(target_divergence);
    row.input_mean_logit = accessor.load(input_mean_logit);
    row.target_mean_logit = accessor.load(target_mean_logit);
    return row;
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE Array<Vector, 1> map_tile(Tile& tile, const Row<Vector>& row) const {
    if (!any(row.grad_scale != Vector(0))) {
      store_zeros(tile, grad_input);
      store_zeros(tile, grad_target);
      return {Vector(0)};
    }
    load_logits(tile);
    const auto compute_grads = [&row, beta = beta](Vector x, Vector y) -> Array<Vector, 2> {
      const auto m = row.compute_mixture(x, y, beta);
      if constexpr (kIsJs) {
        const Vector grad_q = multiply_or_zero(m.q, m.log_q_over_m - row.input_divergence);
        const Vector grad_p = multiply_or_zero(m.p, m.log_p_over_m - row.target_divergence);
        return {multiply_or_zero(row.grad_scale * Vector(1 - beta), grad_q),
                multiply_or_zero(row.grad_scale * Vector(beta), grad_p)};
      } else {
        const Vector grad_p = multiply_or_zero(m.p, m.log_p_over_q - row.target_divergence);
        return {multiply_or_zero(row.grad_scale, m.q - m.p),
                multiply_or_zero(row.grad_scale, grad_p)};
      }
    };
    Vector dot = Vector(0);
    if (grad_target.is_present() || needs_map_sums()) {
      tile.set_pair(grad_input, grad_target, compute_grads, input, target);
      dot =
          compute_grad_dot_logits(tile, grad_input, input, row.q.row_max, row.input_mean_logit) +
          compute_grad_dot_logits(tile, grad_target, target, row.p.row_max, row.target_mean_logit);
      target_softcap.apply_backward(tile, grad_target, target);
      tile.store(grad_target);
    } else {
      tile.set(
          grad_input, [&](Vector x, Vector y) { return compute_grads(x, y)[0]; }, input, target);
    }
    input_softcap.apply_backward(tile, grad_input, input);
    tile.store(grad_input);
    return {dot};
  }
};

}  // namespace torchext
