// A row's full cumulative distribution: the fastest way to sample from a short row, or many times
// from a long one.
#pragma once

#include <bit>

#include "cpu/parallel.h"
#include "cpu/sampling/uniforms.h"
#include "cpu/workspace.h"

namespace torchext {

class Cdf {
 public:
  static bool should_use_cdf(int64_t class_count, int64_t sample_count) {
    return class_count <= kMaxShortCdfClassCount ||
           class_count <= kMaxCdfClassesPerSample * sample_count;
  }

  // The sample is the first class whose cumulative weight exceeds this.
  TORCHEXT_INLINE static double get_target(double uniform, double total) {
    // Rounding can raise the product to the total only if that is subnormal.
    return std::min(uniform * total, std::bit_cast<double>(std::bit_cast<uint64_t>(total) - 1));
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
    const auto search_linearly = [&](double uniform) {
      const double target = get_target(uniform, total);
      int64_t index = 0;
      for (int64_t i = 0; i < class_count_; ++i) index += sums_[i] <= target;
      return index;
    };
    if (class_count_ <= kMaxShortCdfClassCount && count < kMinVectorizedSampleCount) {
      for (int64_t i = 0; i < count; ++i) on_sample(i, search_linearly(random.get_uniform(i)));
      return;
    }
    const auto sample_batches = [&](auto search) {
      parallel_for(count, is_split ? kCdfSampleCost : 0, [&](int64_t begin, int64_t end) {
        constexpr int kBatchSize = 64;
        for (double uniforms[kBatchSize]; begin < end; begin += kBatchSize) {
          const int size = std::min<int64_t>(kBatchSize, end - begin);
          generate_uniforms(random, begin, size, uniforms);
          for (int i = 0; i < size; ++i) on_sample(begin + i, search(uniforms[i]));
        }
      });
    };
    if (class_count_ <= kMaxShortCdfClassCount && count < kMinGuidedSampleCount)
      return sample_batches(search_linearly);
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
    sample_batches([&](double uniform) {
      const double target = get_target(uniform, total);
      int64_t index = guide_table_[get_bucket(target)];
      index += sums_[index] <= target;
      while (sums_[index] <= target) ++index;
      return index;
    });
  }

 private:
  int64_t class_count_;
  double* sums_;
  int64_t* guide_table_;
};

}  // namespace torchext
