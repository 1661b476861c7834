// The rejection step of speculative decoding (Leviathan, Kalman and Matias, "Fast inference from
// transformers via speculative decoding"), for the target distribution p and the draft's q.
//
// Each position yields a token with the distribution p: the draft token d with probability
// min(1, p[d] / q[d]), and otherwise a sample of max(p - q, 0). Without q[d], it is a plain sample
// of p, which equals d as often as any token with that distribution can. Either way, the draft
// token is accepted if the position yields it.
#pragma once

#include "core/tensor_ref.h"
#include "math/sampling/philox.h"

namespace torchext {

struct DraftToken {
  int64_t class_index = 0;
  double prob = 0;
  double prob_scale = 1;  // It normalizes the position's draft probabilities.

  // Otherwise the position takes a plain sample.
  TORCHEXT_INLINE bool has_prob() const { return prob > 0; }

  // p[d] is weight / total_weight. The stream's first number is for the position's sample.
  TORCHEXT_INLINE bool is_accepted(double weight, double total_weight, RandomStream random) const {
    return random.get_uniform(1) * prob * prob_scale * total_weight < weight;
  }
};

// total_weight * max(p - q, 0), if `draft_scale` is total_weight * prob_scale. Rounding can reject
// a token although q >= p in every class, so the lower bound is a negligible multiple of p instead
// of 0.
template <class Vector>
TORCHEXT_INLINE Vector compute_residual(Vector weight, Vector draft_scale, Vector draft_prob) {
  const Vector draft_weight = select(draft_prob > Vector(0), draft_prob * draft_scale, Vector(0));
  return clamp_min(weight - draft_weight, weight * Vector(0x1p-40));
}

// A row's coordinates are its request and its position, from 0 to `length`.
struct Draft {
  TensorRef tokens, probs;
  TensorRef prob_sums{.float_constant = 1};  // Of each position's `probs`, if they have 16 bits.
  TensorRef accepted_count;                  // An output for each request.
  int64_t length = 0;
  // It replaces a position's invalid_index, which is -1 so that it differs from every class.
  int64_t invalid_token = -1;

  TORCHEXT_INLINE bool is_enabled() const { return accepted_count.is_present(); }

  TORCHEXT_INLINE static RowCoordinates get_row(const RowCoordinates& request, int64_t position) {
    return {{request.at[0], position}, true};
  }

  // Each position has a key of its own, which `sample` does not use at any offset.
  TORCHEXT_INLINE static uint64_t derive_key(uint64_t key, const RowCoordinates& row) {
    return key ^ uint64_t(row.at[1] + 1) * 0xD1B54A32D192ED03;
  }

  // Negative for a position without a token: the last one, or padding.
  TORCHEXT_INLINE int64_t load_class_index(const RowCoordinates& row) const {
    return row.at[1] < length ? tokens.load_integer(tokens.get_offset(row)) : -1;
  }

  TORCHEXT_INLINE DraftToken load_token(const RowCoordinates& row, int64_t class_count) const {
    const int64_t class_index = load_class_index(row);
    if (class_index < 0 || class_index >= class_count) return {};
    const double sum = prob_sums.load_float<double>(prob_sums.get_offset(row));
    return {class_index, probs.load_float<double>(probs.get_offset(row, class_index)),
            sum > 0 && sum < infinity<double>() ? 1 / sum : 1};
  }
};

}  // namespace torchext
