// A row's full cumulative distribution: the fastest way to sample from a short row, or many times
// from a long one.
#pragma once

#include <bit>

#include "cpu/parallel.h"
#include "cpu/workspace.h"
#include "math/sampling/philox.h"

namespace torchext {

class Cdf {
 public:
  static bool should_use_cdf(int64_t class_count, int64_t sample_count) {
    return class_count <= kMaxShortCdfClassCount ||
           class_count <= kMaxCdfClassesPerSample * sample_count;
  }

  Cdf(BumpAllocator& allocator, int64_t class_count, int64_t sample_count)
      : class_count_(should_use_cdf(class_count, sample_count) ? class_count : 0),
        sums_(allocator.allocate<double>(class_count_ + 1)),
        guide_table_(allocator.allocate<int64_t>(class_count_ + 1)) {}

  // For a row with fewer classes than the constructor's.
  void set_class_count(int64_t class_count) { class_count_ = class_count; }

  // Returns the total.
  template <class Weight>
  TORCHEXT_INLINE double build(Weight get_weight) {
    double sum = 0;
    for (int64_t i = 0; i < class_count_; ++i) sums_[i] = sum += get_weight(i);
    return sum;
  }

  // Calls on_sample(sample_index, class_index) for each sample. The total must be finite and
  // positive.
  template <class F>
  TORCHEXT_INLINE void sample(int64_t count, RandomStream random, bool is_split, F on_sample) {
    const double total = sums_[class_count_ - 1];
    // Rounding can raise a target to the total only if that is subnormal.
    const double max_target = std::bit_cast<double>(std::bit_cast<int64_t>(total) - 1);
    const auto get_target = [=](int64_t sample_index) {
      return std::min(random.get_uniform(sample_index) * total, max_target);
    };
    if (class_count_ <= kMaxShortCdfClassCount && count < kMinGuidedSampleCount) {
      for (int64_t sample_index = 0; sample_index < count; ++sample_index) {
        const double target = get_target(sample_index);
        int index = 0;
        for (int i = 0; i < class_count_; ++i) index += sums_[i] <= target;
        on_sample(sample_index, index);
      }
      return;
    }
    // The guide table has, for each of `class_count_` equal buckets of the total, the first class
    // that can hold a target in it. A search from there takes one step on average.
    const double buckets_per_weight = std::min(class_count_ / total, Limits<double>::max());
    const auto get_bucket = [=, this](double sum) {
      return std::min(int64_t(sum * buckets_per_weight), class_count_);
    };
    std::fill_n(guide_table_, class_count_ + 1, class_count_ - 1);
    for (int64_t i = class_count_; i-- > 0;) guide_table_[get_bucket(sums_[i])] = i;
    for (int64_t i = class_count_; i-- > 0;)
      guide_table_[i] = std::min(guide_table_[i], guide_table_[i + 1]);
    parallel_for(count, is_split ? kCdfSampleCost : 0, [&](int64_t begin, int64_t end) {
      // The generator vectorizes if it runs separately from the search.
      constexpr int kBatchSize = 64, kVectorSize = 16;
      for (; begin < end; begin += kBatchSize) {
        const int size = std::min<int64_t>(kBatchSize, end - begin);
        double targets[kBatchSize];
        for (int i = 0; i < ((size + kVectorSize - 1) & -kVectorSize); ++i)
          targets[i] = get_target(begin + i);
        for (int i = 0; i < size; ++i) {
          int64_t index = guide_table_[get_bucket(targets[i])];
          index += sums_[index] <= targets[i];
          while (sums_[index] <= targets[i]) ++index;
          on_sample(begin + i, index);
        }
      }
    });
  }

 private:
  int64_t class_count_;
  double* sums_;
  int64_t* guide_table_;
};

}  // namespace torchext
