// Cross-entropy from logits. With the weighted targets u of common/targets.h:
//   loss       = sum(u) * log(sum_exp) - sum(u * (x - row_max)) / T
//   grad_input = (sum(u) * softmax - u) / T
#pragma once

#include "math/common/loss_reduction.h"
#include "math/common/online_softmax.h"
#include "math/common/softcap.h"
#include "math/common/targets.h"

namespace torchext {

// sum_exp lacks a separated label's term. The last two cover only the dense part of u.
template <class Vector>
struct CrossEntropyState {
  Vector row_max, sum_exp, target_weight_sum, target_dot_logits;
};

// What the backward pass needs of the forward pass.
template <class Vector>
struct CrossEntropyStatistics {
  LogSoftmaxStatistics<Vector> softmax;
  Vector target_weight_sum;
};

// The parameters of every cross-entropy functor, and the forward formulas that several share.
struct CrossEntropyParams : LossParams {
  Targets targets;
  Softcap softcap;
  double z_loss = 0;
  TensorRef row_weight{.float_constant = 1};  // No divisor includes it.
  PerRowRef row_max, tail_sum, target_weight_sum;

  StatisticList get_statistics() {
    return {&row_max, &tail_sum, targets.is_dense() ? &target_weight_sum : nullptr};
  }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    targets.visit_default_options(visit);
    visit(separates_label, true);
    visit(softcap.cap, 0);
    visit(grad_output, Dtype::kFloat32);
    visit(row_weight, Dtype::kFloat32);
  }

  TORCHEXT_INLINE bool needs_full_state() const { return targets.is_dense(); }

  // The tile must have the capped logits.
  template <class Tile, class Vector>
  TORCHEXT_INLINE CrossEntropyState<Vector> reduce_logits(Tile& tile,
                                                          TemperatureScale<Vector> scale) const {
    if (targets.is_dense()) targets.load_dense(tile);
    const Vector tile_max = compute_tile_max(tile, input);
    if (targets.is_dense()) return reduce_dense(tile, scale, tile_max);
    return {tile_max, compute_sum_exp_without_label(tile, input, scale, tile_max), Vector(0),
            Vector(0)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE CrossEntropyState<Vector> reduce_dense(Tile& tile, TemperatureScale<Vector> scale,
                                                         Vector tile_max) const {
    const auto compute_terms = [&](Vector x, Vector u) {
      const Array<Vector, 2> terms = compute_target_terms(x - tile_max, u);
      return Array<Vector, 3>{scale.exp(x - tile_max), terms[0], terms[1]};
    };
    const Array<Vector, 3> sums = tile.sum(compute_terms, input, targets.dense);
    return {tile_max, sums[0], sums[1], sums[2]};
  }

  // Of target_weight_sum and target_dot_logits.
  template <class Vector>
  TORCHEXT_INLINE static Array<Vector, 2> compute_target_terms(Vector shifted_logit, Vector u) {
    return {u, multiply_or_zero(u, shifted_logit)};
  }

  template <class Row, class State>
  TORCHEXT_INLINE void rescale_state(const Row& row, State& state, const State& merged) const {
    const auto shift = state.row_max - merged.row_max;
    if constexpr (requires { state.exp_dot_logits; }) {
      rescale_entropy_sums(state, row.scale, shift);
    } else {
      state.sum_exp = state.sum_exp * row.scale.exp(shift);
    }
    state.target_dot_logits =
        state.target_dot_logits + multiply_or_zero(state.target_weight_sum, shift);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Vector load_target_logit(Accessor& accessor) const {
    return targets.is_soft ? Vector(0) : softcap.apply(accessor.load_at_label(input));
  }

  // A row that is not `is_read` has an arbitrary state, and gets finite statistics.
  template <class Accessor, class Row, class Vector>
  TORCHEXT_INLINE CrossEntropyStatistics<Vector> store_loss(Accessor& accessor, const Row& row,
                                                            const CrossEntropyState<Vector>& state,
                                                            Vector target_logit,
                                                            Vector is_read) const {
    const Vector shifted_logit = target_logit - state.row_max;
    const Vector label_exp =
        select_valid(row.is_valid_row, compute_label_exp(*this, row.scale, shifted_logit));
    const auto softmax =
        LogSoftmaxStatistics<Vector>::make(state.row_max, state.sum_exp, label_exp, is_read);
    const Vector log_sum_exp_shifted = softmax.compute_log_sum_exp();
    const Vector weight = targets.load_divisor_term(accessor, row.is_valid_row);
    const Vector label_weight = targets.get_label_weight(weight);
    const Vector weight_sum = select_valid(is_read, state.target_weight_sum) + label_weight;
    const Vector dot = select_valid(is_read, state.target_dot_logits) +
                       multiply_or_zero(label_weight, shifted_logit);
    const Vector factor = select_valid(row.is_valid_row, accessor.load(row_weight));
    Vector loss = multiply_or_zero(factor, multiply_or_zero(weight_sum, log_sum_exp_shifted) -
                                               dot * row.scale.inverse_temperature);
    if (z_loss != 0) {
      const Vector logsumexp = compute_logsumexp(row.scale, softmax.row_max, log_sum_exp_shifted);
      const Vector term = multiply_or_zero(factor, Vector(z_loss) * logsumexp * logsumexp);
      // A mean divides this term by the number of valid rows, and not by their weights.
      if (reduction != Reduction::kMean) loss = loss + term;
      accessor.store(z_loss_term, term);
      accessor.store(z_loss_weight, row.is_valid_row);
    }
    accessor.store(row_loss, loss);
    accessor.store(divisor_term, weight);
    return {softmax, weight_sum};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void store_statistics(Accessor& accessor,
                                        const CrossEntropyStatistics<Vector>& statistics) const {
    accessor.store(row_max, statistics.softmax.row_max);
    accessor.store(tail_sum, statistics.softmax.tail_sum);
    accessor.store(target_weight_sum, statistics.target_weight_sum);
  }
};

template <class Vector>
struct CrossEntropyRow {
  TemperatureScale<Vector> scale;
  Vector is_valid_row;
};

struct CrossEntropy : CrossEntropyParams {
  static constexpr int kMaxCount = 1;
  static constexpr bool kIsLoss = true, kSkipsIgnoredRows = true, kHasTypedKernels = true;

  template <class Vector>
  using Row = CrossEntropyRow<Vector>;
  template <class Vector>
  using State = CrossEntropyState<Vector>;

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, targets.dense, targets.weight);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_scale(accessor), accessor.is_valid_row()};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {};
    softcap.load_capped(tile, input);
    return reduce_logits(tile, row.scale);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    store_statistics(
        accessor, store_loss(accessor, row, state, load_target_logit(accessor), row.is_valid_row));
  }
};

// Also writes the softmax, of ignored rows too.
struct SoftmaxWithCrossEntropy : CrossEntropyParams {
  static constexpr int kMaxCount = 1;
  static constexpr bool kIsLoss = true, kHasMapPass = true, kCachesExp = true;

