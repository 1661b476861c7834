// Many random numbers at once, of one stream or of several.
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

  TORCHEXT_INLINE PhiloxLanes get_high_halves() const { return {parts[0] >> 32, parts[1] >> 32}; }

  TORCHEXT_INLINE friend Array<PhiloxLanes, 2> multiply_words(uint32_t a, const PhiloxLanes& b) {
    const PhiloxLanes product{multiply_low_halves(a, b.parts[0]),
                              multiply_low_halves(a, b.parts[1])};
    return {product.get_high_halves(), product};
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

TORCHEXT_INLINE PhiloxLanes broadcast_word(uint64_t word) {
  return {PhiloxLanes::Part{} + word, PhiloxLanes::Part{} + word};
}

// RandomStream::get_uniform in each lane.
TORCHEXT_INLINE void store_uniforms(PhiloxLanes key, PhiloxLanes row, PhiloxLanes offset,
                                    PhiloxLanes sample_index, double* uniforms) {
  PhiloxLanes words[] = {sample_index, row, offset, offset.get_high_halves()};
  apply_philox_rounds(words, key, key.get_high_halves());
  const auto high = std::bit_cast<Array<uint64_t, PhiloxLanes::kLaneCount>>(words[0]);
  const auto low = std::bit_cast<Array<uint64_t, PhiloxLanes::kLaneCount>>(words[1]);
  for (int lane = 0; lane < PhiloxLanes::kLaneCount; ++lane)
    uniforms[lane] = RandomStream::to_uniform(high[lane], low[lane]);
}

// Sets uniforms[i] to random.get_uniform(begin + i), for i up to `count` rounded up to a multiple
// of PhiloxLanes::kLaneCount.
inline void generate_uniforms(RandomStream random, uint64_t begin, int count, double* uniforms) {
  for (int first = 0; first < count; first += PhiloxLanes::kLaneCount) {
    const uint64_t index = begin + first, key = random.get_key(index);
    PhiloxLanes indices = broadcast_word(index);
    for (int lane = 0; lane < PhiloxLanes::kLaneCount; ++lane)
      indices.parts[lane / PhiloxLanes::kPartLaneCount][lane % PhiloxLanes::kPartLaneCount] += lane;
    store_uniforms(broadcast_word(key), broadcast_word(random.row), broadcast_word(random.offset),
                   indices, uniforms + first);
    // The key changes after 2**32 samples.
    if (random.get_key(index + PhiloxLanes::kLaneCount) == key) continue;
    for (int lane = 0; lane < PhiloxLanes::kLaneCount; ++lane)
      uniforms[first + lane] = random.get_uniform(index + lane);
  }
}

// The streams of several rows, for sample indices below 2**32.
template <int kStreamCount>
class RandomStreams {
  static_assert(kStreamCount % PhiloxLanes::kLaneCount == 0);

 public:
  TORCHEXT_INLINE void set(int i, RandomStream random) {
    keys_[i] = random.get_key(0), rows_[i] = random.row, offsets_[i] = random.offset;
  }

  // Sets uniforms[i] to get_uniform(sample_index) of stream i, with `count` rounded up as above.
  void generate_uniforms(uint32_t sample_index, int count, double* uniforms) const {
    for (int i = 0; i < count; i += PhiloxLanes::kLaneCount) {
      store_uniforms(load_bytes<PhiloxLanes>(keys_ + i), load_bytes<PhiloxLanes>(rows_ + i),
                     load_bytes<PhiloxLanes>(offsets_ + i), broadcast_word(sample_index),
                     uniforms + i);
    }
  }

 private:
  uint64_t keys_[kStreamCount] = {}, rows_[kStreamCount] = {}, offsets_[kStreamCount] = {};
};

}  // namespace torchext
