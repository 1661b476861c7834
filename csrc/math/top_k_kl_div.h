// KL(p || q) from the log-probabilities of a few classes. All other classes count as one, whose
// probability is the remainder:
//   loss = sum(p * log(p / q)) + p_remainder * log(p_remainder / q_remainder)
#pragma once

#include "math/common/loss_reduction.h"
#include "math/common/masking.h"

namespace torchext {

struct TopKKlParams : LossParams {
  static constexpr bool kVectorizable = false;

  PerClassInput<struct TargetTag> target;
  bool is_reversed = false;   // p is then the input's distribution, and not the target's.
  PerRowRef remainder_ratio;  // p_remainder / q_remainder

  StatisticList get_statistics() { return {&remainder_ratio}; }

  // Returns log(p) and log(q). A target of -inf is padding.
  template <class Vector>
  TORCHEXT_INLINE Array<Vector, 2> order_sides(Vector x, Vector y) const {
    x = select(y == -infinity<Vector>(), y, x);
    return is_reversed ? Array<Vector, 2>{x, y} : Array<Vector, 2>{y, x};
  }

  template <class Vector>
  TORCHEXT_INLINE static Vector compute_prob(Vector log_prob) {
    const Vector prob = exp2(clamp_max(log_prob, Vector(0)) * Vector(kLog2E));
    return select(log_prob == infinity<Vector>(), quiet_nan<Vector>(), prob);
  }
};

struct TopKKlDiv : TopKKlParams {
  static constexpr bool kIsLoss = true;
  static constexpr int kNoiseFactor = 16;

  template <class Vector>
  struct Row {
    Vector is_valid_row;
  };

  // A probability near 1 would absorb the digits of the remainder. So such a class is counted, and
  // adds its complement to a sum of its own.
  template <class Vector>
  struct State {
    Vector dot_log_ratio;
    Vector p_sum, p_large_count, p_complement_sum, q_sum, q_large_count, q_complement_sum;
  };

  TORCHEXT_INLINE auto get_tile_operands() const { return list_operands(input, target); }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {accessor.is_valid_row()};
  }

  // Returns a class's terms of one side's three sums.
  template <class Vector>
  TORCHEXT_INLINE static Array<Vector, 3> split_prob(Vector log_prob, Vector prob) {
    const auto is_large = prob > Vector(0.5);
    if (!any(is_large)) return {prob, Vector(0), Vector(0)};
    const Vector t = tanh(select(is_large, log_prob, Vector(0)) * Vector(-0.5));
    return {select(is_large, Vector(0), prob), select(is_large, Vector(1), Vector(0)),
            (t + t) / (Vector(1) + t)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>&) const {
    tile.load(input);
    tile.load(target);
    const auto compute_terms = [&](Vector x, Vector y) {
      const Array<Vector, 2> logs = order_sides(x, y);
      const Vector prob = compute_prob(logs[0]);
      const auto p = split_prob(logs[0], prob), q = split_prob(logs[1], compute_prob(logs[1]));
      return Array<Vector, 7>{
          multiply_or_zero(prob, logs[0] - logs[1]), p[0], p[1], p[2], q[0], q[1], q[2]};
    };
    const Array<Vector, 7> sums = tile.sum(compute_terms, input, target);
    return {sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6]};
  }

  // Returns the remainder and about its rounding error, which is also its lower bound.
  template <class Vector>
  TORCHEXT_INLINE static Array<Vector, 2> compute_remainder(Vector sum, Vector large_count,
                                                            Vector complement_sum) {
    const Vector error =
        fma(sum + abs(complement_sum), Vector(Limits<Vector>::epsilon()), Vector(1e-30));
    return {clamp_min((Vector(1) - large_count) + (complement_sum - sum), error), error};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    const auto p = compute_remainder(state.p_sum, state.p_large_count, state.p_complement_sum);
    const auto q = compute_remainder(state.q_sum, state.q_large_count, state.q_complement_sum);
    const Vector ratio = p[0] / q[0];
    const Vector loss = clamp_min(fma(p[0], log(ratio), state.dot_log_ratio), Vector(0));
    // The ratio multiplies q in the gradient, so a rounding error in it could absorb the other
    // term. A log_softmax leaves an absolute error of about epsilon even in a confident row.
    const Vector noise(kNoiseFactor * Limits<Vector>::epsilon());
    const Vector max_ratio =
        select(p[0] < noise, Vector(1),
               select(q[0] < q[1] * Vector(kNoiseFactor), Vector(2) / noise, infinity<Vector>()));
    const Vector bounded_ratio = clamp_max(ratio, max_ratio);
    accessor.store(remainder_ratio, select_valid(row.is_valid_row, bounded_ratio, Vector(1)));
    accessor.store(row_loss, select_valid(row.is_valid_row, loss));
    accessor.store(divisor_term, row.is_valid_row);
  }
};

// p * (log(p / q) - log(remainder_ratio)) to log(p), and q * remainder_ratio - p to log(q).
struct TopKKlDivBackward : TopKKlParams {
  static constexpr bool kHasMapPass = true;

  PerClassOutput<struct GradInputTag> grad_input;
  PerClassOutput<struct GradTargetTag> grad_target;

  template <class Vector>
  struct Row {
    Vector grad_scale, ratio, log_ratio;
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, grad_input, target, grad_target);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    const Vector ratio = accessor.load(remainder_ratio);
    return {multiply_or_zero(accessor.is_valid_row(), load_grad_row_loss(accessor)), ratio,
            log(ratio)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row) const {
    tile.load(input);
    tile.load(target);
    const auto compute_grads = [&](Vector x, Vector y) {
      const Array<Vector, 2> logs = order_sides(x, y);
      const Vector p = compute_prob(logs[0]), q = compute_prob(logs[1]);
      const Vector grad_p = multiply_or_zero(
          row.grad_scale, multiply_or_zero(p, (logs[0] - logs[1]) - row.log_ratio));
      const Vector grad_q = multiply_or_zero(row.grad_scale, multiply_or_zero(q, row.ratio) - p);
      return is_reversed ? Array<Vector, 2>{grad_p, grad_q} : Array<Vector, 2>{grad_q, grad_p};
    };
    tile.set_pair(grad_input, grad_target, compute_grads, input, target);
    tile.store(grad_input);
    tile.store(grad_target);
  }
};

}  // namespace torchext
