// Random numbers as a pure function of a key and a counter, so that no thread shares a state.
#pragma once

#include "core/array.h"

namespace torchext {

// Returns the high and the low word of the product.
TORCHEXT_INLINE Array<uint32_t, 2> multiply_words(uint32_t a, uint32_t b) {
  const uint64_t product = uint64_t{a} * b;
  return {uint32_t(product >> 32), uint32_t(product)};
}

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3").
// It turns a counter into random words. A Word may also be a vector of them.
template <class Word>
TORCHEXT_INLINE void apply_philox_rounds(Word (&words)[4], Word key_low, Word key_high) {
  TORCHEXT_UNROLL
  for (int round = 0; round < 10; ++round) {
    const Array<Word, 2> a = multiply_words(0xD2511F53, words[0]);
    const Array<Word, 2> b = multiply_words(0xCD9E8D57, words[2]);
    words[0] = b[0] ^ words[1] ^ key_low, words[1] = b[1];
    words[2] = a[0] ^ words[3] ^ key_high, words[3] = a[1];
    key_low = key_low + 0x9E3779B9;
    key_high = key_high + 0xBB67AE85;
  }
}

// The random numbers of one row.
struct RandomStream {
  uint64_t key, row, offset;

  // Uniform in [0, 1), with 53 bits.
  TORCHEXT_INLINE double get_uniform(uint64_t sample_index) const {
    const uint64_t sample_key = get_key(sample_index);
    uint32_t words[] = {uint32_t(sample_index), uint32_t(row), uint32_t(offset),
                        uint32_t(offset >> 32)};
    apply_philox_rounds(words, uint32_t(sample_key), uint32_t(sample_key >> 32));
    return to_uniform(words[0], words[1]);
  }

  // The counter has 32 bits of sample_index and of `row`. Any others change the key.
  TORCHEXT_INLINE uint64_t get_key(uint64_t sample_index) const {
    return key ^ ((sample_index >> 32 << 32) | row >> 32) * 0x9E3779B97F4A7C15;
  }

  TORCHEXT_INLINE static double to_uniform(uint32_t high, uint32_t low) {
    return double(int64_t(uint64_t{high} << 21 | low >> 11)) * 0x1p-53;
  }
};

}  // namespace torchext
