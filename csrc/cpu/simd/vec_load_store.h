// Vectors from and to memory of each element type.
#pragma once

#include "core/dtype.h"
#include "cpu/simd/vec.h"

namespace torchext {

using Words = Native<uint32_t>;
using HalfWords = Native<uint16_t, kVectorBytes / 4>;

// GCC splits the generic conversions into halves, so AVX2 and AVX-512 use intrinsics.
TORCHEXT_INLINE Words widen(HalfWords x) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#elif defined(__x86_64__)
  return Words(_mm_unpacklo_epi16(_mm_cvtsi64_si128(int64_t(x)), __m128i{}));
#else
  return vmovl_u16(x);
#endif
}

TORCHEXT_INLINE HalfWords extract_upper_halves(Words x) {
#if defined(__AVX512F__)
  return HalfWords(_mm512_cvtepi32_epi16(__m512i(x >> 16)));
#elif defined(__AVX2__)
  const __m256i low = __m256i(x >> 16);
  return HalfWords(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#elif defined(__x86_64__)
  const __m128i low = _mm_srai_epi32(__m128i(x), 16);
  return HalfWords(_mm_cvtsi128_si64(_mm_packs_epi32(low, low)));
#else
  return vshrn_n_u32(x, 16);
#endif
}

template <class ComputeType, class StorageType>
TORCHEXT_INLINE Vec<ComputeType> load_vector(const StorageType* source) {
  constexpr bool kIsFloat = std::is_same_v<ComputeType, float>;
  if constexpr (std::is_same_v<ComputeType, StorageType>) {
    return Vec<ComputeType>::load(source);
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, BFloat16>) {
    return Native<ComputeType>(widen(load_bytes<HalfWords>(source)) << 16);
#if defined(__AVX512F__)
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, Half>) {
    return _mm512_cvtph_ps(load_bytes<__m256i>(source));
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, uint8_t>) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load_bytes<__m128i>(source)));
#elif defined(__AVX2__)
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, Half>) {
    return _mm256_cvtph_ps(load_bytes<__m128i>(source));
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, uint8_t>) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bytes<int64_t>(source))));
#elif defined(__aarch64__)
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, Half>) {
    return vcvt_f32_f16(load_bytes<float16x4_t>(source));
#endif
  } else {
    Vec<ComputeType> x;
    for (int i = 0; i < Vec<ComputeType>::kLaneCount; ++i) x.v[i] = convert<ComputeType>(source[i]);
    return x;
  }
}

// The first `count` lanes from memory, which may end there, and the others from `padding`.
template <class ComputeType, class StorageType>
TORCHEXT_INLINE Vec<ComputeType> load_partial(const StorageType* source, int count,
                                              Vec<ComputeType> padding) {
#ifdef __AVX512F__
  if constexpr (sizeof(StorageType) <= sizeof(ComputeType)) {
    const auto bytes =
        _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(StorageType)) - 1, source);
    StorageType elements[64 / sizeof(StorageType)];
    store_bytes(elements, bytes);
    return select(Vec<ComputeType>::iota() < Vec<ComputeType>(count),
                  load_vector<ComputeType>(elements), padding);
  }
#endif
  for (int i = 0; i < count; ++i) padding.v[i] = convert<ComputeType>(source[i]);
  return padding;
}

template <class ComputeType, class StorageType>
TORCHEXT_INLINE void store_vector(StorageType* destination, Vec<ComputeType> x) {
  constexpr bool kIsFloat = std::is_same_v<ComputeType, float>;
  if constexpr (std::is_same_v<ComputeType, StorageType>) {
    x.store(destination);
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, BFloat16>) {
    // Round to nearest, ties to even. The carry could turn a NaN into something else.
    const Words bits = Words(x.v);
    const Vec<ComputeType> rounded = Native<ComputeType>(bits + 0x7fff + (bits >> 16 & 1));
    store_bytes(destination, extract_upper_halves(
                                 Words(select(x == x, rounded, quiet_nan<Vec<ComputeType>>()).v)));
#if defined(__AVX2__)
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, Half>) {
    store_bytes(destination, TORCHEXT_X86(cvtps_ph)(x.v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  } else if constexpr (kIsFloat && std::is_same_v<StorageType, Half>) {
    store_bytes(destination, vcvt_f16_f32(x.v));
#endif
  } else {
    for (int i = 0; i < Vec<ComputeType>::kLaneCount; ++i)
      destination[i] = convert<StorageType>(x.v[i]);
  }
}

// Stores the first `count` lanes, which are not all.
template <class ComputeType, class StorageType>
TORCHEXT_INLINE void store_partial(StorageType* destination, int count, Vec<ComputeType> x) {
  StorageType elements[Vec<ComputeType>::kLaneCount];
  store_vector(elements, x);
#ifdef __AVX512F__
  if constexpr (sizeof(elements) == 64) {
    const uint64_t mask = (uint64_t{1} << count * sizeof(StorageType)) - 1;
    return _mm512_mask_storeu_epi8(destination, mask, load_bytes<__m512i>(elements));
  } else if constexpr (sizeof(elements) == 32) {
    const uint32_t mask = (uint32_t{1} << count * sizeof(StorageType)) - 1;
    return _mm256_mask_storeu_epi8(destination, mask, load_bytes<__m256i>(elements));
  }
#endif
  for (int i = 0; i < count; ++i) destination[i] = elements[i];
}

}  // namespace torchext
