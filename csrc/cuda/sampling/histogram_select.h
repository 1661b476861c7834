// Order statistics of a row of logits, without sorting it. A histogram over a range of values shows
// which bin has the answer. That bin's logits are ranked if they are few, and are the next range
// otherwise. Weights are integers, so the order of the atomic additions cannot change a sum.
#pragma once

#include "cuda/sampling/row_cluster.h"
#include "math/sample.h"

namespace torchext {

// The largest exponent at which `class_count` weights of up to 2**exponent sum to at most 2**62.
inline int get_weight_exponent(int64_t class_count) { return 62 - ceil_log2(class_count); }

// Weights in [0, 1] as integers.
template <class ComputeType, class Weights>
struct FixedPointWeights {
  Weights weights;
  ComputeType unit;

  template <class... Arguments>
  TORCHEXT_DEVICE uint64_t operator()(Arguments... arguments) const {
    return uint64_t(fma(weights(arguments...), unit, ComputeType(0.5)));
  }
};

template <class ComputeType, class Weights>
TORCHEXT_DEVICE FixedPointWeights<ComputeType, Weights> to_fixed_point(Weights weights,
                                                                       int weight_exponent) {
  return {weights, ComputeType(uint64_t{1} << weight_exponent)};
}

template <class ComputeType>
struct SelectStorage {
  // A bin for each thread, in two halves because shared memory has only 32-bit atomic additions.
  uint32_t bin_low[kMaxSamplerBlockSize], bin_high[kMaxSamplerBlockSize];
  ComputeType block_candidates[kMaxSamplerBlockSize], candidates[kMaxSamplerBlockSize];
  uint64_t candidate_weights[kMaxSamplerBlockSize];
  uint32_t block_candidate_count;
  // What the thread that finds an answer tells the block.
  int bin;
  ComputeType value;
  uint64_t weight, excess_weight;
};

// The Selector of Filters::find_threshold. Every thread of the cluster makes the same calls and
// gets the same answers. Row has the logits:
//   for_each(may_match, f)    calls f on at least those of this thread's for which may_match holds,
//                             a predicate that holds for every value above one for which it does
//   for_each_maximum(k, f)    calls f on the maxima of disjoint sets of classes, of which the
//                             cluster has at least k if has_maxima(k)
//   find_tie_end_index(threshold, cluster)
template <class ComputeType, class Row>
class HistogramSelect {
  // Bins for the first round of top-k span at most this distance from the row's maximum.
  static constexpr ComputeType kTopKSpan = 64;

 public:
  // `maxima` is the range of the threads' finite maxima.
  TORCHEXT_DEVICE HistogramSelect(
      const Row& row, int64_t class_count, Range<ComputeType> maxima,
      FixedPointWeights<ComputeType, ExpWeights<ComputeType>> exp_weights, RowCluster& cluster,
      SelectStorage<ComputeType>& shared)
      : row_(row),
        class_count_(class_count),
        maxima_(maxima),
        exp_weights_(exp_weights),
        cluster_(cluster),
        shared_(shared) {}

