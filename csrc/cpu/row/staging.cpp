#include "cpu/row/staging.h"

#include <algorithm>

#include "cpu/simd/transpose.h"
#include "cpu/simd/vec_load_store.h"
#include "cpu/tuning.h"
#include "cpu/workspace.h"

namespace torchext {
namespace {

// Tile operands are floating, or masks of bytes.
template <class F>
TORCHEXT_INLINE void dispatch_operand_dtype(Dtype dtype, F f) {
  is_floating(dtype) ? dispatch_floating_dtype(dtype, f) : f(uint8_t{});
}

// The same, for an f so short that the loop's own instructions would count.
template <int kLaneCount, class F>
TORCHEXT_INLINE void for_each_vector_unrolled(int64_t count, F f) {
  int64_t i = 0;
  for (; i + 4 * kLaneCount <= count; i += 4 * kLaneCount)
    f(i), f(i + kLaneCount), f(i + 2 * kLaneCount), f(i + 3 * kLaneCount);
  for (; i < count; i += kLaneCount) f(std::min(i, count - kLaneCount));
}

template <class ComputeType, class StorageType>
TORCHEXT_INLINE void read(const StorageType* source, int64_t stride, int64_t count,
                          ComputeType* buffer) {
  constexpr int kLaneCount = Vec<ComputeType>::kLaneCount;
  if (count >= kLaneCount && stride == 1) {
    for_each_vector_unrolled<kLaneCount>(
        count, [&](int64_t i) { load_vector<ComputeType>(source + i).store(buffer + i); });
  } else if (count >= kLaneCount && stride == 0) {
    const Vec<ComputeType> value(convert<ComputeType>(*source));
    for_each_vector<kLaneCount>(count, [&](int64_t i) { value.store(buffer + i); });
  } else if (count > kLaneCount && stride == 2) {
    // The second load starts one early, so that it ends on an element of the span.
    for_each_vector<kLaneCount>(count, [&](int64_t i) {
      const auto get_even_lane = [](int lane) {
        return 2 * lane + (2 * lane >= Vec<ComputeType>::kLaneCount);
      };
      const StorageType* pair = source + 2 * i;
      shuffle(load_vector<ComputeType>(pair), load_vector<ComputeType>(pair + kLaneCount - 1),
              get_even_lane)
          .store(buffer + i);
    });
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) buffer[i] = convert<ComputeType>(source[i * stride]);
  }
}

template <int kPrefetchBytes = 0, class ComputeType, class StorageType>
TORCHEXT_INLINE void write(StorageType* destination, int64_t stride, int64_t count,
                           const ComputeType* buffer) {
  constexpr int kLaneCount = Vec<ComputeType>::kLaneCount;
  if (count >= kLaneCount && stride == 1) {
    for_each_vector_unrolled<kLaneCount>(count, [&](int64_t i) {
      if (kPrefetchBytes) prefetch(destination + i, kPrefetchBytes);
      store_vector(destination + i, Vec<ComputeType>::load(buffer + i));
    });
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) destination[i * stride] = convert<StorageType>(buffer[i]);
  }
}

template <class ComputeType>
using TileTransposer = Transposer<ComputeType, kStagedRowCount<ComputeType>>;

// Whether a tile's classes are adjacent, and its rows are enough to fill a vector.
template <class ComputeType>
bool needs_transpose(const StridedTile& tile) {
  return tile.class_stride == 1 && tile.class_count > 1 && tile.rows.stride > 1 &&
         tile.rows.count >= Vec<ComputeType>::kLaneCount;
}

// Calls f(offset, stride, count, index in the buffer) with the rows of each class.
template <class ComputeType, class F>
TORCHEXT_INLINE void for_each_class(const StridedTile& tile, F f) {
  const StridedSpan rows = tile.rows;
  const auto run_loop = [&, class_count = tile.class_count, stride = tile.class_stride](
                            int64_t row_stride, int64_t count) __attribute__((always_inline)) {
    for (int c = 0; c < class_count; ++c)
      f(c * stride, row_stride, count, c * kStagedRowCount<ComputeType>);
  };
  // A full, contiguous tile gets a copy of the loop without branches.
  rows.stride == 1 && rows.count == kStagedRowCount<ComputeType>
      ? run_loop(1, kStagedRowCount<ComputeType>)
      : run_loop(rows.stride, rows.count);
}

// Whether a tile's rows are adjacent, and too few to fill it.
template <class ComputeType>
bool is_partial(const StridedTile& tile) {
  return tile.rows.stride == 1 && tile.rows.count < kStagedRowCount<ComputeType>;
}