  PerClassOutput<struct OutputTag> softmax;

  template <class Vector>
  struct Row {
    TemperatureScale<Vector> scale;
    Vector is_valid_row, row_max, inverse_sum_exp;
  };

  template <class Vector>
  using State = CrossEntropyState<Vector>;

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, softmax, targets.dense, targets.weight);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_scale(accessor), accessor.is_valid_row()};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    softcap.load_capped(tile, input);
    if (targets.is_dense()) targets.load_dense(tile);
    State<Vector> state{compute_tile_max(tile, input)};
    if (targets.is_dense()) state = reduce_dense(tile, row.scale, state.row_max);
    tile.set(softmax, [&](Vector x) { return row.scale.exp(x - state.row_max); }, input);
    state.sum_exp = tile.sum_without_label([](Vector exponential) { return exponential; }, softmax);
    return state;
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    auto statistics = store_loss(accessor, row, state, load_target_logit(accessor), Vector(1));
    statistics.target_weight_sum = multiply_or_zero(row.is_valid_row, statistics.target_weight_sum);
    store_statistics(accessor, statistics);
    row.row_max = statistics.softmax.row_max;
    row.inverse_sum_exp = Vector(1) / statistics.softmax.get_sum_exp();
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row,
                                const State<Vector>& tile_state) const {
    normalize_cached_exp(tile, softmax, row.scale, tile_state.row_max, row.row_max,
                         row.inverse_sum_exp);
    tile.store(softmax);
  }
};

