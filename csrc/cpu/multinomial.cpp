// Sampling from weights on a CPU.
#include "math/multinomial.h"

#include <atomic>

#include "cpu/candidate_sort.h"
#include "cpu/row/row_kernel.h"
#include "cpu/sampling/row_sampler.h"

namespace torchext {
namespace {

template <class ComputeType, class StorageType>
class WeightSampler {
  using Vector = Vec<ComputeType>;
  using Row = SegmentedRow<ComputeType, StorageType>;

 public:
  WeightSampler(const MultinomialParams& params, SamplerWorkspace<ComputeType>& workspace,
                bool is_split)
      : params_(params), workspace_(workspace), is_split_(is_split) {}

  void sample_row(const RowCoordinates& row, const StorageType* values) {
    const Row weights(values, params_.class_count, 0);
    if (!params_.is_without_replacement &&
        Cdf::should_use_cdf(params_.class_count, params_.sample_count)) {
      sample_with_cdf(row, weights);
    } else if (params_.is_without_replacement &&
               params_.class_count <= kMaxKeyedClassesPerSample * params_.sample_count) {
      sample_with_keys(row, weights);
    } else {
      sample_with_tree(row, weights);
    }
  }

 private:
  // Returns whether there is one.
  __attribute__((cold)) bool report_invalid_weight(const RowCoordinates& row,
                                                   const Row& weights) const {
    for (int64_t i = 0; i < weights.get_size(); ++i) {
      if (is_valid_weight(weights[i])) continue;
      params_.report_error(DataError::kWeight, row, weights[i]);
      return true;
    }
    return false;
  }

  TORCHEXT_INLINE void sample_with_cdf(const RowCoordinates& row, const Row& weights) {
    ComputeType min_weight = 0;
    const double total = workspace_.cdf.build([&](int64_t i) {
      min_weight = std::min(min_weight, weights[i]);
      return weights[i];
    });
    if (!(min_weight == 0 && total < infinity<double>()) && report_invalid_weight(row, weights))
      return;
    if (!params_.check_distribution(row, 0, total)) return;
    // With more samples than classes, each class's logarithm is computed once.
    double* log_probs = nullptr;
    if (params_.log_prob.is_present() && params_.sample_count > params_.class_count) {
      log_probs = static_cast<double*>(
          get_thread_workspace(WorkspaceKind::kTile, params_.class_count * sizeof(double)));
      for (int64_t i = 0; i < params_.class_count; ++i)
        log_probs[i] = params_.get_log_prob(weights[i], total);
    }
    const auto store_sample = [&](int64_t sample_index, int64_t index) {
      if (!log_probs)
        return params_.store_weighted_sample(row, sample_index, index, weights[index], total);
      params_.store_sample(row, sample_index, index);
      params_.store_log_prob(row, sample_index, log_probs[index]);
    };
    workspace_.cdf.sample(params_.sample_count, params_.make_generator_stream(row), is_split_,
                          store_sample);
  }

  // The classes in descending order of log(weight) plus Gumbel noise are distributed as samples
  // without replacement (Yellott, 1977).
  void sample_with_keys(const RowCoordinates& row, const Row& weights) const {
    const int64_t class_count = params_.class_count, sample_count = params_.sample_count;
    ComputeType* remaining_weights = workspace_.loader.get_copy();
    int64_t positive_count = 0, valid_count = 0;
    double total = 0;  // For floats, whose sum cannot overflow, it is only their count.
    for (int64_t segment = 0; segment < weights.get_segment_count(); ++segment) {
      weights.for_each_vector(segment, [&](Vector w, int64_t) {
        positive_count += std::popcount((w > Vector(0)).bits());
        valid_count += std::popcount(((w >= Vector(0)) & (w < infinity<Vector>())).bits());
      });
      if constexpr (std::is_same_v<ComputeType, double>)
        total += weights.sum_segment(segment, [](Vector w, int64_t) { return w; });
    }
    // The padding of the last vector counts as valid.
    if (valid_count < ceil_div(class_count, Vector::kLaneCount) * Vector::kLaneCount)
      return void(report_invalid_weight(row, weights));
    if constexpr (std::is_same_v<ComputeType, float>) total = positive_count;
    if (!params_.check_distribution(row, 0, total)) return;
    if (positive_count < sample_count)
      return void(params_.check_distribution(row, positive_count, 0));

    const auto sorter = make_workspace<CandidateSorter<double>>(WorkspaceKind::kTile, class_count);
    const RandomStream random = params_.make_generator_stream(row);
    parallel_for(class_count, is_split_ ? kCdfSampleCost : 0, [&](int64_t begin, int64_t end) {
      generate_keys(remaining_weights, random, begin, end, sorter.get_candidates());
    });
    const Candidate<double>* sorted = sorter.sort(class_count, sample_count);
    if (!params_.log_prob.is_present()) {
      for (int64_t i = 0; i < sample_count; ++i) params_.store_sample(row, i, sorted[i].index);
      return;
    }
    // Summing from the last sample to the first avoids the cancellation of subtracting them.
    for (int64_t i = 0; i < sample_count; ++i) remaining_weights[sorted[i].index] *= -1;
    total = 0;
    for (int64_t i = 0; i < class_count; ++i) total += std::max<double>(remaining_weights[i], 0);
    for (int64_t i = sample_count - 1; i >= 0; --i) {
      const double weight = -remaining_weights[sorted[i].index];
      params_.store_weighted_sample(row, i, sorted[i].index, weight, total += weight);
    }
  }

