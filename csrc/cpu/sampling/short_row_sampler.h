// Sampling from logits with a few classes. The exponentials, the order of the classes and the
// samples are computed across rows, which leaves each row's threshold to scalar code.
#pragma once

#include "cpu/sampling/cdf.h"
#include "cpu/short_rows.h"
#include "math/sample.h"

namespace torchext {

inline bool has_uniform_filters(const LogitSamplingParams& params) {
  return is_uniform(params.temperature) && is_uniform(params.top_k) && is_uniform(params.top_p) &&
         is_uniform(params.min_p);
}

// Whether a call needs only the argmax of each row's logits, which may fill several tiles.
inline bool is_short_argmax(const LogitSamplingParams& params) {
  return params.class_count <= kMaxShortArgmaxClassCount && has_uniform_filters(params) &&
         !params.cap_and_mask.is_enabled() && !params.threshold.is_present() &&
         !params.seed_offset.is_present() && params.read_filters({}).top_k == 1;
}

template <class ComputeType>
void sample_argmax(const LogitSamplingParams& params, ShortRows<ComputeType>& rows) {
  using Vector = WideVec<ComputeType>;
  Vector row_max = -infinity<Vector>(), argmax(0);
  for (int64_t first = 0; first < params.class_count; first += kStagedClassCount) {
    rows.load({}, first);
    const auto best = rows.select_first();
    const auto is_better = best.value > row_max;
    argmax = select(is_better, best.index + Vector(first), argmax);
    row_max = select(rows.find_nan(), quiet_nan<Vector>(), select(is_better, best.value, row_max));
  }
  alignas(Vector) ComputeType maxima[Vector::kLaneCount], indices[Vector::kLaneCount];
  row_max.store(maxima), argmax.store(indices);
  const StridedSpan span = rows.get_span(params.samples);
  if (params.sample_count == 1 && params.samples.dtype == Dtype::kInt64 &&
      !any(!(abs(row_max) < infinity<Vector>()))) {
    int64_t* samples = params.samples.get_pointer<int64_t>(span.offset);
    for (int lane = 0; lane < span.count; ++lane) samples[lane * span.stride] = int(indices[lane]);
    return;
  }
  for (int lane = 0; lane < span.count; ++lane) {
    const bool is_valid = abs(maxima[lane]) < infinity<ComputeType>() ||
                          params.check_distribution(rows.get_coordinates(lane), maxima[lane]);
    const int64_t sample = is_valid ? int(indices[lane]) : params.invalid_index;
    for (int64_t i = 0; i < params.sample_count; ++i)
      params.samples.store_index(span.offset + lane * span.stride + i, sample);
  }
}

// Calls f(lane) for each set bit.
TORCHEXT_INLINE void for_each_lane(uint64_t lanes, auto f) {
  for (; lanes; lanes &= lanes - 1) f(std::countr_zero(lanes));
}

template <class ComputeType>
class ShortRowSampler {
  using Rows = ShortRows<ComputeType>;
  using Vector = typename Rows::Vector;
  static constexpr int kLaneCount = Rows::kLaneCount;

 public:
  ShortRowSampler(const LogitSamplingParams& params, Rows& rows)
      : params_(params), class_count_(params.class_count), rows_(rows) {}

  // Bit i of `lanes` selects the row in lane i.
  void sample_rows(uint64_t lanes) {
    rows_.load(params_.cap_and_mask.softcap);
    if (params_.cap_and_mask.bitmask.is_present()) apply_bitmask();
    rank_classes(read_filters());
    for_each_lane(lanes, [&](int lane) { lanes ^= uint64_t{!find_threshold(lane)} << lane; });
    if (params_.sample_count == 0) return;
    apply_thresholds();
    if (params_.draft.probs.is_present()) for_each_lane(lanes, [&](int i) { apply_draft(i); });
    if (params_.sample_count <= std::min(rows_.get_size(), kMinGuidedSampleCount))
      return sample_across_rows(lanes);
    Cdf cdf = make_workspace<Cdf>(WorkspaceKind::kTile, class_count_, params_.sample_count);
    for_each_lane(lanes, [&](int lane) { sample_along_row(lane, cdf); });
  }

