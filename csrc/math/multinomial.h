// The parameters of sampling from weights, and the gradient of the samples' log-probabilities.
#pragma once

#include "core/row_op.h"
#include "core/sorted_labels.h"
#include "math/sampling/params.h"

namespace torchext {

template <class ComputeType>
TORCHEXT_INLINE bool is_valid_weight(ComputeType value) {
  return (value >= 0) & (value < infinity<ComputeType>());
}

struct MultinomialParams : SamplingParams {
  bool is_without_replacement = false;  // False for a single sample.
  TensorRef log_prob;                   // An optional output, with the layout of `samples`.

  // total_weight is that of the classes that remain after removed_count samples.
  TORCHEXT_INLINE bool check_distribution(const RowCoordinates& row, int64_t removed_count,
                                          double total_weight) const {
    if (total_weight > 0 && total_weight < infinity<double>()) return true;
    removed_count ? report_error(DataError::kTooFewWeights, row, double(removed_count))
                  : report_error(DataError::kWeightSum, row, total_weight);
    return false;
  }

  TORCHEXT_INLINE void store_weighted_sample(const RowCoordinates& row, int64_t sample_index,
                                             int64_t class_index, double weight,
                                             double total_weight) const {
    store_sample(row, sample_index, class_index);
    if (log_prob.is_present())
      store_log_prob(row, sample_index, get_log_prob(weight, total_weight));
  }

  TORCHEXT_INLINE static double get_log_prob(double weight, double total_weight) {
    return weight < total_weight ? log(weight / total_weight) : 0;
  }

  TORCHEXT_INLINE void store_log_prob(const RowCoordinates& row, int64_t sample_index,
                                      double value) const {
    log_prob.store_float(log_prob.get_offset(row) + sample_index, value);
  }
};

// Runs after a sampler that drew one sample a row, which is the label. A log-probability near 0 is
// computed again from the other weights, since their sum is lost in the total. Other rows are not
// read.
struct RefineSampleLogProb : RowOpBase {
  static constexpr bool kVectorizable = false;

  PerRowRef log_prob;

  template <class Vector>
  struct Row {
    Vector log_prob, weight;

    TORCHEXT_INLINE auto is_confident() const {
      return (log_prob > Vector(-0.25)) & (weight >= Vector(Limits<Vector>::min()));
    }
  };

  template <class Vector>
  struct State {
    Vector tail_sum;  // Relative to the sample's weight.
  };

  TORCHEXT_INLINE auto get_tile_operands() const { return list_operands(input); }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {accessor.load(log_prob), accessor.load_at_label(input)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    if (!any(row.is_confident())) return {};
    tile.load(input);
    const auto compute_ratio = [&](Vector w) { return maximum(w, Vector(0)) / row.weight; };
    return {tile.sum_without_label(compute_ratio, input)};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    accessor.store(log_prob, select(row.is_confident(), Vector(0) - log_one_plus(state.tail_sum),
                                    row.log_prob));
  }
};

// `input` is the weights, and the labels are the samples.
//
// log_prob[k] = log(w[sample[k]] / total[k]), so sample k adds g[k] / w at its own class and
// subtracts g[k] / total[k] from every class that remained.
struct MultinomialBackward : RowOpBase {
  static constexpr bool kHasMapPass = true;

  TensorRef log_prob, grad_log_prob;  // For each label.
  SortedLabels sorted_labels;
  PerClassOutput<struct GradInputTag> grad_input;

  template <class Vector>
  struct Row {
    Vector grad_normalizer;
    Vector tail_prob;  // 1 - exp(log_prob), for a row with one sample.
  };

  TORCHEXT_INLINE auto get_tile_operands() const { return list_operands(input, grad_input); }

  // g / total
  template <class Vector>
  TORCHEXT_INLINE static Vector compute_grad_normalizer(Vector grad, Vector log_prob,
                                                        Vector weight) {
    return grad * (exp2(log_prob * Vector(kLog2E)) / weight);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    const Vector grad_normalizer = accessor.sum_over_labels([&](const auto& sample) {
      return compute_grad_normalizer(sample.load(grad_log_prob), sample.load(log_prob),
                                     sample.load_at_label(input));
    });
    if (label_count != 1) return {grad_normalizer, Vector(0)};
    // Unlike the difference, this form is accurate for a log-probability near 0.
    const Vector t = tanh(accessor.load(log_prob) * Vector(-0.5));
    return {grad_normalizer, (t + t) / (Vector(1) + t)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row) const {
    tile.load(input);
    tile.set(grad_input, [] { return Vector(0); });
    tile.add_at_labels(grad_input, grad_log_prob, Vector(1), sorted_labels);
    const auto compute_grad = [&](Vector g, Vector w) {
      if (label_count == 1)
        return select(g != Vector(0), g * row.tail_prob / w, -row.grad_normalizer);
      return select(g != Vector(0), g / w, Vector(0)) - row.grad_normalizer;
    };
    tile.set(grad_input, compute_grad, grad_input, input);
    tile.store(grad_input);
  }
};

// Without replacement, later samples subtract nothing from a class that has been removed. This runs
// after MultinomialBackward, and rewrites the gradients of the sampled classes.
struct CorrectSampledClassGrads : MultinomialBackward {
  TORCHEXT_INLINE void operator()(const RowCoordinates& row) const {
    const auto load = [&](const TensorRef& ref, int64_t index) {
      return ref.load_float<double>(ref.get_offset(row, index));
    };
    double grad_normalizer = 0;
    for (int64_t k = 0; k < label_count; ++k) {
      const int64_t class_index = read_label(row, k);
      if (class_index == kNoLabel) continue;
      const double grad = load(grad_log_prob, k), weight = load(input, class_index);
      grad_normalizer += compute_grad_normalizer(grad, load(log_prob, k), weight);
      grad_input.store_float(grad_input.get_offset(row, class_index),
                             grad / weight - grad_normalizer);
    }
  }
};

}  // namespace torchext
