// Copies between an operand, of any dtype and strides, and a small dense buffer of the compute
// type. Kernels are therefore compiled for float and double alone.
#pragma once

#include "core/tensor_ref.h"
#include "cpu/simd/wide_vec.h"
#include "cpu/tuning.h"

namespace torchext {

// `count` elements, `stride` apart, from `offset` on.
struct StridedSpan {
  int64_t offset, stride, count;
};

template <class ComputeType>
void gather(const TensorRef& operand, StridedSpan span, ComputeType* buffer);

template <class ComputeType>
void scatter(const TensorRef& operand, StridedSpan span, const ComputeType* buffer);

template <class ComputeType>
inline constexpr int kMaxBatchSize = kMaxBatchBytesPerClass / sizeof(ComputeType);

// A tile is stored class by class, each class as one wide vector of rows.
template <class ComputeType>
inline constexpr int kStagedRowCount = WideVec<ComputeType>::kLaneCount;
template <class ComputeType>
inline constexpr int kBatchVectorCount = kMaxBatchSize<ComputeType> / kStagedRowCount<ComputeType>;
inline constexpr int kStagedClassCount = 64;

struct StridedTile {
  StridedSpan rows;
  int64_t class_stride;
  int class_count;
};

inline bool is_row_major(const TensorRef& operand) {
  return operand.class_stride < operand.row_strides[0];
}

// A batch takes one step for each class of each of its vectors, and each step prefetches a wide
// vector's bytes that are loaded soon. A burst has one step for each vector of a full batch, and
// covers adjacent cache lines, because only those engage the hardware's prefetcher too.
struct PrefetchStream {
  const char* start;
  int64_t step_bytes;   // Within a burst.
  int64_t burst_bytes;  // From one burst to the next.
};

// `offset` is that of the batch's first row.
template <class ComputeType>
PrefetchStream make_prefetch_stream(const TensorRef& operand, int64_t offset, int64_t class_count);

// Lanes past the last row are given placeholder values.
template <class ComputeType>
void gather_tile(const TensorRef& operand, const StridedTile& tile, ComputeType* buffer);

template <class ComputeType>
void scatter_tile(const TensorRef& operand, const StridedTile& tile, const ComputeType* buffer);

}  // namespace torchext