// Calls f(offset, index in the buffer) for each class of the vector of rows from first_row on.
template <class ComputeType, class F>
TORCHEXT_INLINE void for_each_class_vector(const StridedTile& tile, int first_row, F f) {
  const int64_t class_count = tile.class_count, stride = tile.class_stride;
  for (int64_t c = 0; c < class_count; ++c)
    f(c * stride + first_row, c * kStagedRowCount<ComputeType> + first_row);
}

template <class ComputeType, class StorageType>
TORCHEXT_INLINE void read_partial_tile(const StorageType* source, const StridedTile& tile,
                                       ComputeType* buffer) {
  using Vector = Vec<ComputeType>;
  for (int row = 0; row < kStagedRowCount<ComputeType>; row += Vector::kLaneCount) {
    const auto fill = [&](auto load) {
      for_each_class_vector<ComputeType>(
          tile, row, [=](int64_t from, int64_t to) { load(from).store(buffer + to); });
    };
    const int count = tile.rows.count - row;
    if (count >= Vector::kLaneCount) {
      fill([=](int64_t from) { return load_vector<ComputeType>(source + from); });
    } else if (count > 0) {
      fill([=](int64_t from) { return load_partial(source + from, count, Vector(1)); });
    } else {
      fill([](int64_t) { return Vector(1); });
    }
  }
}

template <class ComputeType, class StorageType>
TORCHEXT_INLINE void write_partial_tile(StorageType* destination, const StridedTile& tile,
                                        const ComputeType* buffer) {
  using Vector = Vec<ComputeType>;
  for (int row = 0; row < tile.rows.count; row += Vector::kLaneCount) {
    const int count = tile.rows.count - row;
    for_each_class_vector<ComputeType>(tile, row, [=](int64_t to, int64_t from) {
      const Vector x = Vector::load(buffer + from);
      count < Vector::kLaneCount ? store_partial(destination + to, count, x)
                                 : store_vector(destination + to, x);
    });
  }
}

template <class ComputeType, class StorageType>
__attribute__((flatten)) void read_tile(const StorageType* source, const StridedTile& tile,
                                        ComputeType* buffer) {
  constexpr int kLaneCount = Vec<ComputeType>::kLaneCount;
  const StridedSpan rows = tile.rows;
  const int class_count = tile.class_count;
  if (is_partial<ComputeType>(tile)) return read_partial_tile(source, tile, buffer);
  if (rows.count < kStagedRowCount<ComputeType>) {
    for (int c = 0; c < class_count; ++c)
      WideVec<ComputeType>(1).store(buffer + c * kStagedRowCount<ComputeType>);
  }
  if (!needs_transpose<ComputeType>(tile)) {
    for_each_class<ComputeType>(tile, [=](int64_t from, int64_t stride, int64_t count, int to) {
      read(source + from, stride, count, buffer + to);
    });
  } else if (std::is_same_v<ComputeType, StorageType> &&
             TileTransposer<ComputeType>::is_supported(rows.stride, class_count)) {
    for_each_vector<Vec<ComputeType>::kLaneCount>(rows.count, [=](int64_t r) {
      const ComputeType* first = reinterpret_cast<const ComputeType*>(source) + r * rows.stride;
      TileTransposer<ComputeType>::transpose_load(first, rows.stride, class_count, buffer + r);
    });
  } else {
    alignas(kCacheLineBytes)
        ComputeType dense[kStagedRowCount<ComputeType> * kStagedClassCount + kLaneCount];
    if (rows.stride == class_count) {
      read(source, 1, rows.count * class_count, dense);
    } else {
      for (int r = 0; r < rows.count; ++r)
        read(source + r * rows.stride, 1, class_count, dense + r * class_count);
    }
    for_each_vector<Vec<ComputeType>::kLaneCount>(rows.count, [&](int64_t r) {
      TileTransposer<ComputeType>::transpose_load(dense + r * class_count, class_count, class_count,
                                                  buffer + r);
    });
  }
}

