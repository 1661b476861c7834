// A row as whole vectors, grouped into the segments that are the leaves of a sum tree.
#pragma once

#include <algorithm>

#include "cpu/simd/vec_load_store.h"
#include "cpu/simd/vec_math.h"
#include "cpu/tuning.h"
#include "math/sampling/sum_tree.h"

namespace torchext {

using SegmentTree = SumTree<16>;

inline int64_t get_segment_count(int64_t class_count) {
  return ceil_div(class_count, kSegmentSize);
}

// Contiguous elements of type T, read as S, with `padding` after the last.
template <class ComputeType, class StorageType>
class SegmentedRow {
  using Vector = Vec<ComputeType>;
  static constexpr int kLaneCount = Vector::kLaneCount;

 public:
  TORCHEXT_INLINE SegmentedRow(const StorageType* data, int64_t size, ComputeType padding)
      : data_(data), size_(size), padding_(padding) {}

  int64_t get_size() const { return size_; }
  int64_t get_segment_count() const { return torchext::get_segment_count(size_); }
  ComputeType operator[](int64_t i) const { return convert<ComputeType>(data_[i]); }

  // Calls f(vector, its first class).
  template <class F>
  TORCHEXT_INLINE void for_each_vector(int64_t segment, F f) const {
    int64_t i = segment * kSegmentSize;
    const int64_t end = std::min(i + kSegmentSize, size_);
#pragma GCC unroll 4
    for (; i + kLaneCount <= end; i += kLaneCount) f(load_vector<ComputeType>(data_ + i), i);
    if (i < end) f(load_partial(data_ + i, end - i, Vector(padding_)), i);
  }

  // Reduces f(vector, its first class) over a segment, lane by lane.
  template <class F, class ReduceOp>
  TORCHEXT_INLINE Vector transform_reduce(int64_t segment, Vector identity, F f,
                                          ReduceOp reduce_op) const {
    Vector total = identity, other = identity;
    for_each_vector(segment, [&](Vector x, int64_t i) {
      total = std::exchange(other, reduce_op(total, f(x, i)));
    });
    return reduce_op(total, other);
  }

  template <class F>
  TORCHEXT_INLINE ComputeType sum_segment(int64_t segment, F f) const {
    return horizontal_reduce(transform_reduce(segment, Vector(0), f, kAdd), kAdd).v[0];
  }

  template <class Weights>
  TORCHEXT_INLINE double sum_weights(Weights get_weights) const {
    double total = 0;
    for (int64_t segment = 0; segment < get_segment_count(); ++segment)
      total += sum_segment(segment, [&](Vector x, int64_t) { return get_weights(x); });
    return total;
  }

  TORCHEXT_INLINE void prefetch(int64_t class_index, int64_t distance) const {
    torchext::prefetch(data_ + class_index, distance * sizeof(StorageType));
  }

  // The class of a segment at which leaf.uniform of its weight is reached. Any fixed order of the
  // classes gives the same distribution, and lane by lane is the fastest.
  template <class Weights>
  TORCHEXT_INLINE int64_t search_segment(SearchResult leaf, Weights get_weights) const {
    alignas(kVectorBytes) ComputeType weights[kSegmentSize];
    const int64_t first = leaf.index * kSegmentSize;
    const auto store_weights = [&](Vector x, int64_t i) {
      const Vector w = get_weights(x, i);
      w.store(weights + (i - first));
      return w;
    };
    const Vector sums = transform_reduce(leaf.index, Vector(0), store_weights, kAdd);
    const SearchResult lane =
        search_inverse_cdf(kLaneCount, leaf.uniform, [&](int i) { return sums.v[i]; });
    const int vector_count = ceil_div(std::min<int64_t>(kSegmentSize, size_ - first), kLaneCount);
    const SearchResult vector = search_inverse_cdf(
        vector_count, lane.uniform, [&](int i) { return weights[i * kLaneCount + lane.index]; });
    return first + vector.index * kLaneCount + lane.index;
  }

 private:
  const StorageType* data_;
  int64_t size_;
  ComputeType padding_;
};

}  // namespace torchext
