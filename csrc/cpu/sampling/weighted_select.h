// Finds how many of a row's lowest values have at most a given total weight, without sorting the
// row.
//
// This is Floyd and Rivest's selection with weights: a small sample suggests two values that
// enclose the answer, and one pass sums the weight below them and copies the values between them.
// The weight is counted from the bottom, where a sample estimates it well even if a few classes
// hold nearly all of it.
#pragma once

#include "cpu/sampling/segmented_row.h"
#include "math/sampling/threshold.h"

namespace torchext {

// Weight maps a vector of values to their weights, and must give the padding of a SegmentedRow 0.
template <class ComputeType, class Weight>
class WeightedSelect {
  using Vector = Vec<ComputeType>;
  using List = SegmentedRow<ComputeType, ComputeType>;

 public:
  // Each buffer has capacity for all the values.
  WeightedSelect(Weight get_weights, ComputeType* const (&buffers)[2])
      : get_weights_(get_weights), candidates_(buffers[0]), previous_candidates_(buffers[1]) {}

  // The highest threshold that removes at most removable_weight and selects at least one value.
  template <class StorageType>
  ThresholdCount<ComputeType> find_threshold(const SegmentedRow<ComputeType, StorageType>& values,
                                             double removable_weight) {
    removable_weight_ = removable_weight;
    bool is_done = partition_candidates(values);
    while (!is_done) {
      std::swap(candidates_, previous_candidates_);
      is_done = partition_candidates(
          List(previous_candidates_, candidate_count_, -infinity<ComputeType>()));
    }
    return threshold_;
  }

 private:
  static constexpr int kSampleSize = 32;
  static constexpr int kMargin = 4;

  // Either finds threshold_, or leaves fewer values to search in candidates_.
  template <class StorageType>
  bool partition_candidates(const SegmentedRow<ComputeType, StorageType>& values) {
    const int count = std::min<int64_t>(kSampleSize, values.get_size());
    alignas(64) ComputeType sample[kSampleSize], weights[kSampleSize];
    for (int i = 0; i < kSampleSize; i += Vector::kLaneCount) infinity<Vector>().store(sample + i);
    const bool is_exhaustive = count == values.get_size();
    for (int i = 0; i < count; ++i)
      sample[i] = values[is_exhaustive ? i : (2 * i + 1) * values.get_size() / (2 * kSampleSize)];
    sort(sample, count);
    for (int i = 0; i < count; i += Vector::kLaneCount)
      get_weights_(minimum(Vector::load(sample + i), Vector(sample[count - 1]))).store(weights + i);
    if (is_exhaustive) return search_sorted(sample, weights, count);

    int rank = 0;
    for (double remaining_weight = removable_weight_ * count / values.get_size();
         rank < count && (remaining_weight -= weights[rank]) >= 0;)
      ++rank;
    // Ties can keep a range from shrinking. A single pivot always makes progress.
    const int margin = is_stalled_ ? 0 : kMargin;
    const ComputeType lowest = Limits<ComputeType>::lowest();
    const ComputeType low =
        std::max(rank >= margin ? sample[std::min(rank - margin, count - 1)] : lowest, lowest);
    const ComputeType high = is_stalled_             ? low
                             : rank + margin < count ? std::max(sample[rank + margin], lowest)
                                                     : infinity<ComputeType>();

    double below = 0, between = 0;
    ComputeType* end = candidates_;
    typename Vector::Mask has_above{};
    for (int64_t segment = 0; segment < values.get_segment_count(); ++segment) {
      Vector lanes_below(0), lanes_between(0);
      values.for_each_vector(segment, [&](Vector x, int64_t) {
        const Vector w = get_weights_(x);
        const auto is_below = x < Vector(low);
        const auto is_above = x > Vector(high), is_between = !(is_below | is_above);
        lanes_below = select(is_below, lanes_below + w, lanes_below);
        lanes_between = select(is_between, lanes_between + w, lanes_between);
        has_above = has_above | is_above;
        end += compress(end, is_between, x);
      });
      below += horizontal_reduce(lanes_below, kAdd).v[0];
      between += horizontal_reduce(lanes_between, kAdd).v[0];
    }
    candidate_count_ = end - candidates_;
    // Rounding can make removable_weight exceed the total, but the highest value must remain.
    if (removable_weight_ < below || (candidate_count_ == 0 && !any(has_above))) {
      filter_candidates(values,
                        [=](Vector x) { return (x < Vector(low)) & (x >= Vector(lowest)); });
    } else if (removable_weight_ >= below + between && any(has_above)) {
      removable_weight_ -= below + between;
      filter_candidates(values, [=](Vector x) { return x > Vector(high); });
    } else {
      removable_weight_ -= below;
      if (low == high) {
        threshold_ = ThresholdCount<ComputeType>::break_ties(
            low, candidate_count_, get_weights_(Vector(low)).v[0], removable_weight_);
        return true;
      }
    }
    is_stalled_ = !is_stalled_ && candidate_count_ > values.get_size() / 4 * 3;
    return false;
  }