// grad_input = exp_coefficient * exp((x - row_max) / T) + dense_coefficient * u, plus a term at
// the label.
template <class Vector>
struct CrossEntropyBackwardRow {
  TemperatureScale<Vector> scale;
  Vector row_max, tail_sum, mean_logit;
  Vector grad_row_loss;
  Vector exp_coefficient, dense_coefficient;
  Vector first_at_label, second_at_label;  // A LabelGradient.
  Vector grad_sum;  // Of grad_input over the row, which z_loss makes nonzero.

  TORCHEXT_INLINE Vector compute_exp(Vector x) const { return scale.exp(x - row_max); }

  TORCHEXT_INLINE Vector get_sum_exp() const { return Vector(1) + tail_sum; }

  TORCHEXT_INLINE bool has_zero_grad() const {
    return !any((grad_row_loss != Vector(0)) | (grad_sum != Vector(0)));
  }
};

// The parameters and formulas of every functor with a gradient.
struct CrossEntropyBackwardParams : WithGradTemperature<CrossEntropyParams> {
  PerRowRef mean_logit;
  PerClassOutput<struct GradInputTag> grad_input;
  PerClassOutput<struct GradTargetTag> grad_target;
  PerClassInput<struct GradSoftmaxTag> grad_softmax;

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, grad_input, targets.dense, targets.weight, grad_target);
  }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    CrossEntropyParams::visit_default_options(visit);
    visit(grad_temperature, nullptr);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE CrossEntropyBackwardRow<Vector> load_backward_row(Accessor& accessor) const {
    return make_backward_row(accessor, load_scale(accessor),
                             {{accessor.load(row_max), accessor.load(tail_sum)},
                              targets.is_dense() ? accessor.load(target_weight_sum) : Vector(0)});
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE CrossEntropyBackwardRow<Vector> make_backward_row(
      Accessor& accessor, TemperatureScale<Vector> scale,
      CrossEntropyStatistics<Vector> statistics) const {
    CrossEntropyBackwardRow<Vector> row{scale, statistics.softmax.row_max,
                                        statistics.softmax.tail_sum, accessor.load(mean_logit)};
    const Vector is_valid_row = accessor.is_valid_row();
    const Vector grad = multiply_or_zero(select_valid(is_valid_row, accessor.load(row_weight)),
                                         accessor.load(grad_output));
    const Vector label_weight =
        targets.get_label_weight(targets.load_divisor_term(accessor, is_valid_row));
    row.grad_row_loss = multiply_or_zero(accessor.load(inverse_total_weight), grad);
    const Vector grad_scale = scale.apply_backward(row.grad_row_loss);
    if (z_loss != 0) {
      const Vector logsumexp = compute_logsumexp(scale, row.row_max, log_one_plus(row.tail_sum));
      row.grad_sum =
          multiply_or_zero(scale.apply_backward(grad * accessor.load(inverse_z_loss_weight)),
                           Vector(2 * z_loss) * logsumexp);
    }
    const Vector weight_sum = targets.is_dense() ? statistics.target_weight_sum : label_weight;
    const Vector inverse_sum_exp = Vector(1) / row.get_sum_exp();
    const auto compute_coefficient = [&](Vector weight) {
      return multiply_or_zero(multiply_nonzero(grad_scale, weight) + row.grad_sum, inverse_sum_exp);
    };
    row.exp_coefficient = compute_coefficient(weight_sum);
    row.dense_coefficient = -grad_scale;
    const Vector amount = multiply_or_zero(label_weight, -grad_scale);
    const auto at_label = LabelGradient<Vector>::make(
        amount, row.tail_sum, row.exp_coefficient,
        compute_coefficient(weight_sum - label_weight) + amount * (row.tail_sum * inverse_sum_exp));
    row.first_at_label = at_label.first, row.second_at_label = at_label.second;
    return row;
  }

  // Sets grad_input to the loss's gradient with respect to the capped logits.
  template <class Tile, class Vector>
  TORCHEXT_INLINE void compute_grad_logits(Tile& tile,
                                           const CrossEntropyBackwardRow<Vector>& row) const {
    if (targets.is_dense()) targets.load_dense(tile);
    const auto set_grad = [&](auto multiply) {
      const auto compute_softmax_term = [&](Vector x) {
        return multiply(row.exp_coefficient, row.compute_exp(x));
      };
      if (!targets.is_dense()) return tile.set(grad_input, compute_softmax_term, input);
      const auto compute_grad = [&](Vector x, Vector u) {
        return compute_softmax_term(x) + multiply(row.dense_coefficient, u);
      };
      tile.set(grad_input, compute_grad, input, targets.dense);
    };
    dispatch_multiply(set_grad, row.exp_coefficient, row.dense_coefficient);
    if (!targets.is_soft) tile.add_at_label(grad_input, row.first_at_label, row.second_at_label);
  }

  // Derives the other gradients from that one, and stores all of them.
  template <class Tile, class Vector>
  TORCHEXT_INLINE Array<Vector, 1> store_grads(Tile& tile,
                                               const CrossEntropyBackwardRow<Vector>& row) const {
    if (targets.is_soft && grad_target.is_present()) {
      const Vector log_sum_exp_shifted = log_one_plus(row.tail_sum);
      const Vector grad_scale = row.grad_row_loss * Vector(targets.on_value);
      const auto compute_grad = [&](Vector x) {
        const Vector nll = fma(row.row_max - x, row.scale.inverse_temperature, log_sum_exp_shifted);
        return multiply_or_zero(grad_scale, nll);
      };
      tile.set(grad_target, compute_grad, input);
      targets.store_grad_soft_labels(tile, grad_target);
    }
    const Vector dot =
        compute_grad_dot_logits(tile, grad_input, input, row.row_max, row.mean_logit);
    softcap.apply_backward(tile, grad_input, input);
    tile.store(grad_input);
    return {dot};
  }

  // For a gradient that arrives through the loss alone. A row without one is not read.
  template <class Tile, class Vector>
  TORCHEXT_INLINE Array<Vector, 1> map_tile(Tile& tile,
                                            const CrossEntropyBackwardRow<Vector>& row) const {
    if (row.has_zero_grad()) {
      store_zeros(tile, grad_input);
      if (targets.is_soft) store_zeros(tile, grad_target);
      return {Vector(0)};
    }
    compute_grad_logits(tile, row);
    return store_grads(tile, row);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void store_map_sums(Accessor& accessor,
                                      const CrossEntropyBackwardRow<Vector>& row,
                                      Array<Vector, 1> sums) const {
    // grad_temperature is summed over shards, so only the one with class 0 adds center * grad_sum.
    if (vocab_start == 0 && class_count > 0)
      sums[0] = sums[0] + multiply_or_zero(row.grad_sum, get_center(row.row_max, row.mean_logit));
    WithGradTemperature::store_map_sums(accessor, row, sums);
  }
};

struct CrossEntropyBackward : CrossEntropyBackwardParams {
  static constexpr bool kSkipsIgnoredRows = true, kHasTypedKernels = true;

  template <class Vector>
  using Row = CrossEntropyBackwardRow<Vector>;

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return load_backward_row(accessor);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_tile(Tile& tile, const Row<Vector>& row) const {
    if (!row.has_zero_grad()) softcap.load_capped(tile, input);
  }
};

// A gradient also arrives through the softmax that the forward pass returned.
struct SoftmaxWithCrossEntropyBackward : CrossEntropyBackwardParams {
  template <class Vector>
  struct Row : CrossEntropyBackwardRow<Vector> {
    Vector softmax_dot_grad;
  };

  template <class Vector>
  struct State {
    Vector exp_dot_grad;
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, grad_input, targets.dense, targets.weight, grad_target,
                         grad_softmax);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_backward_row(accessor)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_tile(Tile& tile, const Row<Vector>&) const {
    softcap.load_capped(tile, input);
    tile.load(grad_softmax);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    const auto compute_term = [&](Vector x, Vector g) {
      return multiply_or_zero(row.compute_exp(x), g);
    };
    return {tile.sum(compute_term, input, grad_softmax)};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor&, Row<Vector>& row, const State<Vector>& state) const {
    row.softmax_dot_grad = state.exp_dot_grad / row.get_sum_exp();
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE Array<Vector, 1> map_tile(Tile& tile, const Row<Vector>& row) const {
    compute_grad_logits(tile, row);
    const Vector grad_scale = row.scale.inverse_temperature / row.get_sum_exp();
    const auto add_softmax_grad = [&](Vector grad, Vector x, Vector g) {
      return grad + multiply_or_zero(row.compute_exp(x), g - row.softmax_dot_grad) * grad_scale;
    };
    tile.set(grad_input, add_softmax_grad, grad_input, input, grad_softmax);
    return store_grads(tile, row);
  }
};

}  // namespace torchext
