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
        bucket_ends_(allocator.allocate<int64_t>(capacity + 1)) {}

  // The caller fills them with values that are neither NaN nor +inf.
  Item* get_candidates() const { return candidates_; }

  // Returns the first k of `count` candidates, in order.
  const Item* sort(int64_t count, int64_t k) const {
    if (count <= kMaxInsertionSortCount) return sort_by_insertion(candidates_, count);
    const auto get_bucket = make_bucket_function(count);
    std::fill_n(bucket_ends_, count + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++bucket_ends_[get_bucket(candidates_[i]) + 1];
    // Each entry becomes its bucket's beginning, and then advances to its end.
    int64_t bucket_count = 0;
    for (; bucket_ends_[bucket_count] < k; ++bucket_count)
      bucket_ends_[bucket_count + 1] += bucket_ends_[bucket_count];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t bucket = get_bucket(candidates_[i]);
      if (bucket < bucket_count) sorted_[bucket_ends_[bucket]++] = candidates_[i];
    }
    int64_t begin = 0;
    for (int64_t bucket = 0; bucket < bucket_count; begin = bucket_ends_[bucket++]) {
      const int64_t end = bucket_ends_[bucket];
      if (end - begin > kMaxInsertionSortCount) sort_by_comparison(begin, std::min(k, end), end);
    }
    const int64_t last_begin = bucket_count > 1 ? bucket_ends_[bucket_count - 2] : 0;
    return sort_by_insertion(sorted_, begin - last_begin > kMaxInsertionSortCount ? k : begin);
  }

 private:
  static constexpr int kMaxInsertionSortCount = 16;

  // A lower value never has an earlier bucket. A NaN product selects the last one.
  auto make_bucket_function(int64_t count) const {
    ComputeType highest = Limits<ComputeType>::lowest(), lowest = Limits<ComputeType>::max();
    for (int64_t i = 0; i < count; ++i) {
      const ComputeType value = candidates_[i].value;
      highest = std::max(highest, value);
      lowest = value > -infinity<ComputeType>() ? std::min(lowest, value) : lowest;
    }
    const double last = count - 1, scale = last / std::max(double(highest) - lowest, 0.0);
    return [=](const Item& item) {
      return int64_t(std::min(last, (double(highest) - item.value) * scale));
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