  // This and find_tie_end_index are for Filters::find_threshold.
  ThresholdCount<ComputeType> find_top_k_top_p(int64_t k, double p) {
    if (k == 0 && p == 1) return {};
    last_rank_ = (k ? k : class_count_) - 1;
    if (p < 1) {
      double total = 0;
      for (int rank = 0; rank <= last_rank_; ++rank) total += get_weight(rank);
      // An early exit would be mispredicted.
      double removable_weight = total - p * total;
      int removed_count = 0;
      for (int rank = last_rank_; rank > 0; --rank)
        removed_count += (removable_weight -= get_weight(rank)) >= 0;
      last_rank_ -= removed_count;
    }
    return {rows_.logits.at[get_class_index(last_rank_)][lane_], 1};
  }

  int64_t find_tie_end_index(ThresholdCount<ComputeType>) const {
    return get_class_index(last_rank_) + 1;
  }

 private:
  void apply_bitmask() {
    for (int lane = 0; lane < rows_.get_size(); ++lane) {
      const BitmaskRow bitmask(params_.cap_and_mask, rows_.get_coordinates(lane));
      for (int c = 0; c < class_count_; ++c) {
        ComputeType& logit = rows_.logits.at[c][lane];
        logit = bitmask.load_bits(c) & 1 ? logit : -infinity<ComputeType>();
      }
    }
  }

  // Returns how many classes must be ranked.
  int read_filters() {
    const bool is_repeated = has_uniform_filters(params_);
    int rank_count = params_.support_size > 0 ? class_count_ : 1;
    for (int lane = 0; lane < kLaneCount; ++lane) {
      const bool is_read = lane == 0 || (!is_repeated && lane < rows_.get_size());
      const Filters& filters = filters_[lane] =
          is_read ? params_.read_filters(rows_.get_coordinates(lane)) : filters_[0];
      temperatures_[lane] = filters.temperature;
      if (is_read && (filters.top_k > 0 || filters.top_p < 1))
        rank_count = std::max<int>(rank_count, filters.top_k ? filters.top_k : class_count_);
    }
    return rank_count;
  }

  void rank_classes(int rank_count) {
    auto selection = rows_.select_first();
    select(rows_.find_nan(), quiet_nan<Vector>(), selection.value).store(maxima_);
    const ExpWeights<Vector> weights{TemperatureScale<Vector>::make(Vector::load(temperatures_)),
                                     selection.value};
    for (int c = 0; c < class_count_; ++c) weights(rows_.logits.load(c)).store(weights_.at[c]);
    for (int rank = 0; rank < rank_count; ++rank) {
      if (rank > 0) selection = rows_.select_next(selection);
      selection.index.store(order_.at[rank]);
    }
  }

  // Returns whether the row can be sampled.
  TORCHEXT_INLINE bool find_threshold(int lane) {
    const RowCoordinates row = rows_.get_coordinates(lane);
    if (!params_.check_distribution(row, maxima_[lane])) {
      params_.template store_invalid_row<ComputeType>(row);
      return false;
    }
    lane_ = lane, last_rank_ = 0;
    const auto threshold = filters_[lane_].find_threshold(*this, maxima_[lane_], class_count_);
    params_.store_threshold(row, threshold);
    for (int64_t rank = 0; rank < params_.support_size; ++rank) {
      const int c = rank < class_count_ ? get_class_index(rank) : 0;
      const bool is_kept = rank < class_count_ && threshold.supports(rows_.logits.at[c][lane_], c);
      params_.store_support(row, rank, is_kept ? c : -1);
    }
    thresholds_[lane] = threshold.value, tie_end_indices_[lane] = threshold.tie_end_index;
    return true;
  }

  void apply_thresholds() {
    const Vector threshold = Vector::load(thresholds_), tie_end = Vector::load(tie_end_indices_);
    for (int c = 0; c < class_count_; ++c) {
      const auto is_below =
          is_below_threshold(rows_.logits.load(c), threshold, Vector(c) >= tie_end);
      select(is_below, Vector(0), weights_.load(c)).store(weights_.at[c]);
    }
  }

