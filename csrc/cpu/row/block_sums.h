// Sums of a tile's vectors, with a rounding error that hardly grows with the tile's length.
#pragma once

#include "core/array.h"
#include "cpu/simd/vec.h"

namespace torchext {

// Adds compute_term(0) to compute_term(term_count - 1), which are vectors or Arrays of vectors.
// After a dominant term, every addition to the same register rounds at that term's magnitude, which
// a loss near 0 cannot tolerate, so the terms are added in short blocks.
template <class F>
TORCHEXT_INLINE auto sum_in_blocks(int64_t term_count, const F& compute_term) {
  constexpr int kBlockTermCount = 8;
  decltype(compute_term(0)) total{};
  for (int64_t i = 0; i < term_count;) {
    decltype(total) block{};
    for (const int64_t end = std::min(i + kBlockTermCount, term_count); i < end; ++i)
      block = apply_elementwise(kAdd, block, compute_term(i));
    total = apply_elementwise(kAdd, total, block);
  }
  return total;
}

}  // namespace torchext
