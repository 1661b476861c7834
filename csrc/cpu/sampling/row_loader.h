// Gives a sampler contiguous rows: the input's own, or copies in the compute type.
#pragma once

#include "core/row_layout.h"
#include "cpu/row/staging.h"
#include "cpu/simd/vec.h"
#include "cpu/workspace.h"

namespace torchext {

template <class ComputeType>
class RowLoader {
 public:
  RowLoader(BumpAllocator& allocator, const RowLayout& layout, bool needs_copy)
      : layout_(layout),
        is_interleaved_(layout.input.row_strides[0] == 1 && layout.sizes[0] >= kLaneCount),
        buffer_(needs_copy ? allocator.allocate<ComputeType>(layout.class_count *
                                                             (is_interleaved_ ? kLaneCount : 1))
                           : nullptr) {}

  // Rows must be loaded in order.
  template <class StorageType>
  TORCHEXT_INLINE const StorageType* load(const RowCoordinates& row) {
    const TensorRef& input = layout_.input;
    if (!buffer_) return input.get_pointer<StorageType>(input.get_offset(row));
    if (buffered_row_count_ > 0) {
      --buffered_row_count_, copy_ += layout_.class_count;
    } else if (is_interleaved_ && row.at[0] + kLaneCount <= layout_.sizes[0]) {
      transpose_rows(input.get_offset(row));
      buffered_row_count_ = kLaneCount - 1, copy_ = buffer_;
    } else {
      copy_ = buffer_;
      return replace<StorageType>(row);
    }
    return reinterpret_cast<const StorageType*>(copy_);
  }

  // Loads any row, over the last that was loaded.
  template <class StorageType>
  TORCHEXT_INLINE const StorageType* replace(const RowCoordinates& row) {
    const TensorRef& input = layout_.input;
    if (!buffer_) return input.get_pointer<StorageType>(input.get_offset(row));
    gather(input, {input.get_offset(row), input.class_stride, layout_.class_count}, copy_);
    return reinterpret_cast<const StorageType*>(copy_);
  }

  // The last row that was loaded, which may be written.
  ComputeType* get_copy() const { return copy_; }

 private:
  static constexpr int kLaneCount = Vec<ComputeType>::kLaneCount;

  // Rows that share cache lines are copied together.
  void transpose_rows(int64_t offset) const {
    const TensorRef copies{.data = buffer_, .dtype = kDtypeOf<ComputeType>};
    const int64_t stride = layout_.input.class_stride, class_count = layout_.class_count;
    alignas(kCacheLineBytes) ComputeType tile[kStagedRowCount<ComputeType> * kStagedClassCount];
    for (int64_t first = 0; first < class_count; first += kStagedClassCount) {
      const int size = std::min<int64_t>(kStagedClassCount, class_count - first);
      for (int64_t c = first + size; c < first + 2 * size; ++c)
        prefetch(layout_.input.data, (offset + c * stride) * get_element_size(layout_.input.dtype));
      gather_tile(layout_.input, {{offset + first * stride, 1, kLaneCount}, stride, size}, tile);
      scatter_tile(copies, {{first, class_count, kLaneCount}, 1, size}, tile);
    }
  }

  const RowLayout& layout_;
  bool is_interleaved_;
  ComputeType *buffer_, *copy_ = nullptr;
  int buffered_row_count_ = 0;
};

}  // namespace torchext