template <class ComputeType, class StorageType>
__attribute__((flatten)) void write_tile(StorageType* destination, const StridedTile& tile,
                                         const ComputeType* buffer) {
  const StridedSpan rows = tile.rows;
  const int class_count = tile.class_count;
  if (is_partial<ComputeType>(tile)) return write_partial_tile(destination, tile, buffer);
  if (!needs_transpose<ComputeType>(tile)) {
    for_each_class<ComputeType>(tile, [=](int64_t to, int64_t stride, int64_t count, int from) {
      write(destination + to, stride, count, buffer + from);
    });
  } else if (std::is_same_v<ComputeType, StorageType> &&
             TileTransposer<ComputeType>::is_supported(rows.stride, class_count)) {
    for_each_vector<Vec<ComputeType>::kLaneCount>(rows.count, [=](int64_t r) {
      ComputeType* first = reinterpret_cast<ComputeType*>(destination) + r * rows.stride;
      TileTransposer<ComputeType>::transpose_store(first, rows.stride, class_count, buffer + r);
    });
  } else {
    alignas(kCacheLineBytes) ComputeType
        dense[kStagedRowCount<ComputeType> * kStagedClassCount + Vec<ComputeType>::kLaneCount];
    for_each_vector<Vec<ComputeType>::kLaneCount>(rows.count, [&](int64_t r) {
      TileTransposer<ComputeType>::transpose_store(dense + r * class_count, class_count,
                                                   class_count, buffer + r);
    });
    if (rows.stride == class_count) {
      write(destination, 1, rows.count * class_count, dense);
    } else {
      for (int r = 0; r < rows.count; ++r)
        write(destination + r * rows.stride, 1, class_count, dense + r * class_count);
    }
  }
}

}  // namespace

template <class ComputeType>
__attribute__((flatten)) void gather(const TensorRef& operand, StridedSpan span,
                                     ComputeType* buffer) {
  dispatch_operand_dtype(operand.dtype, [&]<class StorageType>(StorageType) {
    read(operand.get_pointer<StorageType>(span.offset), span.stride, span.count, buffer);
  });
}

template <class ComputeType>
__attribute__((flatten)) void scatter(const TensorRef& operand, StridedSpan span,
                                      const ComputeType* buffer) {
  dispatch_floating_dtype(operand.dtype, [&]<class StorageType>(StorageType) {
    write<kPrefetchDistanceBytes>(operand.get_pointer<StorageType>(span.offset), span.stride,
                                  span.count, buffer);
  });
}

template <class ComputeType>
void gather_tile(const TensorRef& operand, const StridedTile& tile, ComputeType* buffer) {
  dispatch_operand_dtype(operand.dtype, [&]<class StorageType>(StorageType) {
    read_tile(operand.get_pointer<StorageType>(tile.rows.offset), tile, buffer);
  });
}

template <class ComputeType>
void scatter_tile(const TensorRef& operand, const StridedTile& tile, const ComputeType* buffer) {
  dispatch_floating_dtype(operand.dtype, [&]<class StorageType>(StorageType) {
    write_tile(operand.get_pointer<StorageType>(tile.rows.offset), tile, buffer);
  });
}

template <class ComputeType>
PrefetchStream make_prefetch_stream(const TensorRef& operand, int64_t offset, int64_t class_count) {
  const int element_bytes = get_element_size(operand.dtype);
  const int64_t row_bytes = operand.row_strides[0] * element_bytes;
  const int64_t class_bytes = operand.class_stride * element_bytes;
  const int64_t vector_bytes = kStagedRowCount<ComputeType> * row_bytes;
  const auto get_start = [&](int64_t distance) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(operand.data) + offset * element_bytes;
    return reinterpret_cast<const char*>(first + distance);
  };
  if (!is_row_major(operand)) {
    // A burst is one class of the next batch, or of this batch's next tile.
    const int64_t distance = class_count <= kMaxBatchPrefetchClassCount
                                 ? kBatchVectorCount<ComputeType> * vector_bytes
                                 : kStagedClassCount * class_bytes;
    return {get_start(distance), vector_bytes, class_bytes};
  }
  // A vector's rows are one range, of which each class prefetches an equal part.
  const bool is_dense = row_bytes <= kMaxPrefetchedStrideRatio * class_count * class_bytes;
  const int64_t step_bytes = is_dense ? vector_bytes / class_count : 0;
  return {get_start(std::max<int64_t>(vector_bytes, kMinOuterPrefetchDistanceBytes)), step_bytes,
          kBatchVectorCount<ComputeType> * step_bytes};
}

template PrefetchStream make_prefetch_stream<float>(const TensorRef&, int64_t, int64_t);
template PrefetchStream make_prefetch_stream<double>(const TensorRef&, int64_t, int64_t);
template void gather(const TensorRef&, StridedSpan, float*);
template void gather(const TensorRef&, StridedSpan, double*);
template void scatter(const TensorRef&, StridedSpan, const float*);
template void scatter(const TensorRef&, StridedSpan, const double*);
template void gather_tile(const TensorRef&, const StridedTile&, float*);
template void gather_tile(const TensorRef&, const StridedTile&, double*);
template void scatter_tile(const TensorRef&, const StridedTile&, const float*);
template void scatter_tile(const TensorRef&, const StridedTile&, const double*);

}  // namespace torchext
