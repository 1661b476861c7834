// A SIMD vector of the instruction set that this file is compiled for, with the functions of
// core/scalar_math.h. The compiler's vector extensions do most of the work, so that one definition
// serves SSE2, AVX2, AVX-512 and NEON.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/scalar_math.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "torchext supports x86-64 and AArch64"
#endif

// TORCHEXT_BY_TYPE calls the intrinsic for this vector width and the scalar type S.
#if defined(__AVX512F__)
#define TORCHEXT_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define TORCHEXT_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define TORCHEXT_X86(name) _mm_##name
#endif

#ifdef TORCHEXT_X86
#define TORCHEXT_BY_TYPE(x86, neon, ...)        \
  if constexpr (sizeof(ComputeType) == 4) {     \
    return TORCHEXT_X86(x86##_ps)(__VA_ARGS__); \
  } else {                                      \
    return TORCHEXT_X86(x86##_pd)(__VA_ARGS__); \
  }
#else
#define TORCHEXT_BY_TYPE(x86, neon, ...)    \
  if constexpr (sizeof(ComputeType) == 4) { \
    return neon##_f32(__VA_ARGS__);         \
  } else {                                  \
    return neon##_f64(__VA_ARGS__);         \
  }
#endif

namespace torchext {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
inline constexpr char kInstructionSet[] = "AVX-512";
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
inline constexpr char kInstructionSet[] = "AVX2";
#elif defined(__x86_64__)
inline constexpr int kVectorBytes = 16;
inline constexpr char kInstructionSet[] = "SSE2";
#else
inline constexpr int kVectorBytes = 16;
inline constexpr char kInstructionSet[] = "NEON";
#endif

inline constexpr bool kHasNarrowVectors = kVectorBytes == 16;

template <class T, int N>
struct NativeOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};

// N values of type T in a register.
template <class T, int N = kVectorBytes / sizeof(T)>
using Native = typename NativeOf<T, N>::Type;

template <class T>
TORCHEXT_INLINE T load_bytes(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
TORCHEXT_INLINE void store_bytes(void* destination, T value) {
  std::memcpy(destination, &value, sizeof(T));
}

template <class ComputeType>
struct Vec {
  static constexpr int kLaneCount = kVectorBytes / sizeof(ComputeType);
  using Integer = std::conditional_t<sizeof(ComputeType) == 4, int32_t, int64_t>;
  using Bits = Native<Integer>;

  struct Mask {
#ifdef __AVX512F__
    using Type = std::conditional_t<sizeof(ComputeType) == 4, __mmask16, __mmask8>;
#else
    using Type = Bits;
#endif
    Type set;

    TORCHEXT_INLINE Mask operator&(Mask other) const { return {Type(set & other.set)}; }
    TORCHEXT_INLINE Mask operator|(Mask other) const { return {Type(set | other.set)}; }
    TORCHEXT_INLINE Mask operator!() const { return {Type(~set)}; }

    // One bit a lane.
    TORCHEXT_INLINE unsigned bits() const {
#if defined(__AVX512F__)
      return set;
#elif defined(__x86_64__)
      TORCHEXT_BY_TYPE(movemask, , Native<ComputeType>(set))
#else
      if constexpr (sizeof(ComputeType) == 4) {
        return vaddvq_s32(set & Bits{1, 2, 4, 8});
      } else {
        return vaddvq_s64(set & Bits{1, 2});
      }
#endif
    }

    TORCHEXT_INLINE friend bool any(Mask mask) { return mask.bits() != 0; }
  };

  Native<ComputeType> v;

  Vec() = default;
  TORCHEXT_INLINE Vec(Native<ComputeType> native) : v(native) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  TORCHEXT_INLINE explicit Vec(T value) : v(ComputeType(value) - Native<ComputeType>{}) {}

  // An access through a vector of S, unlike memcpy, cannot alias a kernel's pointers.
  typedef ComputeType Unaligned
      __attribute__((vector_size(kVectorBytes), aligned(alignof(ComputeType))));
  TORCHEXT_INLINE static Vec load(const ComputeType* source) {
    return Native<ComputeType>(*reinterpret_cast<const Unaligned*>(source));
  }
  TORCHEXT_INLINE void store(ComputeType* destination) const {
    *reinterpret_cast<Unaligned*>(destination) = v;
  }

  // 0, 1, 2, ...
  TORCHEXT_INLINE static Vec iota() {
    return []<int... I>(std::integer_sequence<int, I...>) {
      return Native<ComputeType>{ComputeType(I)...};
    }(std::make_integer_sequence<int, kLaneCount>{});
  }

  TORCHEXT_INLINE Bits bits() const { return Bits(v); }
  TORCHEXT_INLINE static Vec from_bits(Bits bits) { return Native<ComputeType>(bits); }

  TORCHEXT_INLINE Vec operator-() const { return -v; }
  TORCHEXT_INLINE Vec operator+(Vec other) const { return v + other.v; }
  TORCHEXT_INLINE Vec operator-(Vec other) const { return v - other.v; }
  TORCHEXT_INLINE Vec operator*(Vec other) const { return v * other.v; }
  TORCHEXT_INLINE Vec operator/(Vec other) const { return v / other.v; }

#ifdef __AVX512F__
#define TORCHEXT_COMPARISON(op, predicate)                \
  TORCHEXT_INLINE Mask operator op(Vec other) const {     \
    if constexpr (sizeof(ComputeType) == 4) {             \
      return {_mm512_cmp_ps_mask(v, other.v, predicate)}; \
    } else {                                              \
      return {_mm512_cmp_pd_mask(v, other.v, predicate)}; \
    }                                                     \
  }
#else
#define TORCHEXT_COMPARISON(op, predicate) \
  TORCHEXT_INLINE Mask operator op(Vec other) const { return {Bits(v op other.v)}; }
#endif
  TORCHEXT_COMPARISON(<, _CMP_LT_OQ)
  TORCHEXT_COMPARISON(<=, _CMP_LE_OQ)
  TORCHEXT_COMPARISON(>, _CMP_GT_OQ)
  TORCHEXT_COMPARISON(>=, _CMP_GE_OQ)
  TORCHEXT_COMPARISON(==, _CMP_EQ_OQ)
  TORCHEXT_COMPARISON(!=, _CMP_NEQ_UQ)
#undef TORCHEXT_COMPARISON

  TORCHEXT_INLINE friend Vec select(Mask mask, Vec if_true, Vec if_false) {
#ifdef __AVX512F__
    TORCHEXT_BY_TYPE(mask_mov, , if_false.v, mask.set, if_true.v)
#else
    return from_bits((mask.set & if_true.bits()) | (~mask.set & if_false.bits()));
#endif
  }

  // Here, unlike on a GPU, both return NaN if their second argument is NaN.
  TORCHEXT_INLINE friend Vec maximum(Vec a, Vec b) { TORCHEXT_BY_TYPE(max, vmaxq, a.v, b.v); }
  TORCHEXT_INLINE friend Vec minimum(Vec a, Vec b) { TORCHEXT_BY_TYPE(min, vminq, a.v, b.v); }

  TORCHEXT_INLINE friend Vec abs(Vec x) { return from_bits(x.bits() & ~Vec(-0.0).bits()); }

  TORCHEXT_INLINE friend Vec fma(Vec a, Vec b, Vec c) {
#if defined(__FMA__)
    TORCHEXT_BY_TYPE(fmadd, , a.v, b.v, c.v)
#elif defined(__aarch64__)
    TORCHEXT_BY_TYPE(, vfmaq, c.v, a.v, b.v)
#else
    return a * b + c;
#endif
  }
};

template <class ComputeType>
struct ValueTraits<Vec<ComputeType>> {
  using Scalar = ComputeType;

  TORCHEXT_INLINE static auto is_past_end(int64_t first_index, int64_t end_index) {
    const int end_lane =
        std::clamp<int64_t>(end_index - first_index, 0, Vec<ComputeType>::kLaneCount);
    return Vec<ComputeType>::iota() >= Vec<ComputeType>(end_lane);
  }
};

// Lane i of the result is lane source(i) of a followed by b.
template <class ComputeType, class Source>
TORCHEXT_INLINE Vec<ComputeType> shuffle(Vec<ComputeType> a, Vec<ComputeType> b, Source) {
  return [&]<int... I>(std::integer_sequence<int, I...>) -> Native<ComputeType> {
#ifdef __clang__
    return __builtin_shufflevector(a.v, b.v, Source{}(I)...);
#else
    return __builtin_shuffle(a.v, b.v, typename Vec<ComputeType>::Bits{Source{}(I)...});
#endif
  }(std::make_integer_sequence<int, Vec<ComputeType>::kLaneCount>{});
}

// Combines all lanes, and leaves the result in each.
template <class ComputeType, class Combine, int kDistance = Vec<ComputeType>::kLaneCount / 2>
TORCHEXT_INLINE Vec<ComputeType> horizontal_reduce(Vec<ComputeType> x, Combine combine) {
  x = combine(x, shuffle(x, x, [](int i) { return i ^ kDistance; }));
  if constexpr (kDistance > 1)
    x = horizontal_reduce<ComputeType, Combine, kDistance / 2>(x, combine);
  return x;
}

// Writes the lanes that `bits` selects side by side, and returns how many. It may write anything to
// the rest of a vector's length.
template <class ComputeType>
TORCHEXT_INLINE int compress(ComputeType* destination, unsigned bits, Vec<ComputeType> x) {
#if defined(__AVX512F__)
  [&]() -> Vec<ComputeType> { TORCHEXT_BY_TYPE(maskz_compress, , bits, x.v) }().store(destination);
  return __builtin_popcount(bits);
#else
#ifdef __AVX2__
  if constexpr (sizeof(ComputeType) == 4) {
    static constexpr auto kOrders = [] {
      std::array<uint64_t, 256> orders{};
      for (int lanes = 0; lanes < 256; ++lanes) {
        for (int lane = 7; lane >= 0; --lane) {
          if (lanes >> lane & 1) orders[lanes] = orders[lanes] << 8 | lane;
        }
      }
      return orders;
    }();
    const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kOrders[bits]));
    Vec<ComputeType>(_mm256_permutevar8x32_ps(x.v, order)).store(destination);
    return __builtin_popcount(bits);
  }
#endif
  int count = 0;
#pragma GCC unroll 8
  for (int lane = 0; lane < Vec<ComputeType>::kLaneCount; ++lane) {
    destination[count] = x.v[lane];
    count += bits >> lane & 1;
  }
  return count;
#endif
}

template <class ComputeType>
TORCHEXT_INLINE int compress(ComputeType* destination, typename Vec<ComputeType>::Mask mask,
                             Vec<ComputeType> x) {
  return compress(destination, mask.bits(), x);
}

// The memory need not exist.
TORCHEXT_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

inline constexpr auto kDiscard = [](auto...) {};
inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kMaximum = [](auto a, auto b) { return maximum(a, b); };

}  // namespace torchext
