// A row of logits after its filters. One pass finds each segment's maximum. Filters then exclude
// whole segments, so top-k reads little more than k of them.
#pragma once

#include <numeric>

#include "cpu/sampling/row_sampler.h"
#include "cpu/sampling/weighted_select.h"
#include "math/sample.h"

namespace torchext {

template <class ComputeType, class StorageType>
class FilteredRow {
  using Vector = Vec<ComputeType>;
  using List = SegmentedRow<ComputeType, ComputeType>;
  using Logits = SegmentedRow<ComputeType, StorageType>;
  static constexpr int kLaneCount = Vector::kLaneCount;

 public:
  FilteredRow(const LogitSamplingParams& params, SamplerWorkspace<ComputeType>& workspace,
              bool is_split)
      : params_(params),
        tree_(workspace.tree),
        segment_maxima_(workspace.segment_maxima),
        segment_sums_(workspace.segment_sums),
        is_split_(is_split) {}

  // Finds the threshold, and returns whether the row can be sampled. uses_cdf tells whether
  // build_cdf or build_tree follows, if there are samples.
  TORCHEXT_INLINE bool load(const RowCoordinates& row, const StorageType* values, int64_t size,
                            bool uses_cdf) {
    logits_ = {values, size, -infinity<ComputeType>()};
    tree_.leaf_count = logits_.get_segment_count();
    filters_ = params_.read_filters(row);
    scale_ = TemperatureScale<Vector>::make(Vector(filters_.temperature));
    lists_ =
        make_workspace<Lists>(WorkspaceKind::kTile, get_candidate_capacity(filters_, uses_cdf));
    const bool uses_tree = params_.sample_count > 0 && !uses_cdf;
    reduce_segments(filters_.top_k == 0 &&
                    (filters_.top_p < 1 || (filters_.is_disabled() && uses_tree)));
    if (!params_.check_distribution(row, row_max_)) return false;
    threshold_ = filters_.find_threshold(*this, row_max_, size);
    return true;
  }

  const Filters& get_filters() const { return filters_; }
  const Logits& get_logits() const { return logits_; }
  Threshold<ComputeType> get_threshold() const { return threshold_; }

  TORCHEXT_INLINE ThresholdedExpWeights<Vector> get_weights() const {
    return {{scale_, Vector(row_max_)}, Vector(threshold_.value), threshold_.tie_end_index};
  }

  TORCHEXT_INLINE void build_cdf(Cdf& cdf) const {
    const ThresholdedExpWeights<Vector> weights = get_weights();
    ComputeType* buffer = lists_.buffers[0];
    for (int64_t segment = 0; segment < tree_.leaf_count; ++segment)
      logits_.for_each_vector(segment,
                              [&](Vector x, int64_t i) { weights(x, i).store(buffer + i); });
    cdf.set_class_count(logits_.get_size());
    cdf.build([&](int64_t i) { return buffer[i]; });
  }

  const SegmentTree& build_tree() const {
    if (filters_.is_disabled()) {
      tree_.build();
    } else {
      rebuild_tree([this, weights = get_weights()](int64_t segment) {
        return logits_.sum_segment(segment, weights);
      });
    }
    return tree_;
  }

  // sum_segment(segment) is the weight of a segment that has a class above the threshold.
  template <class F>
  TORCHEXT_INLINE void rebuild_tree(F sum_segment) const {
    // After top-k, too few segments remain for a second thread.
    const int64_t cost = is_split_ && filters_.top_k == 0 ? kFilteredSegmentExpCost : 0;
    parallel_for(tree_.leaf_count, cost, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      for (int64_t segment = begin; segment < end; ++segment) {
        const bool has_weight =
            threshold_.selects(segment_maxima_[segment], segment * kSegmentSize);
        tree_.nodes[segment] = has_weight ? sum_segment(segment) : 0;
      }
    });
    tree_.build();
  }