  // The two filters are iterations of one loop, so that the kernel has their code only once. Top-k
  // gives every class a weight of 1.
  TORCHEXT_DEVICE ThresholdCount<ComputeType> find_top_k_top_p(int64_t k, double p) {
    ThresholdCount<ComputeType> found;
    uint64_t removed_tie_count = 0;  // Of the classes that equal the last one that top-k selects.
    TORCHEXT_UNROLL_BY(1)
    for (int filter_index = k > 0 ? 0 : 1; filter_index < (p < 1 ? 2 : 1); ++filter_index) {
      const bool is_top_k = prevent_hoisting(filter_index) == 0;
      const auto get_weight = [&](ComputeType x) { return is_top_k ? 1 : exp_weights_(x); };
      const Range<ComputeType> range{maximum(found.value, Limits<ComputeType>::lowest()),
                                     maxima_.high};
      const uint64_t removed_weight = removed_tie_count * get_weight(range.low);
      const auto get_target = [=](uint64_t total) {
        total -= removed_weight;
        const uint64_t target = is_top_k ? k : uint64_t(std::ceil(p * double(total)));
        return target < total ? target : total;
      };
      const ComputeType first_bins_low = is_top_k
                                             ? maximum(maxima_.low, range.high - kTopKSpan)
                                             : maximum(range.low, range.high - get_top_p_span(p));
      const SelectResult result = select(
          range, first_bins_low, is_top_k && row_.has_maxima(k) ? k : 0, get_weight, get_target);
      const uint64_t class_weight = get_weight(result.value);
      removed_tie_count = result.excess_weight / class_weight;
      found = ThresholdCount<ComputeType>::remove_ties(result.value, result.weight / class_weight,
                                                       removed_tie_count);
    }
    return found;
  }

  TORCHEXT_DEVICE int64_t find_tie_end_index(ThresholdCount<ComputeType> threshold) {
    return row_.find_tie_end_index(threshold, cluster_);
  }

 private:
  // Evenly spaced, from the top of a range down. The last also takes everything below the range.
  struct Bins {
    ComputeType high, first_factor, second_factor;

    // The reciprocal of the width is in two factors, since it may overflow.
    TORCHEXT_DEVICE explicit Bins(Range<ComputeType> range) : high(range.high) {
      const ComputeType width = minimum(
          maximum(high - range.low, Limits<ComputeType>::denorm_min()), Limits<ComputeType>::max());
      first_factor = 1 / std::sqrt(width);
      second_factor = first_factor * ComputeType(get_block_size());
    }

    TORCHEXT_DEVICE ComputeType get_position(ComputeType x) const {
      return minimum((high - x) * first_factor * second_factor, ComputeType(get_block_size() - 1));
    }

    TORCHEXT_DEVICE int find(ComputeType x) const { return int(get_position(x)); }
  };

  // Where the weight from the top down reaches a target: a bin or a value, its weight, and how much
  // of that is beyond the target.
  struct SelectResult {
    int bin;
    ComputeType value;
    uint64_t weight, excess_weight;
  };

  // The classes beyond this distance from the maximum have a total weight below 1 - p.
  TORCHEXT_DEVICE ComputeType get_top_p_span(double p) const {
    return log(ComputeType(class_count_) / ComputeType(1 - p)) /
           exp_weights_.weights.scale.inverse_temperature;
  }

  // The target is get_target(the weight of the whole range). If maximum_rank is positive, a first
  // round narrows the range to the bins down to that of the maximum with this rank. At least that
  // many classes reach those bins, and few others do.
  template <class Weight, class Target>
  TORCHEXT_DEVICE SelectResult select(Range<ComputeType> range, ComputeType first_bins_low,
                                      int64_t maximum_rank, Weight get_weight, Target get_target) {
    uint64_t target = 0;  // Within the current range, once a round has selected one bin.
    const auto get_range_target = [&](uint64_t total) {
      return target ? target : get_target(total);
    };
    for (bool has_candidates = has_top_k_candidates_; !has_candidates; maximum_rank = 0) {
      const bool is_over_maxima = prevent_hoisting(maximum_rank) > 0;
      const Bins bins({target ? range.low : first_bins_low, range.high});
      const auto add_all = [&](auto add) {
        if (is_over_maxima)
          return row_.for_each_maximum(maximum_rank, [&](ComputeType x) { add(bins.find(x), 1); });
        row_.for_each([&](ComputeType x) { return x >= range.low; },
                      [&](ComputeType x) {
                        if (x >= range.low && x <= range.high) add(bins.find(x), get_weight(x));
                      });
      };
      SelectResult found = search_bins(add_all, get_range_target);
      range = gather(range, bins, is_over_maxima ? 0 : found.bin, found.bin);
      has_candidates = candidate_count_ <= get_block_size();
      if (is_over_maxima) {
        first_bins_low = range.low;
        has_top_k_candidates_ = has_candidates;
      } else {
        target = found.weight - found.excess_weight;
        found.value = range.low;
        if (range.low == range.high) return found;
      }
    }
    return rank_candidates(range.low, get_weight, get_range_target);
  }