  static void generate_keys(const ComputeType* weights, RandomStream random, int64_t begin,
                            int64_t end, Candidate<double>* candidates) {
    using Keys = Vec<double>;
    constexpr int kBatchSize = 64;
    for (; begin < end; begin += kBatchSize) {
      const int size = std::min<int64_t>(kBatchSize, end - begin);
      double uniforms[kBatchSize], keys[kBatchSize + Keys::kLaneCount];
      generate_uniforms(random, begin, size, uniforms);
      std::copy_n(weights + begin, size, keys);
      Keys(0).store(keys + size);
      for (int i = 0; i < size; i += Keys::kLaneCount) {
        const Keys exponential = -log_of_normal(maximum(Keys::load(uniforms + i), Keys(0x1p-54)));
        const Keys weight = Keys::load(keys + i);
        if constexpr (std::is_same_v<ComputeType, double>) {
          (log(weight) - log_of_normal(exponential)).store(keys + i);
        } else {
          // The ratio cannot overflow, and its bits have the order of its logarithm.
          const Keys key = Keys::from_bits((weight / exponential).bits() >> 11 | Keys(1).bits());
          select(weight > Keys(0), key, -infinity<Keys>()).store(keys + i);
        }
      }
      for (int i = 0; i < size; ++i) candidates[begin + i] = {keys[i], begin + i};
    }
  }

  void sample_with_tree(const RowCoordinates& row, const Row& weights) const {
    const SegmentTree& tree = workspace_.tree;
    ComputeType scale = 1;
    bool has_negative = false;
    const auto sum_segments = [&](int64_t begin, int64_t end) {
      Vector min_weight(0);
      const auto scale_and_check = [&, factor = Vector(scale)](Vector w, int64_t i) {
        weights.prefetch(i, kSamplerPrefetchClassCount);
        min_weight = minimum(min_weight, w);
        return w * factor;
      };
      for (int64_t i = begin; i < end; ++i) tree.nodes[i] = weights.sum_segment(i, scale_and_check);
      if (any(min_weight < Vector(0)))
        std::atomic_ref(has_negative).store(true, std::memory_order_relaxed);
    };
    const auto build_tree = [&] {
      parallel_for(tree.leaf_count, is_split_ ? kSegmentScanCost : 0, sum_segments);
      tree.build();
      return tree.get_total();
    };
    double total = build_tree();
    if (has_negative || !(total < infinity<double>())) {
      if (report_invalid_weight(row, weights)) return;
      // A segment's sum in float can overflow although the row's in double does not.
      scale = std::is_same_v<ComputeType, float> ? ComputeType(0.5) / kSegmentSize : 1;
      total = build_tree();
    }
    if (!params_.check_distribution(row, 0, total)) return;
    const auto on_sample = [&](int64_t sample_index, int64_t class_index) {
      params_.store_weighted_sample(row, sample_index, class_index,
                                    double(weights[class_index]) * scale, total);
      if (!params_.is_without_replacement || sample_index + 1 == params_.sample_count) return true;
      const int64_t segment = class_index / kSegmentSize;
      workspace_.loader.get_copy()[class_index] = 0;
      sum_segments(segment, segment + 1);
      tree.set_leaf(segment, tree.nodes[segment]);
      total = tree.get_total();
      // After the largest weights are removed, the smallest must not be scaled down to 0.
      if (scale != 1 && total < 1) scale = 1, total = build_tree();
      return params_.check_distribution(row, sample_index + 1, total);
    };
    sample_from_tree(
        tree, weights, [&](Vector w, int64_t) { return w * Vector(scale); },
        params_.make_generator_stream(row), 0, params_.sample_count, on_sample);
  }

  const MultinomialParams& params_;
  SamplerWorkspace<ComputeType>& workspace_;
  bool is_split_;
};

}  // namespace

void launch_sampler(const MultinomialParams& params, DeviceContext&) {
  sample_rows<WeightSampler>(params, params.is_without_replacement);
}

template void for_each_row(const CorrectSampledClassGrads&, int64_t, DeviceContext&);

}  // namespace torchext

TORCHEXT_INSTANTIATE_ROW_OP(RefineSampleLogProb);
TORCHEXT_INSTANTIATE_ROW_OP(MultinomialBackward);
