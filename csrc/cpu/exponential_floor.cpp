// The least arithmetic of a softmax, which `python bench` times as part of each case's floor.
#include "cpu/parallel.h"
#include "cpu/simd/wide_vec.h"

namespace torchext {
namespace {

// A maximum, and then a sum of exponentials, over one tile that stays in L1.
template <class ComputeType>
void sum_exponentials(int64_t element_count) {
  using Vector = WideVec<ComputeType>;
  constexpr int kVectorCount = kInnerTileVectorCount;
  constexpr int kTileSize = kVectorCount * Vector::kLaneCount;
  parallel_for(ceil_div(element_count, kTileSize), kTileSize, [](int64_t begin, int64_t end) {
    Vector tile[kVectorCount] = {}, scale(kLog2E);
    for (int64_t i = begin; i < end; ++i) {
      asm volatile("" : "+m"(tile), "+m"(scale));  // The compiler must assume new values.
      Vector tile_max = tile[0], sum(0);
      for (const Vector& x : tile) tile_max = maximum(tile_max, x);
      for (const Vector& x : tile) sum = sum + exp2((x - tile_max) * scale);
      asm volatile("" : : "m"(sum));
    }
  });
}

}  // namespace
}  // namespace torchext

// Called through ctypes.
extern "C" __attribute__((visibility("default"))) void torchext_sum_exponentials(
    int64_t element_count, bool is_float64) {
  is_float64 ? torchext::sum_exponentials<double>(element_count)
             : torchext::sum_exponentials<float>(element_count);
}