  // add_all(add) calls add(bin, weight).
  template <class Source, class Target>
  TORCHEXT_DEVICE SelectResult search_bins(Source add_all, Target get_target) {
    const int thread = get_thread_index(), last_bin = get_block_size() - 1;
    shared_.bin_low[thread] = shared_.bin_high[thread] = 0;
    sync_block();  // The bins are cleared before any thread adds to them.
    // Atomic additions to one address are serial, so the last bin and runs of one bin add up first.
    uint64_t last_bin_weight = 0, run_weight = 0;
    int run_bin = 0;
    add_all([&](int bin, uint64_t weight) {
      if (bin == last_bin) return void(last_bin_weight += weight);
      if (bin != run_bin) add_to_bin(run_bin, run_weight), run_weight = 0;
      run_bin = bin, run_weight += weight;
    });
    add_to_bin(run_bin, run_weight);
    last_bin_weight = sum_lanes(last_bin_weight);
    if (get_lane_index() == 0) add_to_bin(last_bin, last_bin_weight);
    cluster_.sync();  // Every block's bins are complete, and its earlier candidates have been read.

    if (thread == 0) shared_.block_candidate_count = 0;
    uint64_t weight = 0;
    TORCHEXT_UNROLL
    for (int block = 0; block < kMaxClusterSize; ++block) {
      if (block >= cluster_.get_size()) continue;
      const SelectStorage<ComputeType>& other = *cluster_.map(&shared_, block);
      weight += uint64_t{other.bin_high[thread]} << 32 | other.bin_low[thread];
    }
    const Prefix prefix = cluster_.scan(weight, true);
    const uint64_t target = get_target(prefix.total);
    return broadcast(prefix.exclusive < target && target <= prefix.exclusive + weight,
                     {thread, 0, weight, prefix.exclusive + weight - target});
  }

  TORCHEXT_DEVICE void add_to_bin(int bin, uint64_t weight) {
    if (weight == 0) return;
    const uint32_t low = uint32_t(weight), carry = atomic_add(&shared_.bin_low[bin], low) > ~low;
    if (const uint32_t high = uint32_t(weight >> 32) + carry)
      atomic_add(&shared_.bin_high[bin], high);
  }

  // Returns the exact range of the logits within `range` and the given bins. If they are no more
  // than a block's threads, every block gets them all as candidates. This must follow search_bins.
  TORCHEXT_DEVICE Range<ComputeType> gather(Range<ComputeType> range, const Bins& bins,
                                            int first_bin, int last_bin) {
    const uint32_t capacity = get_block_size();
    const auto may_match = [&](ComputeType x) {
      return x >= range.low && bins.get_position(x) < ComputeType(last_bin + 1);
    };
    Range<ComputeType> found;
    bool is_full = false;
    row_.for_each(may_match, [&](ComputeType x) {
      if (!may_match(x) || bins.get_position(x) < ComputeType(first_bin) || x > range.high) return;
      found.include({x, x});
      if (is_full) return;
      const uint32_t index = atomic_add(&shared_.block_candidate_count, 1);
      is_full = index >= capacity;
      if (!is_full) shared_.block_candidates[index] = x;
    });
    found = cluster_.reduce(found);  // Also, every block's bins have been read.

    int source_block = 0, source_index = -1;
    candidate_count_ = 0;
    TORCHEXT_UNROLL
    for (int block = 0; block < kMaxClusterSize; ++block) {
      if (block >= cluster_.get_size()) continue;
      if (get_thread_index() >= candidate_count_)
        source_block = block, source_index = get_thread_index() - candidate_count_;
      candidate_count_ += *cluster_.map(&shared_.block_candidate_count, block);
    }
    if (candidate_count_ <= get_block_size() && get_thread_index() < candidate_count_)
      shared_.candidates[get_thread_index()] =
          *cluster_.map(&shared_.block_candidates[source_index], source_block);
    return found;
  }

