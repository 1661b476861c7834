// A tile's Access to global memory, element by element, for any strides.
#pragma once

#include "cuda/row/storage.h"

namespace torchext {

// Pack j starts at class first + j * step. If there are several, `step` is a power of two or at
// least kPackSize.
template <class Storage, class ClassIndex, int kPackSizeValue, int kPackCountValue>
struct StridedAccess {
  using Index = ClassIndex;
  static constexpr int kPackSize = kPackSizeValue, kPackCount = kPackCountValue;
  static constexpr int kItemCount = kPackSize * kPackCount;

  const RowCoordinates& row;
  Index first;
  int step;
  int remaining_count;  // Of classes from `first` on, or at least as many as the tile spans.

  TORCHEXT_INLINE Index get_class_index(int pack_index) const { return first + pack_index * step; }

  TORCHEXT_INLINE bool is_valid(int pack_index) const {
    return pack_index == 0 || pack_index * step < remaining_count;
  }

  // Whether the class lies between the tile's first and last ones.
  TORCHEXT_INLINE bool spans(Index class_index) const {
    return std::make_unsigned_t<Index>(class_index - first) <
           unsigned((kPackCount - 1) * step + kPackSize);
  }

  // -1 if the tile does not have this class.
  TORCHEXT_INLINE int find_item(Index class_index) const {
    int item = -1;
    TORCHEXT_UNROLL
    for (int j = 0; j < kPackCount; ++j) {
      const auto distance = std::make_unsigned_t<Index>(class_index - get_class_index(j));
      if (distance < kPackSize) item = j * kPackSize + int(distance);
    }
    return item;
  }

  template <class ComputeType>
  TORCHEXT_INLINE void load(const TensorRef& operand, ComputeType (&values)[kItemCount]) const {
    dispatch_storage<Storage>(operand.dtype, [&]<class StorageType>(StorageType) {
      StorageType elements[kItemCount] = {};
      for_each_element<StorageType>(
          operand, [&](int i, const StorageType* element) { elements[i] = *element; });
      // Converting afterwards keeps all the loads in flight together.
      TORCHEXT_UNROLL
      for (int i = 0; i < kItemCount; ++i) values[i] = convert<ComputeType>(elements[i]);
    });
  }

  template <class ComputeType>
  TORCHEXT_INLINE void load_mask(const TensorRef& operand,
                                 ComputeType (&values)[kItemCount]) const {
    uint8_t bytes[kItemCount] = {};
    for_each_element<uint8_t>(operand, [&](int i, const uint8_t* byte) { bytes[i] = *byte; });
    TORCHEXT_UNROLL
    for (int i = 0; i < kItemCount; ++i) values[i] = bytes[i] ? 1 : 0;
  }

  template <class ComputeType>
  TORCHEXT_INLINE void store(const TensorRef& operand,
                             const ComputeType (&values)[kItemCount]) const {
    dispatch_storage<Storage>(operand.dtype, [&]<class StorageType>(StorageType) {
      for_each_element<StorageType>(operand, [&](int i, StorageType* element) {
        *element = convert<StorageType>(values[i]);
      });
    });
  }

  // Calls f(item index, address) for each class in bounds.
  template <class StorageType, class F>
  TORCHEXT_INLINE void for_each_element(const TensorRef& operand, F f) const {
    const int64_t stride =
        kItemCount > 1 ? prevent_hoisting(operand.class_stride) : operand.class_stride;
    StorageType* pack = operand.get_pointer<StorageType>(operand.get_offset(row) + first * stride);
    TORCHEXT_UNROLL
    for (int j = 0; j < kPackCount; ++j, pack += step * stride) {
      StorageType* element = pack;
      TORCHEXT_UNROLL
      for (int i = j * kPackSize; i < (j + 1) * kPackSize; ++i, element += stride) {
        if (is_valid(j)) f(i, element);
      }
    }
  }
};

}  // namespace torchext
