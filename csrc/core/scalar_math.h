// The functions that formulas are written in, for scalars (one GPU thread's values). cpu/simd/ has
// the same functions for SIMD vectors.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define TORCHEXT_INLINE __host__ __device__ __forceinline__
#else
#define TORCHEXT_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define TORCHEXT_UNROLL _Pragma("unroll")
#define TORCHEXT_PRAGMA(text) _Pragma(#text)
#define TORCHEXT_UNROLL_BY(count) TORCHEXT_PRAGMA(unroll count)
#else
#define TORCHEXT_UNROLL
#define TORCHEXT_UNROLL_BY(count)
#endif

namespace torchext {

template <class Vector>
struct ValueTraits {
  using Scalar = Vector;

  // For each lane, whether first_index plus the lane's index is at least end_index.
  template <class Index>
  TORCHEXT_INLINE static bool is_past_end(Index first_index, Index end_index) {
    return first_index >= end_index;
  }
};

template <class Vector>
using Limits = std::numeric_limits<typename ValueTraits<Vector>::Scalar>;

template <class Vector>
TORCHEXT_INLINE Vector infinity() {
  return Vector(Limits<Vector>::infinity());
}

template <class Vector>
TORCHEXT_INLINE Vector quiet_nan() {
  return Vector(Limits<Vector>::quiet_NaN());
}

template <std::integral Integer>
TORCHEXT_INLINE constexpr Integer ceil_div(Integer a, std::type_identity_t<Integer> b) {
  return (a + b - 1) / b;
}

inline constexpr double kLog2E = 1.4426950408889634074;
inline constexpr double kLn2 = 0.69314718055994530942;

using std::abs;
using std::fma;
using std::log;
using std::tanh;

TORCHEXT_INLINE bool any(bool condition) { return condition; }

template <std::floating_point ComputeType>
TORCHEXT_INLINE ComputeType select(bool condition, ComputeType if_true, ComputeType if_false) {
  return condition ? if_true : if_false;
}

// These two treat NaN differently on x86, NEON and CUDA, so no formula may depend on that.
template <std::floating_point ComputeType>
TORCHEXT_INLINE ComputeType maximum(ComputeType a, ComputeType b) {
  return std::fmax(a, b);
}

template <std::floating_point ComputeType>
TORCHEXT_INLINE ComputeType minimum(ComputeType a, ComputeType b) {
  return std::fmin(a, b);
}

// 2**x for x <= 0. Exactly 1 at 0, exactly 0 at -inf, and NaN for NaN.
TORCHEXT_INLINE float exp2(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return std::exp2(x);
#endif
}

TORCHEXT_INLINE double exp2(double x) { return std::exp2(x); }

// A logarithm that need only be correct for finite, positive, normal numbers.
template <std::floating_point ComputeType>
TORCHEXT_INLINE ComputeType log_of_normal(ComputeType x) {
  return log(x);
}

// weight * value, where a weight of 0 gives 0 even if the value is infinite or NaN.
template <class Vector>
TORCHEXT_INLINE Vector multiply_or_zero(Vector weight, Vector value) {
  return select(weight != Vector(0), weight * value, Vector(0));
}

// a * b, where a 0 on either side gives 0.
template <class Vector>
TORCHEXT_INLINE Vector multiply_nonzero(Vector a, Vector b) {
  return select((a != Vector(0)) & (b != Vector(0)), a * b, Vector(0));
}

// log(1 + x) for x >= 0. A small x gets back the digits that the sum has lost.
template <class Vector>
TORCHEXT_INLINE Vector log_one_plus(Vector x) {
  const Vector sum = Vector(1) + x;
  return log(sum) + select(x < Vector(1), x - (sum - Vector(1)), Vector(0));
}

// NaN propagates.
template <class Vector>
TORCHEXT_INLINE Vector clamp_min(Vector value, Vector bound) {
  return select(value < bound, bound, value);
}

template <class Vector>
TORCHEXT_INLINE Vector clamp_max(Vector value, Vector bound) {
  return select(value > bound, bound, value);
}

}  // namespace torchext
