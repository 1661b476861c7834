// A row's maximum and sum of exponentials, computed tile by tile.
#pragma once

#include "math/common/masking.h"
#include "math/common/temperature.h"

namespace torchext {

// A row's softmax is exp((x - row_max) / T) / sum_exp. The two stay separate because one float32
// logsumexp loses the precision of sum_exp when the logits are large.
template <class Vector>
struct SoftmaxStatistics {
  Vector row_max, sum_exp;

  // Only a row of nothing but -inf sums to 0, and its softmax is NaN.
  TORCHEXT_INLINE static SoftmaxStatistics make(Vector row_max, Vector sum_exp) {
    return {row_max, select(sum_exp > Vector(0), sum_exp, quiet_nan<Vector>())};
  }

  // An ignored row gets those of a single logit of 0, so that every derived value is finite.
  TORCHEXT_INLINE static SoftmaxStatistics make(Vector row_max, Vector sum_exp,
                                                Vector is_valid_row) {
    return make(select_valid(is_valid_row, row_max),
                select_valid(is_valid_row, sum_exp, Vector(1)));
  }
};

// The same with sum_exp = 1 + tail_sum. When one class has nearly all the probability, sum_exp
// rounds to 1, and only tail_sum still determines that class's log-probability and gradient.
template <class Vector>
struct LogSoftmaxStatistics {
  Vector row_max, tail_sum;

  // Only a row of nothing but -inf has a tail_sum of -1, and its softmax is NaN.
  TORCHEXT_INLINE static LogSoftmaxStatistics make(Vector row_max, Vector tail_sum) {
    return {row_max, select(tail_sum > Vector(-1), tail_sum, quiet_nan<Vector>())};
  }

  // The sum of exponentials is in two parts, so that a label_exp of 1 cancels exactly. An ignored
  // row gets the statistics of a single logit of 0, so that every derived value is finite.
  TORCHEXT_INLINE static LogSoftmaxStatistics make(Vector row_max, Vector other_sum_exp,
                                                   Vector label_exp, Vector is_valid_row) {
    return make(select_valid(is_valid_row, row_max),
                select_valid(is_valid_row, other_sum_exp + (label_exp - Vector(1))));
  }

  TORCHEXT_INLINE Vector get_sum_exp() const { return Vector(1) + tail_sum; }
  TORCHEXT_INLINE Vector compute_log_sum_exp() const { return log_one_plus(tail_sum); }
};

// The term that sum_without_label omitted from a row's sum of exponentials, which may be 0.
template <class Vector>
TORCHEXT_INLINE Vector compute_label_exp(const RowParams& params, TemperatureScale<Vector> scale,
                                         Vector shifted_label_logit) {
  return params.separates_label ? scale.exp(shifted_label_logit) : Vector(0);
}

// What a backward pass adds to the gradient at a row's label, by tile.add_at_label.
template <class Vector>
struct LabelGradient {
  Vector first, second;

  // The two add up to `amount`. If the label has the maximum of a confident row, the gradient there
  // is grad_at_max, and adding `amount` would cancel its digits. So the first then removes it
  // exactly, and the second is `total`, the same sum in a form without cancellation.
  TORCHEXT_INLINE static LabelGradient make(Vector amount, Vector tail_sum, Vector grad_at_max,
                                            Vector total) {
    const auto is_confident = tail_sum < Vector(0.5);
    return {select(is_confident, -grad_at_max, Vector(0)), select(is_confident, total, amount)};
  }
};

// Finite even if every logit is -inf.
template <class Tile, class Logits, class Vector = ValueTypeOf<Tile>>
TORCHEXT_INLINE Vector compute_tile_max(Tile& tile, const Logits& logits) {
  return maximum(tile.max(logits), Vector(Limits<Vector>::lowest()));
}

template <class Tile, class Logits, class Vector>
TORCHEXT_INLINE Vector compute_sum_exp(Tile& tile, const Logits& logits,
                                       TemperatureScale<Vector> scale, Vector tile_max) {
  return tile.sum([&](Vector x) { return scale.exp(x - tile_max); }, logits);
}

template <class Tile, class Logits, class Vector>
TORCHEXT_INLINE Vector compute_sum_exp_without_label(Tile& tile, const Logits& logits,
                                                     TemperatureScale<Vector> scale,
                                                     Vector tile_max) {
  return tile.sum_without_label([&](Vector x) { return scale.exp(x - tile_max); }, logits);
}

// sum_exp and exp_dot_logits = sum(exp(d / T) * d), for d = x - tile_max, without the label.
template <class Tile, class Logits, class Vector>
TORCHEXT_INLINE Array<Vector, 2> compute_entropy_sums(Tile& tile, const Logits& logits,
                                                      TemperatureScale<Vector> scale,
                                                      Vector tile_max) {
  const auto compute_terms = [&](Vector x) {
    const Vector e = scale.exp(x - tile_max);
    return Array<Vector, 2>{e, multiply_or_zero(e, x - tile_max)};
  };
  return tile.sum_without_label(compute_terms, logits);
}

// Makes those two sums of `state` relative to a maximum that is -shift higher.
template <class State, class Vector>
TORCHEXT_INLINE void rescale_entropy_sums(State& state, TemperatureScale<Vector> scale,
                                          Vector shift) {
  const Vector factor = scale.exp(shift);
  state.exp_dot_logits =
      multiply_or_zero(factor, state.exp_dot_logits + multiply_or_zero(state.sum_exp, shift));
  state.sum_exp = state.sum_exp * factor;
}

// sum(softmax * (x - row_max)), from an exp_dot_logits that lacks the label's term.
template <class Vector>
TORCHEXT_INLINE Vector compute_mean_logit(LogSoftmaxStatistics<Vector> softmax,
                                          Vector exp_dot_logits, Vector label_exp,
                                          Vector shifted_label_logit, Vector is_valid_row) {
  const Vector sum = exp_dot_logits + multiply_or_zero(label_exp, shifted_label_logit);
  return select_valid(is_valid_row, sum) / softmax.get_sum_exp();
}

template <class Vector>
TORCHEXT_INLINE Vector compute_entropy(TemperatureScale<Vector> scale, Vector log_sum_exp_shifted,
                                       Vector mean_logit) {
  return fma(-mean_logit, scale.inverse_temperature, log_sum_exp_shifted);
}

template <class Vector>
TORCHEXT_INLINE Vector compute_logsumexp(TemperatureScale<Vector> scale, Vector row_max,
                                         Vector log_sum_exp_shifted) {
  return fma(row_max, scale.inverse_temperature, log_sum_exp_shifted);
}

// compute_sum_exp for a functor with kCachesExp: it leaves the exponentials in `output`.
template <class Tile, class Output, class Logits, class Vector>
TORCHEXT_INLINE Vector cache_and_sum_exp(Tile& tile, const Output& output, const Logits& logits,
                                         TemperatureScale<Vector> scale, Vector tile_max) {
  return tile.set_and_sum(output, [&](Vector x) { return scale.exp(x - tile_max); }, logits);
}

// Turns those exponentials into probabilities.
template <class Tile, class Output, class Vector>
TORCHEXT_INLINE void normalize_cached_exp(Tile& tile, const Output& output,
                                          TemperatureScale<Vector> scale, Vector tile_max,
                                          Vector row_max, Vector inverse_sum_exp) {
  const Vector factor =
      any(tile_max != row_max) ? scale.exp(tile_max - row_max) * inverse_sum_exp : inverse_sum_exp;
  tile.set(output, [&](Vector exponential) { return exponential * factor; }, output);
}

}  // namespace torchext
