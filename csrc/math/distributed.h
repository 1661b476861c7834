// Cross-entropy, log-probabilities and entropy over classes that are sharded across ranks. Each
// rank reduces its shard like a tile, and the shards' states merge like those of tiles.
#pragma once

#include "math/cross_entropy_statistics.h"

namespace torchext {

struct VocabParallelParams : WithRowStatistics<CrossEntropy> {
  static constexpr bool kHasTypedKernels = false;

  PerRowRef label_logit;  // For each label, after softcap.

  TORCHEXT_INLINE bool needs_full_state() const { return true; }

  // A row is valid if any of its labels is.
  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    const Vector valid_label_count =
        accessor.sum_over_labels([](const auto& label) { return label.is_valid_row(); });
    return {load_scale(accessor), minimum(valid_label_count, Vector(1))};
  }
};

// Stops at the shard's state. label_logit is 0 for a label in another shard.
struct VocabParallelReduce : VocabParallelParams {
  static constexpr bool kIsLoss = false;

  bool has_statistics = false;  // Without it, argmax and exp_dot_logits are placeholders.
  PerRowRef sum_exp, target_dot_logits, exp_dot_logits;

  StatisticList get_statistics() {
    return {&argmax, &row_max, &sum_exp, &target_weight_sum, &target_dot_logits, &exp_dot_logits};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {};
    softcap.load_capped(tile, input);
    return has_statistics ? reduce_with_statistics(tile, row.scale)
                          : reduce_without_statistics(tile, row.scale);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    const auto store = [&](const PerRowRef& ref, Vector value) {
      accessor.store(ref, select_valid(row.is_valid_row, value));
    };
    store(argmax, Vector(double(vocab_start)) - state.negated_argmax);
    store(row_max, state.row_max);
    store(sum_exp, state.sum_exp);
    store(target_weight_sum, state.target_weight_sum);
    store(target_dot_logits, state.target_dot_logits);
    store(exp_dot_logits, state.exp_dot_logits);
    if (label_logit.is_present())
      accessor.for_each_label(
          [&](const auto& label) { label.store(label_logit, load_target_logit(label)); });
  }
};

// Its classes are the shards, and `input` is their row_max.
struct VocabParallelMerge : VocabParallelParams {
  static constexpr bool kVectorizable = false;

  PerClassInput<struct ShardSumExpTag> shard_sum_exp;
  PerClassInput<struct ShardWeightSumTag> shard_target_weight_sum;
  PerClassInput<struct ShardTargetDotTag> shard_target_dot_logits;
  PerClassInput<struct ShardExpDotTag> shard_exp_dot_logits;
  TensorRef merged_argmax;
  PerRowRef mean_logit;
  PerRowRef log_prob;  // For each label.

  // For both backward functors, of which each needs three.
  static StatisticList list_statistics(auto& params, PerRowRef& weight_sum) {
    return {&params.row_max, &params.tail_sum, &params.mean_logit, &weight_sum};
  }

  StatisticList get_statistics() { return list_statistics(*this, target_weight_sum); }

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, shard_sum_exp, shard_target_weight_sum, shard_target_dot_logits,
                         shard_exp_dot_logits);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    get_tile_operands().for_each([&](const auto& operand) { tile.load(operand); });
    const State<Vector> merged{compute_tile_max(tile, input)};
    const auto rescale_shard = [&](Vector max, Vector sum, Vector weight_sum, Vector target_dot,
                                   Vector exp_dot) {
      State<Vector> shard{max, Vector(0), sum, weight_sum, target_dot, exp_dot};
      rescale_state(row, shard, merged);
      return Array<Vector, 4>{shard.sum_exp, weight_sum, shard.target_dot_logits,
                              shard.exp_dot_logits};
    };
    const Array<Vector, 4> sums =
        tile.sum(rescale_shard, input, shard_sum_exp, shard_target_weight_sum,
                 shard_target_dot_logits, shard_exp_dot_logits);
    return {merged.row_max, Vector(0), sums[0], sums[1], sums[2], sums[3]};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row, State<Vector> state) const {
    state.negated_argmax = -accessor.load(merged_argmax);
    const Vector target_logit = accessor.load(label_logit);
    const auto statistics = store_loss_and_row_statistics(accessor, row, state, target_logit);
    const auto& softmax = statistics.softmax;
    store_statistics(accessor, statistics);
    accessor.store(mean_logit, get_mean_logit(row, state, softmax, target_logit));
    if (!log_prob.is_present()) return;
    const Vector log_sum_exp_shifted = softmax.compute_log_sum_exp(),
                 factor = row.scale.inverse_temperature;
    accessor.for_each_label([&](const auto& label) {
      const Vector d = label.load(label_logit) - label.align_row(softmax.row_max);
      const Vector value = fma(d, label.align_row(factor), -label.align_row(log_sum_exp_shifted));
      label.store(log_prob, multiply_or_zero(label.is_valid_row(), value));
    });
  }
};

}  // namespace torchext
