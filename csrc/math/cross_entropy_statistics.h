// The cross-entropy functors that can also return each row's argmax, logsumexp and entropy, from
// the same pass over the logits.
#pragma once

#include "math/cross_entropy.h"

namespace torchext {

// A float32 argmax is exact up to this.
inline constexpr int64_t kMaxArgmaxClassCount = 1 << 24;

template <class Params>
struct WithRowStatistics : Params {
  static constexpr int kMaxCount = 2;
  static constexpr bool kHasArgmax = true;

  PerRowRef argmax, logsumexp, entropy;

  template <class Vector>
  struct State {
    Vector row_max, negated_argmax;
    Vector sum_exp, target_weight_sum, target_dot_logits, exp_dot_logits;
  };

  TORCHEXT_INLINE bool needs_full_state() const {
    return Params::needs_full_state() || argmax.is_present();
  }

  // The tile must have the capped logits.
  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_with_statistics(Tile& tile,
                                                       TemperatureScale<Vector> scale) const {
    const Vector tile_max = compute_tile_max(tile, this->input);
    Array<Vector, 2> target_sums{};
    if (this->targets.is_dense()) {
      this->targets.load_dense(tile);
      const auto compute_terms = [&](Vector x, Vector u) {
        return Params::compute_target_terms(x - tile_max, u);
      };
      target_sums = tile.sum(compute_terms, this->input, this->targets.dense);
    }
    const Vector negated_argmax = tile.find_negated_argmax(this->input, tile_max);
    // This is last because on a GPU it copies the logits, which must not take registers twice.
    const Array<Vector, 2> sums = compute_entropy_sums(tile, this->input, scale, tile_max);
    return {tile_max, negated_argmax, sums[0], target_sums[0], target_sums[1], sums[1]};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_without_statistics(Tile& tile,
                                                          TemperatureScale<Vector> scale) const {
    const auto state = this->reduce_logits(tile, scale);
    return {state.row_max,           Vector(0), state.sum_exp, state.target_weight_sum,
            state.target_dot_logits, Vector(0)};
  }

  template <class Accessor, class Row, class Vector>
  TORCHEXT_INLINE CrossEntropyStatistics<Vector> store_loss_and_row_statistics(
      Accessor& accessor, const Row& row, const State<Vector>& state, Vector target_logit) const {
    const CrossEntropyState<Vector> loss_state{state.row_max, state.sum_exp,
                                               state.target_weight_sum, state.target_dot_logits};
    const auto statistics =
        this->store_loss(accessor, row, loss_state, target_logit, row.is_valid_row);
    if (argmax.is_present()) {
      const auto& softmax = statistics.softmax;
      const Vector log_sum_exp_shifted = softmax.compute_log_sum_exp();
      const Vector mean = get_mean_logit(row, state, softmax, target_logit);
      // The sum is NaN if the softmax is.
      const auto has_argmax = (row.is_valid_row != Vector(0)) & (softmax.tail_sum > Vector(-1));
      accessor.store(argmax, select(has_argmax, -state.negated_argmax, Vector(-1)));
      accessor.store(logsumexp, compute_logsumexp(row.scale, softmax.row_max, log_sum_exp_shifted));
      accessor.store(entropy, compute_entropy(row.scale, log_sum_exp_shifted, mean));
    }
    return statistics;
  }

  template <class Row, class Vector>
  TORCHEXT_INLINE Vector get_mean_logit(const Row& row, const State<Vector>& state,
                                        LogSoftmaxStatistics<Vector> softmax,
                                        Vector target_logit) const {
    const Vector shifted_logit = target_logit - state.row_max;
    return compute_mean_logit(softmax, state.exp_dot_logits,
                              compute_label_exp(*this, row.scale, shifted_logit), shifted_logit,
                              row.is_valid_row);
  }
};

struct CrossEntropyWithStatistics : WithRowStatistics<CrossEntropy> {
  static constexpr bool kHasTypedKernels = false;

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {};
    softcap.load_capped(tile, input);
    return reduce_with_statistics(tile, row.scale);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    store_statistics(
        accessor, store_loss_and_row_statistics(accessor, row, state, load_target_logit(accessor)));
  }
};

// Each row's loss, and its gradient written over the logits, which are read once.
struct CrossEntropyWithGradient : WithRowStatistics<CrossEntropyBackwardParams> {
  static constexpr bool kSkipsIgnoredRows = true, kOverwritesLabelLogit = true;
  static constexpr bool kHasTypedKernels = true;

  template <class Vector>
  struct Row : CrossEntropyBackwardRow<Vector> {
    Vector is_valid_row, target_logit;
  };

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {{load_scale(accessor)},
            accessor.is_valid_row(),
            targets.is_soft ? Vector(0) : accessor.load_at_label(input)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_tile(Tile& tile, const Row<Vector>& row) const {
    if (!is_skipped(row.is_valid_row)) softcap.load_capped(tile, input);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {};
    return argmax.is_present() ? reduce_with_statistics(tile, row.scale)
                               : reduce_without_statistics(tile, row.scale);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    const auto statistics =
        store_loss_and_row_statistics(accessor, row, state, softcap.apply(row.target_logit));
    static_cast<CrossEntropyBackwardRow<Vector>&>(row) =
        make_backward_row(accessor, row.scale, statistics);
  }
};

}  // namespace torchext
