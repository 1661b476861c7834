// The gradient of a softmax with respect to each row's temperature T. It comes from the logits,
// because rounding the output erases their small differences. With s = x / T + bias:
//   grad_temperature = -sum(dL/ds * (x - center)) / T**2
// dL/ds sums to 0, so any center is valid, and the mean of x under the softmax cancels the rounding
// errors of the row's sums.
#pragma once

#include "math/softmax.h"

namespace torchext {

struct SoftmaxGradTemperature : SoftmaxInputParams {
  static constexpr int kMaxCount = 1, kMapSumCount = 1;
  static constexpr bool kHasTypedKernels = false;

  bool is_log = false;
  PerClassInput<struct GradOutputTag> grad_output;
  PerClassInput<struct LogitsTag> logits;  // Never bound. A tile keeps x here, and s in `input`.
  PerRowRef grad_temperature;

  template <class Vector>
  struct Row : SoftmaxRow<Vector> {
    Vector center;
    Vector grad_mean;  // The State's grad_sum over sum_exp.
  };

  template <class Vector>
  struct State {
    Vector row_max, sum_exp;
    // Of x, and of x minus get_origin(row_max). The first is imprecise for large logits, and the
    // second for a large bias.
    Vector exp_dot_logits, exp_dot_shifted_logits;
    Vector grad_sum;  // Weighted by the exponentials, unless is_log.
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, grad_output, logits, class_mask.mask, class_mask.lengths,
                         threshold.tie_end_index, bias);
  }

  TORCHEXT_INLINE bool needs_map_sums() const { return true; }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_softmax_row(accessor)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_tile(Tile& tile, const Row<Vector>& row) const {
    load_logits(tile, row);
    tile.set(logits, [](Vector x) { return x; }, input);
    apply_bias_and_mask(tile, row);
    tile.load(grad_output);
    if (is_log) class_mask.masked_fill(tile, grad_output, Vector(0));
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    const Vector tile_max = compute_tile_max(tile, input);
    const Vector origin = get_origin(row, tile_max), min_grad_weight = Vector(is_log ? 1 : 0);
    const auto compute_terms = [&](Vector s, Vector x, Vector g) {
      const Vector e = row.scale.exp(s - tile_max);
      return Array<Vector, 4>{e, multiply_or_zero(e, x), multiply_or_zero(e, x - origin),
                              multiply_or_zero(maximum(e, min_grad_weight), g)};
    };
    const Array<Vector, 4> sums = tile.sum(compute_terms, input, logits, grad_output);
    return {tile_max, sums[0], sums[1], sums[2], sums[3]};
  }

  template <class Vector>
  TORCHEXT_INLINE void rescale_state(const Row<Vector>& row, State<Vector>& state,
                                     const State<Vector>& merged) const {
    const Vector factor = row.scale.exp(state.row_max - merged.row_max);
    const Vector shift = get_origin(row, state.row_max) - get_origin(row, merged.row_max);
    state.exp_dot_shifted_logits = multiply_or_zero(
        factor, state.exp_dot_shifted_logits + multiply_or_zero(state.sum_exp, shift));
    state.sum_exp = state.sum_exp * factor;
    state.exp_dot_logits = multiply_or_zero(factor, state.exp_dot_logits);
    if (!is_log) state.grad_sum = multiply_or_zero(factor, state.grad_sum);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor&, Row<Vector>& row, const State<Vector>& state) const {
    const Vector sum_exp = SoftmaxStatistics<Vector>::make(state.row_max, state.sum_exp).sum_exp;
    const Vector mean = state.exp_dot_logits / sum_exp;
    const Vector shifted_mean = state.exp_dot_shifted_logits / sum_exp;
    row.row_max = state.row_max;
    row.normalizer = Vector(1) / sum_exp;
    row.center =
        select(abs(mean) <= abs(shifted_mean), mean, get_origin(row, state.row_max) + shifted_mean);
    row.grad_mean = state.grad_sum / sum_exp;
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE Array<Vector, 1> map_tile(Tile& tile, const Row<Vector>& row) const {
    const auto compute_term = [&](Vector s, Vector x, Vector g) {
      const Vector e = row.scale.exp(s - row.row_max);
      const Vector grad =
          is_log ? g - e * row.grad_mean : multiply_or_zero(e * row.normalizer, g - row.grad_mean);
      return multiply_or_zero(grad, x - row.center);
    };
    tile.set(logits, compute_term, input, logits, grad_output);
    // A masked class contributes nothing even in a NaN row, which a fully masked row is.
    if (any(!(abs(row.grad_mean) < infinity<Vector>())))
      class_mask.masked_fill(tile, logits, Vector(0));
    return {tile.sum([](Vector term) { return term; }, logits)};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void store_map_sums(Accessor& accessor, const Row<Vector>& row,
                                      Array<Vector, 1> sums) const {
    const Vector inverse_temperature = row.input_factor * row.scale.inverse_temperature;
    accessor.store(grad_temperature, -sums[0] * inverse_temperature * inverse_temperature);
  }

  // The finite x that would give this maximum without a bias.
  template <class Vector>
  TORCHEXT_INLINE static Vector get_origin(const Row<Vector>& row, Vector max) {
    const Vector largest = Vector(Limits<Vector>::max());
    return minimum(maximum(max / row.input_factor, -largest), largest);
  }
};

}  // namespace torchext