  // Leaves weights whose sample is the position's token: the accepted one alone, or the residual.
  void apply_draft(int lane) {
    const RowCoordinates row = rows_.get_coordinates(lane);
    const DraftToken token = params_.draft.load_token(row, class_count_);
    if (!token.has_prob()) return;
    double total = 0;
    for (int c = 0; c < class_count_; ++c) total += weights_.at[c][lane];
    if (token.is_accepted(weights_.at[token.class_index][lane], total, params_.make_stream(row))) {
      for (int c = 0; c < class_count_; ++c) weights_.at[c][lane] = c == token.class_index;
      return;
    }
    const TensorRef& probs = params_.draft.probs;
    ComputeType draft_probs[kMaxShortSamplerClassCount];
    gather(probs, {probs.get_offset(row), probs.class_stride, class_count_}, draft_probs);
    for (int c = 0; c < class_count_; ++c) {
      ComputeType& weight = weights_.at[c][lane];
      weight = compute_residual(weight, ComputeType(total * token.prob_scale), draft_probs[c]);
    }
  }

  // This gives the samples of sample_along_row. The compiler vectorizes the loops over `size`.
  void sample_across_rows(uint64_t lanes) const {
    const int size = rows_.get_size();
    RandomStreams<kLaneCount> streams;
    for_each_lane(lanes,
                  [&](int i) { streams.set(i, params_.make_stream(rows_.get_coordinates(i))); });
    double totals[kLaneCount] = {};
    for (int c = 0; c < class_count_; ++c) {
      for (int i = 0; i < size; ++i) totals[i] += weights_.at[c][i];
    }
    for (int sample_index = 0; sample_index < params_.sample_count; ++sample_index) {
      double targets[kLaneCount], sums[kLaneCount] = {}, indices[kLaneCount] = {};
      streams.generate_uniforms(sample_index, size, targets);
      for (int i = 0; i < size; ++i) targets[i] = Cdf::get_target(targets[i], totals[i]);
      for (int c = 0; c < class_count_; ++c) {
        for (int i = 0; i < size; ++i)
          indices[i] += (sums[i] += weights_.at[c][i]) <= targets[i] ? 1.0 : 0.0;
      }
      for_each_lane(lanes, [&](int i) {
        params_.store_sample(rows_.get_coordinates(i), sample_index, indices[i]);
      });
    }
  }

  void sample_along_row(int lane, Cdf& cdf) const {
    const RowCoordinates row = rows_.get_coordinates(lane);
    cdf.build([&](int64_t c) { return weights_.at[c][lane]; });
    cdf.sample(
        params_.sample_count, params_.make_stream(row), /*is_split=*/true,
        [&](int64_t sample_index, int64_t c) { params_.store_sample(row, sample_index, c); });
  }

  int get_class_index(int rank) const { return order_.at[rank][lane_]; }
  ComputeType get_weight(int rank) const { return weights_.at[get_class_index(rank)][lane_]; }

  const LogitSamplingParams& params_;
  const int class_count_;
  Rows& rows_;
  Filters filters_[kLaneCount];
  alignas(Vector) ComputeType temperatures_[kLaneCount], maxima_[kLaneCount];
  alignas(Vector) ComputeType thresholds_[kLaneCount] = {}, tie_end_indices_[kLaneCount] = {};
  typename Rows::Tile weights_, order_;  // order_ has the class of each rank.

  // The current row, and the rank of the last class that top-k and top-p keep.
  int lane_, last_rank_;
};

// Samples each position of the requests that have accepted all their earlier draft tokens.
template <class ComputeType>
void verify_short_rows(const LogitSamplingParams& params, const ShortRows<ComputeType>& requests) {
  uint64_t lanes = requests.get_lanes();
  for (int64_t position = 0; lanes && position <= params.draft.length; ++position) {
    ShortRows<ComputeType> rows(params, Draft::get_row(requests.get_coordinates(0), position));
    ShortRowSampler(params, rows).sample_rows(lanes);
    for_each_lane(lanes, [&](int lane) {
      const RowCoordinates row = rows.get_coordinates(lane);
      const int64_t token = params.load_draft_sample(row);
      lanes ^= uint64_t((token < 0) | (token != params.draft.load_class_index(row))) << lane;
    });
  }
  for (int lane = 0; lane < requests.get_size(); ++lane)
    params.truncate_at_rejection(requests.get_coordinates(lane));
}

}  // namespace torchext
