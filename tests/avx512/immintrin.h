// The AVX-512 intrinsics that the kernels use, lane by lane, so that their AVX-512 source runs on
// an AVX2 processor. In namespace torchext these names hide the compiler's, which are functions
// and not macros at -O1.
#pragma once

#include_next <immintrin.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#define __AVX512F__ 1

namespace torchext {
namespace avx512 {

typedef uint8_t Uint8x16 __attribute__((vector_size(16)));
typedef uint8_t Uint8x64 __attribute__((vector_size(64)));
typedef uint16_t Uint16x16 __attribute__((vector_size(32)));
typedef int32_t Int32x16 __attribute__((vector_size(64)));

template <class Vector>
inline constexpr int kLaneCount = sizeof(Vector) / sizeof(Vector{}[0]);

template <class Vector, class Function>
Vector generate_lanes(Function compute_lane) {
  Vector result;
  for (int i = 0; i < kLaneCount<Vector>; ++i) result[i] = compute_lane(i);
  return result;
}

template <class T>
bool compare_lane(T a, T b, int predicate) {
  switch (predicate) {
    case _CMP_LT_OQ:
      return a < b;
    case _CMP_LE_OQ:
      return a <= b;
    case _CMP_GT_OQ:
      return a > b;
    case _CMP_GE_OQ:
      return a >= b;
    case _CMP_EQ_OQ:
      return a == b;
    case _CMP_NEQ_UQ:
      return a != b;
  }
  __builtin_trap();
}

}  // namespace avx512

// The intrinsics that have a `ps` and a `pd` form. `max` and `min` return `b` if either is NaN.
#define TORCHEXT_DEFINE_INTRINSICS(suffix, Vector, Mask)                                      \
  inline Mask _mm512_cmp_##suffix##_mask(Vector a, Vector b, int predicate) {                 \
    Mask mask = 0;                                                                            \
    for (int i = 0; i < avx512::kLaneCount<Vector>; ++i)                                      \
      mask |= avx512::compare_lane(a[i], b[i], predicate) << i;                               \
    return mask;                                                                              \
  }                                                                                           \
  inline Vector _mm512_mask_mov_##suffix(Vector source, Mask mask, Vector a) {                \
    return avx512::generate_lanes<Vector>(                                                    \
        [&](int i) { return mask >> i & 1 ? a[i] : source[i]; });                             \
  }                                                                                           \
  inline Vector _mm512_max_##suffix(Vector a, Vector b) {                                     \
    return avx512::generate_lanes<Vector>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });  \
  }                                                                                           \
  inline Vector _mm512_min_##suffix(Vector a, Vector b) {                                     \
    return avx512::generate_lanes<Vector>([&](int i) { return a[i] < b[i] ? a[i] : b[i]; });  \
  }                                                                                           \
  inline Vector _mm512_fmadd_##suffix(Vector a, Vector b, Vector c) {                         \
    return avx512::generate_lanes<Vector>([&](int i) { return std::fma(a[i], b[i], c[i]); }); \
  }                                                                                           \
  inline Vector _mm512_maskz_compress_##suffix(Mask mask, Vector a) {                         \
    Vector result{};                                                                          \
    for (int i = 0, count = 0; i < avx512::kLaneCount<Vector>; ++i) {                         \
      if (mask >> i & 1) result[count++] = a[i];                                              \
    }                                                                                         \
    return result;                                                                            \
  }                                                                                           \
  inline Vector _mm512_reduce_##suffix(Vector a, int control) {                               \
    if (control != _MM_FROUND_NO_EXC) __builtin_trap();                                       \
    return avx512::generate_lanes<Vector>(                                                    \
        [&](int i) { return std::isinf(a[i]) ? 0 : a[i] - std::nearbyint(a[i]); });           \
  }                                                                                           \
  inline Vector _mm512_scalef_##suffix(Vector a, Vector b) {                                  \
    return avx512::generate_lanes<Vector>([&](int i) {                                        \
      return std::abs(b[i]) < 4096 ? std::ldexp(a[i], int(std::floor(b[i])))                  \
                                   : a[i] * std::exp2(b[i]);                                  \
    });                                                                                       \
  }

TORCHEXT_DEFINE_INTRINSICS(ps, __m512, __mmask16)
TORCHEXT_DEFINE_INTRINSICS(pd, __m512d, __mmask8)
#undef TORCHEXT_DEFINE_INTRINSICS

inline __m512i _mm512_cvtepu8_epi32(__m128i a) {
  return __m512i(__builtin_convertvector(avx512::Uint8x16(a), avx512::Int32x16));
}

inline __m512i _mm512_cvtepu16_epi32(__m256i a) {
  return __m512i(__builtin_convertvector(avx512::Uint16x16(a), avx512::Int32x16));
}

inline __m256i _mm512_cvtepi32_epi16(__m512i a) {
  return __m256i(__builtin_convertvector(avx512::Int32x16(a), avx512::Uint16x16));
}

inline __m512i _mm512_mul_epu32(__m512i a, __m512i b) {
  return avx512::generate_lanes<__m512i>(
      [&](int i) { return uint64_t{uint32_t(a[i])} * uint32_t(b[i]); });
}

inline __m512 _mm512_cvtepi32_ps(__m512i a) {
  return __builtin_convertvector(avx512::Int32x16(a), __m512);
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  return avx512::generate_lanes<__m512>([&](int i) { return _cvtsh_ss(avx512::Uint16x16(a)[i]); });
}

inline __m256i _mm512_cvtps_ph(__m512 a, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) __builtin_trap();
  return __m256i(avx512::generate_lanes<avx512::Uint16x16>(
      [&](int i) { return _cvtss_sh(a[i], _MM_FROUND_TO_NEAREST_INT); }));
}

// Like the instruction, it does not access the bytes that `mask` excludes.
inline __m512i _mm512_maskz_loadu_epi8(__mmask64 mask, const void* source) {
  return __m512i(avx512::generate_lanes<avx512::Uint8x64>(
      [&](int i) { return mask >> i & 1 ? static_cast<const uint8_t*>(source)[i] : 0; }));
}

inline void _mm512_mask_storeu_epi8(void* destination, __mmask64 mask, __m512i a) {
  for (int i = 0; i < 64; ++i) {
    if (mask >> i & 1) static_cast<uint8_t*>(destination)[i] = avx512::Uint8x64(a)[i];
  }
}

inline void _mm256_mask_storeu_epi8(void* destination, __mmask32 mask, __m256i a) {
  _mm512_mask_storeu_epi8(destination, mask, __m512i{a[0], a[1], a[2], a[3]});
}

// The upper lanes are undefined, so NaN exposes a use of them.
inline __m512 _mm512_castps128_ps512(__m128 a) {
  return avx512::generate_lanes<__m512>([&](int i) { return i < 4 ? a[i] : NAN; });
}

inline __m512 _mm512_insertf32x4(__m512 a, __m128 b, int index) {
  return avx512::generate_lanes<__m512>([&](int i) { return i / 4 == index ? b[i % 4] : a[i]; });
}

inline __m128 _mm512_extractf32x4_ps(__m512 a, int index) {
  return avx512::generate_lanes<__m128>([&](int i) { return a[4 * index + i]; });
}

inline __m128 _mm512_castps512_ps128(__m512 a) { return _mm512_extractf32x4_ps(a, 0); }

}  // namespace torchext
