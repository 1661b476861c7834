// Sorts the largest of many candidates in nearly linear time. One pass distributes them over equal
// ranges of values, which leaves about one in each range and none to compare in most.
#pragma once

#include <algorithm>

#include "cpu/workspace.h"
#include "math/common/candidate.h"

namespace torchext {

template <class ComputeType>
class CandidateSorter {
  using Item = Candidate<ComputeType>;

 public:
  CandidateSorter(BumpAllocator& allocator, int64_t capacity)
      : candidates_(allocator.allocate<Item>(capacity)),
        sorted_(allocator.allocate<Item>(capacity)),
        bucket_ends_(allocator.allocate<int64_t>(get_bucket_count(capacity) + 1)) {}

  // The caller fills them with values that are neither NaN nor +inf.
  Item* get_candidates() const { return candidates_; }

  // Returns the first k of `count` candidates, in order.
  const Item* sort(int64_t count, int64_t k) const {
    if (count <= kMaxInsertionSortCount) return sort_by_insertion(candidates_, count);
    const int64_t bucket_count = get_bucket_count(count);
    const auto get_bucket = make_bucket_function(count, bucket_count);
    const Item* const candidates = candidates_;
    int64_t* const ends = bucket_ends_;
    std::fill_n(ends, bucket_count + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++ends[get_bucket(candidates[i]) + 1];
    // Each entry becomes its bucket's beginning, and then advances to its end. All the buckets
    // after the k-th candidate's become one, which is never sorted.
    int64_t used_count = 0, used_end = 0, max_size = 0;
    while (used_end < k) {
      max_size = std::max(max_size, ends[++used_count]);
      ends[used_count] = used_end += ends[used_count];
    }
    for (int64_t i = 0; i < count; ++i)
      sorted_[ends[std::min(get_bucket(candidates[i]), used_count)]++] = candidates[i];
    for (int64_t bucket = 0, begin = 0; max_size > kMaxInsertionSortCount && bucket < used_count;
         begin = ends[bucket++]) {
      if (ends[bucket] - begin <= kMaxInsertionSortCount) continue;
      sort_by_comparison(begin, std::min(k, ends[bucket]), ends[bucket]);
      if (bucket + 1 == used_count) used_end = k;
    }
    return sort_by_insertion(sorted_, used_end);
  }

 private:
  static constexpr int kMaxInsertionSortCount = 16;

  // More buckets than candidates avoid mispredicted comparisons, while they fit in L1.
  static int64_t get_bucket_count(int64_t count) {
    return std::max(count, std::min<int64_t>(4 * count, 4096));
  }

  // A lower value never has an earlier bucket, so no difference may overflow or meet a scale of 0.
  auto make_bucket_function(int64_t count, int64_t bucket_count) const {
    // Any range gives the right order, so it is that of a sample.
    ComputeType highest = Limits<ComputeType>::lowest(), lowest = Limits<ComputeType>::max();
    for (int64_t i = 0, step = count < 256 ? 1 : 7; i < count; i += step) {
      const ComputeType value = candidates_[i].value;
      highest = std::max(highest, value);
      lowest = value > -infinity<ComputeType>() ? std::min(lowest, value) : lowest;
    }
    const double last = bucket_count - 1;
    const double scale =
        std::min(last / std::max(0.5 * highest - 0.5 * lowest, 0.0), Limits<double>::max());
    return [=](const Item& item) {
      return int64_t(std::max(0.0, std::min(last, (0.5 * highest - 0.5 * item.value) * scale)));
    };
  }

  void sort_by_comparison(int64_t begin, int64_t middle, int64_t end) const {
    const auto precedes = [](const Item& a, const Item& b) { return a.precedes(b); };
    if (std::is_sorted(sorted_ + begin, sorted_ + end, precedes)) return;  // Ties are.
    std::nth_element(sorted_ + begin, sorted_ + middle, sorted_ + end, precedes);
    std::sort(sorted_ + begin, sorted_ + middle, precedes);
  }

  static const Item* sort_by_insertion(Item* items, int64_t count) {
    for (int64_t i = 1; i < count; ++i) {
      const Item item = items[i];
      if (item.value < items[i - 1].value) continue;
      int64_t j = i;
      for (; j > 0 && item.precedes(items[j - 1]); --j) items[j] = items[j - 1];
      items[j] = item;
    }
    return items;
  }

  Item *candidates_, *sorted_;
  int64_t* bucket_ends_;
};

}  // namespace torchext