  // Calls f(logit, index) in the order of the indices.
  template <class F>
  void for_each_supported_class(F f) const {
    for (int64_t segment = 0; segment < tree_.leaf_count; ++segment) {
      if (!threshold_.supports(segment_maxima_[segment], segment * kSegmentSize)) continue;
      logits_.for_each_vector(segment, [&](Vector x, int64_t i) {
        for (unsigned lanes = (x >= Vector(threshold_.value)).bits(); lanes; lanes &= lanes - 1) {
          const int lane = std::countr_zero(lanes);
          if (threshold_.supports(x.v[lane], i + lane)) f(x.v[lane], i + lane);
        }
      });
    }
  }

  // This and find_tie_end_index are for Filters::find_threshold.
  ThresholdCount<ComputeType> find_top_k_top_p(int64_t k, double p) {
    const auto top_k = k > 0 ? find_top_k(k) : ThresholdCount<ComputeType>{};
    return p < 1 ? find_top_p(p, top_k) : top_k;
  }

  ThresholdCount<ComputeType> find_top_k(int64_t k) {
    // The k-th largest segment maximum is a lower bound of the k-th largest logit.
    const int64_t segment_count = tree_.leaf_count;
    const ComputeType lower_bound =
        k <= segment_count ? select_largest(segment_maxima_, segment_count, k, lists_.buffers).value
                           : -infinity<ComputeType>();
    ComputeType* end = lists_.candidates;
    for (int64_t segment = 0; segment < segment_count; ++segment) {
      if (!(segment_maxima_[segment] > lower_bound)) continue;
      logits_.for_each_vector(
          segment, [&](Vector x, int64_t) { end += compress(end, x > Vector(lower_bound), x); });
    }
    candidate_count_ = end - lists_.candidates;
    if (candidate_count_ < k) return {lower_bound, k - candidate_count_};
    return select_largest(lists_.candidates, candidate_count_, k, lists_.buffers);
  }

  ThresholdCount<ComputeType> find_top_p(double p, ThresholdCount<ComputeType> top_k) {
    const ExpWeights<Vector> weights{scale_, Vector(row_max_)};
    WeightedSelect<ComputeType, ExpWeights<Vector>> selector(weights, lists_.buffers);
    if (has_segment_weights_) {
      const double total = std::accumulate(tree_.nodes, tree_.nodes + tree_.leaf_count, 0.0);
      return selector.find_threshold(logits_, total - p * total);
    }
    // Lists exactly the logits that top-k selected.
    ComputeType* const begin = lists_.candidates;
    ComputeType* end = std::remove_if(begin, begin + candidate_count_, [&](ComputeType x) {
      return top_k.has_all_ties() ? x < top_k.value : x <= top_k.value;
    });
    if (!top_k.has_all_ties() && top_k.value > -infinity<ComputeType>())
      end = std::fill_n(end, top_k.tie_count, top_k.value);
    const List list(begin, end - begin, -infinity<ComputeType>());
    const double total = list.sum_weights(weights);
    const ThresholdCount<ComputeType> found = selector.find_threshold(list, total - p * total);
    return !found.has_all_ties() || found.value > top_k.value ? found : top_k;
  }

  int64_t find_tie_end_index(ThresholdCount<ComputeType> threshold) const {
    int64_t end_index = 0, remaining_count = threshold.tie_count;
    for (int64_t segment = 0; remaining_count > 0 && segment < tree_.leaf_count; ++segment) {
      if (segment_maxima_[segment] < threshold.value) continue;
      logits_.for_each_vector(segment, [&](Vector x, int64_t i) {
        unsigned ties = (x == Vector(threshold.value)).bits();
        if (remaining_count > kLaneCount) return void(remaining_count -= std::popcount(ties));
        for (; ties && remaining_count > 0; ties &= ties - 1, --remaining_count)
          end_index = i + std::countr_zero(ties) + 1;
      });
    }
    return end_index;
  }

 private:
  struct Lists {
    Lists() = default;
    Lists(BumpAllocator& allocator, int64_t capacity)
        : candidates(allocator.allocate<ComputeType>(capacity)),
          buffers{allocator.allocate<ComputeType>(capacity),
                  allocator.allocate<ComputeType>(capacity)} {}

