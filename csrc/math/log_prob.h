// Log-probabilities of given classes, and entropy, from one pass.
//
// With d = x - row_max and p = exp(d / T) / sum_exp:
//   log_prob[k] = d[label[k]] / T - log(sum_exp)
//   entropy     = log(sum_exp) - mean_logit / T, where mean_logit = sum(p * d)
#pragma once

#include "core/sorted_labels.h"
#include "math/common/loss_reduction.h"
#include "math/common/online_softmax.h"
#include "math/common/softcap.h"

namespace torchext {

struct LogProbParams : RowOpBase {
  static constexpr bool kSkipsIgnoredRows = true, kHasTypedKernels = true;

  Softcap softcap;
  ThresholdMask threshold;
  bool has_entropy = false;
  PerRowRef row_max, tail_sum, mean_logit;

  StatisticList get_statistics() {
    return {&row_max, &tail_sum, has_entropy ? &mean_logit : nullptr};
  }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    visit(softcap.cap, 0);
    visit(threshold.is_enabled, false);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_logits(Tile& tile, Vector threshold_value) const {
    softcap.load_capped(tile, input);
    threshold.apply_threshold(tile, input, threshold_value);
  }

  // 1 for a row with any label that is not ignored, else 0.
  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Vector has_valid_label(Accessor& accessor) const {
    if (label_count == 1 || accessor.has_only_valid_labels()) return accessor.is_valid_row();
    return minimum(accessor.sum_over_labels([](const auto& label) { return label.is_valid_row(); }),
                   Vector(1));
  }
};

struct LogProb : LogProbParams {
  static constexpr int kMaxCount = 1;

  PerRowRef log_prob;  // For each label.
  PerRowRef entropy;

  template <class Vector>
  struct Row {
    TemperatureScale<Vector> scale;
    Vector is_valid_row, threshold;
  };

  template <class Vector>
  struct State {
    Vector row_max, sum_exp, exp_dot_logits;
  };

  TORCHEXT_INLINE bool needs_full_state() const { return has_entropy; }

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, threshold.tie_end_index);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_scale(accessor), has_valid_label(accessor), accessor.load(threshold.value)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) return {};
    load_logits(tile, row.threshold);
    const Vector tile_max = compute_tile_max(tile, input);
    if (!has_entropy)
      return {tile_max, compute_sum_exp_without_label(tile, input, row.scale, tile_max), Vector(0)};
    const Array<Vector, 2> sums = compute_entropy_sums(tile, input, row.scale, tile_max);
    return {tile_max, sums[0], sums[1]};
  }

  template <class Vector>
  TORCHEXT_INLINE void rescale_state(const Row<Vector>& row, State<Vector>& state,
                                     const State<Vector>& merged) const {
    rescale_entropy_sums(state, row.scale, state.row_max - merged.row_max);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    const auto load_shifted_logit = [&](const auto& label) {
      return softcap.apply(label.load_at_label(input)) - label.align_row(state.row_max);
    };
    const Vector d = load_shifted_logit(accessor);
    const Vector label_exp = compute_label_exp(*this, row.scale, d);
    const auto softmax = LogSoftmaxStatistics<Vector>::make(state.row_max, state.sum_exp, label_exp,
                                                            row.is_valid_row);
    const Vector log_sum_exp_shifted = softmax.compute_log_sum_exp();
    accessor.store(row_max, softmax.row_max);
    accessor.store(tail_sum, softmax.tail_sum);
    if (has_entropy) {
      const Vector mean =
          compute_mean_logit(softmax, state.exp_dot_logits, label_exp, d, row.is_valid_row);
      accessor.store(mean_logit, mean);
      accessor.store(entropy,
                     multiply_or_zero(row.is_valid_row,
                                      compute_entropy(row.scale, log_sum_exp_shifted, mean)));
    }
    if (!log_prob.is_present()) return;
    accessor.for_each_label([&](const auto& label) {
      const Vector value = fma(label_count == 1 ? d : load_shifted_logit(label),
                               label.align_row(row.scale.inverse_temperature),
                               -label.align_row(log_sum_exp_shifted));
      label.store(log_prob, multiply_or_zero(label.is_valid_row(), value));
    });
  }
};