  template <class StorageType, class Condition>
  void filter_candidates(const SegmentedRow<ComputeType, StorageType>& values,
                         Condition condition) {
    ComputeType* end = candidates_;
    for (int64_t segment = 0; segment < values.get_segment_count(); ++segment) {
      values.for_each_vector(segment,
                             [&](Vector x, int64_t) { end += compress(end, condition(x), x); });
    }
    candidate_count_ = end - candidates_;
  }

  bool search_sorted(const ComputeType* sorted, const ComputeType* weights, int count) {
    for (int first = 0, end; first < count; first = end) {
      for (end = first + 1; end < count && sorted[end] == sorted[first];) ++end;
      const double weight = double(weights[first]) * (end - first);
      if (removable_weight_ < weight || end == count) {
        threshold_ = ThresholdCount<ComputeType>::break_ties(sorted[first], end - first,
                                                             weights[first], removable_weight_);
        break;
      }
      removable_weight_ -= weight;
    }
    return true;
  }

  // By counting the smaller values, which has no branch to mispredict.
  static void sort(ComputeType (&values)[kSampleSize], int count) {
    ComputeType sorted[kSampleSize];
    for (int i = 0; i < count; i += Vector::kLaneCount) {
      const Vector x = Vector::load(values + i), index = Vector::iota() + Vector(i);
      Vector rank(0);
      for (int j = 0; j < count; ++j) {
        const Vector other(values[j]);
        rank = select((other < x) | ((other == x) & (Vector(j) < index)), rank + Vector(1), rank);
      }
      for (int lane = 0; lane < std::min(Vector::kLaneCount, count - i); ++lane)
        sorted[int(rank.v[lane])] = x.v[lane];
    }
    std::copy_n(sorted, count, values);
  }

  Weight get_weights_;
  ComputeType *candidates_, *previous_candidates_;
  int64_t candidate_count_ = 0;
  double removable_weight_ = 0;
  bool is_stalled_ = false;
  ThresholdCount<ComputeType> threshold_;
};

// Selects the k largest values, not counting -inf.
template <class ComputeType>
ThresholdCount<ComputeType> select_largest(const ComputeType* values, int64_t size, int64_t k,
                                           ComputeType* const (&buffers)[2]) {
  using Vector = Vec<ComputeType>;
  const SegmentedRow<ComputeType, ComputeType> list(values, size, -infinity<ComputeType>());
  const auto count_one = [](Vector x) {
    return select(x > -infinity<Vector>(), Vector(1), Vector(0));
  };
  const double count = list.sum_weights(count_one);
  if (count < k) return {};
  return WeightedSelect<ComputeType, decltype(count_one)>(count_one, buffers)
      .find_threshold(list, count - k);
}

}  // namespace torchext
