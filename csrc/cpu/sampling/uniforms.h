// Many random numbers of one stream at once.
#pragma once

#include <bit>

#include "cpu/simd/vec.h"
#include "math/sampling/philox.h"

namespace torchext {

// Each 64-bit lane has a word of Philox in its low half, and arbitrary bits in its high half. Two
// vectors hide the latency of the rounds.
struct PhiloxLanes {
  using Part = Native<uint64_t>;
  static constexpr int kPartLaneCount = Vec<double>::kLaneCount, kLaneCount = 2 * kPartLaneCount;

  Part parts[2];

  TORCHEXT_INLINE PhiloxLanes operator^(const PhiloxLanes& other) const {
    return {parts[0] ^ other.parts[0], parts[1] ^ other.parts[1]};
  }

  TORCHEXT_INLINE PhiloxLanes operator+(uint32_t term) const {
    return {parts[0] + term, parts[1] + term};
  }

  TORCHEXT_INLINE friend Array<PhiloxLanes, 2> multiply_words(uint32_t a, const PhiloxLanes& b) {
    const Part first = multiply_low_halves(a, b.parts[0]),
               second = multiply_low_halves(a, b.parts[1]);
    return {PhiloxLanes{first >> 32, second >> 32}, PhiloxLanes{first, second}};
  }

  // For the portable form, GCC multiplies all 64 bits, which takes three times as long.
  TORCHEXT_INLINE static Part multiply_low_halves(uint32_t a, Part b) {
#ifdef TORCHEXT_X86
    return Part(TORCHEXT_X86(mul_epu32)(Native<long long>(Part{} + a), Native<long long>(b)));
#else
    return vmull_n_u32(vmovn_u64(b), a);
#endif
  }
};

// Sets uniforms[i] to random.get_uniform(begin + i), for i up to `count` rounded up to a multiple
// of PhiloxLanes::kLaneCount.
inline void generate_uniforms(RandomStream random, uint64_t begin, int count, double* uniforms) {
  using Part = PhiloxLanes::Part;
  const auto broadcast = [](uint64_t word) { return PhiloxLanes{Part{} + word, Part{} + word}; };
  for (int first = 0; first < count; first += PhiloxLanes::kLaneCount) {
    const uint64_t index = begin + first, key = random.get_key(index);
    PhiloxLanes words[] = {broadcast(index), broadcast(random.row), broadcast(random.offset),
                           broadcast(random.offset >> 32)};
    for (int lane = 0; lane < PhiloxLanes::kLaneCount; ++lane)
      words[0].parts[lane / PhiloxLanes::kPartLaneCount][lane % PhiloxLanes::kPartLaneCount] +=
          lane;
    apply_philox_rounds(words, broadcast(key), broadcast(key >> 32));
    const auto high = std::bit_cast<Array<uint64_t, PhiloxLanes::kLaneCount>>(words[0]);
    const auto low = std::bit_cast<Array<uint64_t, PhiloxLanes::kLaneCount>>(words[1]);
    for (int lane = 0; lane < PhiloxLanes::kLaneCount; ++lane)
      uniforms[first + lane] = RandomStream::to_uniform(high[lane], low[lane]);
    // The key changes after 2**32 samples.
    if (random.get_key(index + PhiloxLanes::kLaneCount) == key) continue;
    for (int lane = 0; lane < PhiloxLanes::kLaneCount; ++lane)
      uniforms[first + lane] = random.get_uniform(index + lane);
  }
}

}  // namespace torchext