// (sum_k grad_log_prob[k] * (onehot(label[k]) - p) - grad_entropy * p * (d - mean_logit) / T) / T
struct LogProbBackward : WithGradTemperature<LogProbParams> {
  TensorRef grad_log_prob;  // For each label.
  TensorRef grad_entropy;
  SortedLabels sorted_labels;
  PerClassOutput<struct GradInputTag> grad_input;

  // Except at the labels, the gradient is exp(d / T) * (intercept + slope * (d - mean_logit) / T).
  template <class Vector>
  struct Row {
    TemperatureScale<Vector> scale;
    Vector is_valid_row, threshold, row_max, mean_logit;
    Vector intercept, slope;
    Vector first_at_label, second_at_label;  // A LabelGradient, for a row with one label.
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, grad_input, threshold.tie_end_index);
  }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    LogProbParams::visit_default_options(visit);
    visit(grad_log_prob, Dtype::kFloat32);
    visit(grad_entropy, Dtype::kFloat32);
    visit(grad_temperature, nullptr);
    visit(sorted_labels.is_enabled, false);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    Row<Vector> row{load_scale(accessor), has_valid_label(accessor), accessor.load(threshold.value),
                    accessor.load(row_max), accessor.load(mean_logit)};
    const Vector tail = accessor.load(tail_sum), inverse_sum_exp = Vector(1) / (Vector(1) + tail);
    const Vector grad_sum = accessor.sum_over_labels([&](const auto& label) {
      return multiply_or_zero(label.is_valid_row(), label.load(grad_log_prob));
    });
    const Vector grad = multiply_or_zero(row.is_valid_row, accessor.load(grad_entropy));
    row.intercept = multiply_or_zero(row.scale.apply_backward(-grad_sum), inverse_sum_exp);
    row.slope = multiply_or_zero(row.scale.apply_backward(-grad), inverse_sum_exp);
    const Vector entropy_term = multiply_or_zero(row.slope, center_logit(row, Vector(0)));
    const auto at_label = LabelGradient<Vector>::make(row.scale.apply_backward(grad_sum), tail,
                                                      row.intercept + entropy_term,
                                                      entropy_term - row.intercept * tail);
    row.first_at_label = at_label.first, row.second_at_label = at_label.second;
    return row;
  }

  template <class Vector>
  TORCHEXT_INLINE static Vector center_logit(const Row<Vector>& row, Vector shifted_logit) {
    return (shifted_logit - row.mean_logit) * row.scale.inverse_temperature;
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE Array<Vector, 1> map_tile(Tile& tile, const Row<Vector>& row) const {
    if (is_skipped(row.is_valid_row)) {
      store_zeros(tile, grad_input);
      return {Vector(0)};
    }
    load_logits(tile, row.threshold);
    if (has_entropy) {
      const auto compute_grad = [&](Vector x) {
        const Vector d = x - row.row_max, e = row.scale.exp(d);
        // Where e is 0, d may be -inf.
        const Vector centered = select(e != Vector(0), center_logit(row, d), Vector(0));
        return multiply_or_zero(row.intercept + multiply_or_zero(row.slope, centered), e);
      };
      tile.set(grad_input, compute_grad, input);
    } else {
      const auto set_grad = [&](auto multiply) {
        const auto compute_grad = [&](Vector x) {
          return multiply(row.intercept, row.scale.exp(x - row.row_max));
        };
        tile.set(grad_input, compute_grad, input);
      };
      dispatch_multiply(set_grad, row.intercept);
    }
    if (grad_log_prob.is_present() && label_count == 1) {
      tile.add_at_label(grad_input, row.first_at_label, row.second_at_label);
    } else if (grad_log_prob.is_present()) {
      tile.add_at_labels(grad_input, grad_log_prob, row.scale.inverse_temperature, sorted_labels);
    }
    const Vector dot =
        compute_grad_dot_logits(tile, grad_input, input, row.row_max, row.mean_logit);
    softcap.apply_backward(tile, grad_input, input);
    tile.store(grad_input);
    return {dot};
  }
};

}  // namespace torchext