    ComputeType *candidates, *buffers[2];
  };

  // Top-k lists the segments' maxima, and then at most k segments.
  int64_t get_candidate_capacity(const Filters& filters, bool uses_cdf) const {
    if (uses_cdf || (filters.top_k == 0 && filters.top_p < 1)) return logits_.get_size();
    return std::clamp(filters.top_k * kSegmentSize, tree_.leaf_count, logits_.get_size());
  }

  // Finds the maxima, and with needs_weights also the segments' weights while they are in cache.
  void reduce_segments(bool needs_weights) {
    const int64_t segment_count = tree_.leaf_count;
    has_segment_weights_ = needs_weights;
    const auto reduce_range = [&, logits = logits_, scale = scale_](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      constexpr int kSegmentsPerTile = 8;
      for (; begin < end; begin += kSegmentsPerTile) {
        const int64_t tile_end = std::min(begin + kSegmentsPerTile, end);
        for (int64_t segment = begin; segment < tile_end; ++segment) {
          typename Vector::Mask is_nan{};
          const auto check_nan = [&](Vector x, int64_t i) {
            logits.prefetch(i, kSamplerPrefetchClassCount);
            is_nan = is_nan | (x != x);
            return x;
          };
          // With weights, the loop below prefetches, and its sum shows a NaN.
          const auto get_logit = [](Vector x, int64_t) { return x; };
          const Vector lane_maxima =
              needs_weights
                  ? logits.transform_reduce(segment, -infinity<Vector>(), get_logit, kMaximum)
                  : logits.transform_reduce(segment, -infinity<Vector>(), check_nan, kMaximum);
          segment_maxima_[segment] = any(is_nan) ? quiet_nan<ComputeType>()
                                                 : horizontal_reduce(lane_maxima, kMaximum).v[0];
        }
        for (int64_t segment = begin; needs_weights && segment < tile_end; ++segment) {
          const ComputeType segment_max =
              std::max(segment_maxima_[segment], Limits<ComputeType>::lowest());
          const ExpWeights<Vector> weights{scale, Vector(segment_max)};
          const ComputeType sum = segment_sums_[segment] =
              logits.sum_segment(segment, [&](Vector x, int64_t i) {
                logits.prefetch(i, kSegmentsPerTile * kSegmentSize);
                return weights(x);
              });
          if (sum != sum && segment_max < infinity<ComputeType>()) segment_maxima_[segment] = sum;
        }
      }
    };
    const int64_t cost = needs_weights ? kSegmentExpCost : kSegmentScanCost;
    parallel_for(segment_count, is_split_ ? cost : 0, reduce_range);

    std::fill_n(segment_maxima_ + segment_count, kLaneCount, -infinity<ComputeType>());
    Vector row_max = -infinity<Vector>();
    typename Vector::Mask is_nan{};
    for (int64_t i = 0; i < segment_count; i += kLaneCount) {
      const Vector x = Vector::load(segment_maxima_ + i);
      row_max = maximum(row_max, x);
      is_nan = is_nan | (x != x);
    }
    row_max = horizontal_reduce(row_max, kMaximum);
    row_max_ = any(is_nan) ? quiet_nan<ComputeType>() : row_max.v[0];
    for (int64_t i = 0; needs_weights && i < segment_count; i += kLaneCount) {
      const Vector weight =
          Vector::load(segment_sums_ + i) * scale_.exp(Vector::load(segment_maxima_ + i) - row_max);
      for (int lane = 0; lane < kLaneCount; ++lane) tree_.nodes[i + lane] = weight.v[lane];
    }
  }

  const FlushSubnormals flush_;
  const LogitSamplingParams& params_;
  SegmentTree tree_;
  ComputeType *segment_maxima_, *segment_sums_;
  bool is_split_;

  // The current row.
  Logits logits_{nullptr, 0, 0};
  Filters filters_;
  Lists lists_;
  TemperatureScale<Vector> scale_;
  ComputeType row_max_;
  Threshold<ComputeType> threshold_;
  bool has_segment_weights_;
  int64_t candidate_count_;
};

}  // namespace torchext
