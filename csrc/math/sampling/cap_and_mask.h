// The `softcap` and `bitmask` that precede every filter.
#pragma once

#include "math/common/softcap.h"

namespace torchext {

// Bit c % 32 of a row's word c / 32 is 1 if class c is allowed.
inline constexpr int kClassesPerWord = 32;

struct CapAndMask {
  Softcap softcap;
  TensorRef bitmask;
  int64_t word_count = 0;  // In each row of the bitmask.

  TORCHEXT_INLINE bool is_enabled() const { return softcap.is_enabled() || bitmask.is_present(); }

  // A class that is not allowed gets -inf, even if its logit is NaN.
  template <class Vector, class Mask>
  TORCHEXT_INLINE Vector apply(Vector x, Mask is_allowed) const {
    return select(is_allowed, softcap.apply(x), -infinity<Vector>());
  }
};

class BitmaskRow {
 public:
  TORCHEXT_INLINE BitmaskRow(const CapAndMask& options, const RowCoordinates& row)
      : words_(options.bitmask.get_pointer<uint32_t>(options.bitmask.get_offset(row))),
        stride_(options.bitmask.class_stride),
        word_count_(options.word_count) {}

  // Without a bitmask, every class is allowed. With one, no class past its words is.
  TORCHEXT_INLINE uint32_t load_word(int64_t word_index) const {
    return word_index < word_count_ ? words_[word_index * stride_] : words_ ? 0 : ~0u;
  }

  // Bit 0 is that of class_index, and the higher bits are those of the rest of its word.
  TORCHEXT_INLINE uint32_t load_bits(uint64_t class_index) const {
    return load_word(class_index / kClassesPerWord) >> class_index % kClassesPerWord;
  }

 private:
  const uint32_t* words_;
  int64_t stride_, word_count_;
};

// Stores the logits that a sampler filters, for softmax and log_prob.
struct CapAndMaskParams : RowLayout {
  CapAndMask cap_and_mask;
  TensorRef output;
};

}  // namespace torchext