  // Each thread sums the weights of the candidates that precede its own.
  template <class Weight, class Target>
  TORCHEXT_DEVICE SelectResult rank_candidates(ComputeType low, Weight get_weight,
                                               Target get_target) {
    const int thread = get_thread_index();
    const bool has_candidate = thread < candidate_count_;
    const ComputeType value = has_candidate ? shared_.candidates[thread] : low;
    const uint64_t weight = has_candidate && value >= low ? get_weight(value) : 0;
    shared_.candidate_weights[thread] = weight;
    sync_block();  // Every candidate and weight is written before any is read.
    uint64_t above = 0, total = 0;
    int tie_count = 0, tie_rank = 0;
    TORCHEXT_UNROLL_BY(4)
    for (int i = 0; has_candidate && i < candidate_count_; ++i) {
      const ComputeType other = shared_.candidates[i];
      total += shared_.candidate_weights[i];
      above += other > value ? shared_.candidate_weights[i] : 0;
      tie_count += other == value;
      tie_rank += other == value && i < thread;
    }
    const uint64_t target = get_target(total), end = above + tie_count * weight;
    return broadcast(has_candidate && tie_rank == 0 && above < target && target <= end,
                     {0, value, end - above, end - target});
  }

  // Exactly one thread of the block has the answer. A barrier must separate two calls.
  TORCHEXT_DEVICE SelectResult broadcast(bool has_answer, SelectResult answer) {
    if (has_answer) {
      shared_.bin = answer.bin, shared_.value = answer.value;
      shared_.weight = answer.weight, shared_.excess_weight = answer.excess_weight;
    }
    sync_block();  // The answer is written before it is read.
    return {shared_.bin, shared_.value, shared_.weight, shared_.excess_weight};
  }

  const Row& row_;
  int64_t class_count_;
  Range<ComputeType> maxima_;
  FixedPointWeights<ComputeType, ExpWeights<ComputeType>> exp_weights_;
  RowCluster& cluster_;
  SelectStorage<ComputeType>& shared_;
  int candidate_count_ = 0;
  bool has_top_k_candidates_ = false;  // They include every class that top-k selects.
};

// A row's distribution after its filters. An invalid row has a maximum that is not finite.
template <class ComputeType>
struct FilteredDistribution {
  ExpWeights<ComputeType> exp_weights;
  Threshold<ComputeType> threshold;
};

// `thread_max` is the largest of this thread's logits, or NaN if any is.
template <class ComputeType, class Row>
TORCHEXT_DEVICE FilteredDistribution<ComputeType> apply_filters(
    const LogitSamplingParams& params, const RowCoordinates& coordinates, const Filters& filters,
    const Row& row, ComputeType thread_max, int weight_exponent, RowCluster& cluster,
    SelectStorage<ComputeType>& shared) {
  const Range<ComputeType> maxima = cluster.reduce(Range<ComputeType>{
      thread_max > -infinity<ComputeType>() ? thread_max : infinity<ComputeType>(), thread_max});
  const ExpWeights<ComputeType> exp_weights{
      TemperatureScale<ComputeType>::make(ComputeType(filters.temperature)), maxima.high};
  if (!params.check_distribution(coordinates, maxima.high))
    return {exp_weights, Threshold<ComputeType>::make_empty()};
  HistogramSelect<ComputeType, Row> selector(
      row, params.class_count, maxima, to_fixed_point<ComputeType>(exp_weights, weight_exponent),
      cluster, shared);
  return {exp_weights, filters.find_threshold(selector, maxima.high, params.class_count)};
}

}  // namespace torchext
