// Several SIMD vectors that act as one. Their instructions are independent, which hides the latency
// of a short row's maximum, exponentials and logarithm, and they share every test and loop.
#pragma once

#include "cpu/simd/vec_math.h"
#include "cpu/tuning.h"

namespace torchext {

inline constexpr int kWideVectorCount = kVectorBytes == 64 ? 2 : 4;

// As an argument of map_parts, it gives each part's index.
struct PartIndices {
  struct {
    TORCHEXT_INLINE int operator[](int i) const { return i; }
  } parts;
};

// Returns the Result whose part i is f(part i of each argument).
template <class Result, class F, class... Arguments>
TORCHEXT_INLINE Result map_parts(const F& f, const Arguments&... arguments) {
  Result result;
#pragma GCC unroll 4
  for (int i = 0; i < kWideVectorCount; ++i) result.parts[i] = f(arguments.parts[i]...);
  return result;
}

// Prefetches as many bytes as a Vector has, from `offset` on.
template <class Vector>
TORCHEXT_INLINE void prefetch_vector(const void* base, int64_t offset) {
  for (size_t line = 0; line < sizeof(Vector); line += kCacheLineBytes)
    prefetch(base, offset + line);
}

#define TORCHEXT_WIDE_OPERATOR(Result, Operand, op)                                                \
  TORCHEXT_INLINE friend Result operator op(const Operand& a, const Operand& b) {                  \
    return map_parts<Result>([](auto x, auto y) __attribute__((always_inline)) { return x op y; }, \
                             a, b);                                                                \
  }

#define TORCHEXT_WIDE_FUNCTION(name)                                                               \
  template <class... Others>                                                                       \
  TORCHEXT_INLINE friend WideVec name(const WideVec& first, const Others&... others) {             \
    return map_parts<WideVec>([](auto... x) __attribute__((always_inline)) { return name(x...); }, \
                              first, others...);                                                   \
  }

template <class ComputeType>
struct WideVec {
  using Part = Vec<ComputeType>;
  static constexpr int kLaneCount = kWideVectorCount * Part::kLaneCount;

  struct Mask {
    typename Part::Mask parts[kWideVectorCount];

    TORCHEXT_WIDE_OPERATOR(Mask, Mask, &)
    TORCHEXT_WIDE_OPERATOR(Mask, Mask, |)

    TORCHEXT_INLINE Mask operator!() const {
      return map_parts<Mask>([](auto x) { return !x; }, *this);
    }

    TORCHEXT_INLINE friend bool any(const Mask& mask) {
      auto merged = mask.parts[0];
      for (int i = 1; i < kWideVectorCount; ++i) merged = merged | mask.parts[i];
      return any(merged);
    }
  };

  Part parts[kWideVectorCount];

  WideVec() = default;
  template <class T>
    requires std::is_arithmetic_v<T>
  TORCHEXT_INLINE explicit WideVec(T value) {
    for (Part& part : parts) part = Part(value);
  }

  // Part i is make_part(i).
  template <class F>
  TORCHEXT_INLINE static WideVec generate(const F& make_part) {
    return map_parts<WideVec>(make_part, PartIndices{});
  }

  TORCHEXT_INLINE static WideVec iota() {
    return generate([](int p) { return Part::iota() + Part(p * Part::kLaneCount); });
  }

  TORCHEXT_INLINE static WideVec load(const ComputeType* source) {
    return generate([&](int i) { return Part::load(source + i * Part::kLaneCount); });
  }

  TORCHEXT_INLINE void store(ComputeType* destination) const {
    for (int i = 0; i < kWideVectorCount; ++i) parts[i].store(destination + i * Part::kLaneCount);
  }

  TORCHEXT_INLINE WideVec operator-() const {
    return map_parts<WideVec>([](auto x) { return -x; }, *this);
  }

  TORCHEXT_WIDE_OPERATOR(WideVec, WideVec, +)
  TORCHEXT_WIDE_OPERATOR(WideVec, WideVec, -)
  TORCHEXT_WIDE_OPERATOR(WideVec, WideVec, *)
  TORCHEXT_WIDE_OPERATOR(WideVec, WideVec, /)
  TORCHEXT_WIDE_OPERATOR(Mask, WideVec, <)
  TORCHEXT_WIDE_OPERATOR(Mask, WideVec, <=)
  TORCHEXT_WIDE_OPERATOR(Mask, WideVec, >)
  TORCHEXT_WIDE_OPERATOR(Mask, WideVec, >=)
  TORCHEXT_WIDE_OPERATOR(Mask, WideVec, ==)
  TORCHEXT_WIDE_OPERATOR(Mask, WideVec, !=)

  TORCHEXT_INLINE friend WideVec select(const Mask& mask, const WideVec& a, const WideVec& b) {
    return map_parts<WideVec>([](auto... x) { return select(x...); }, mask, a, b);
  }

  TORCHEXT_WIDE_FUNCTION(maximum)
  TORCHEXT_WIDE_FUNCTION(minimum)
  TORCHEXT_WIDE_FUNCTION(abs)
  TORCHEXT_WIDE_FUNCTION(fma)
  TORCHEXT_WIDE_FUNCTION(exp2)
  TORCHEXT_WIDE_FUNCTION(log_of_normal)
  TORCHEXT_WIDE_FUNCTION(tanh)

  // The special values are rare, and take half of the instructions.
  TORCHEXT_INLINE friend WideVec log(const WideVec& x) {
    const Mask is_normal =
        (x >= WideVec(Limits<Part>::min())) & (x <= WideVec(Limits<Part>::max()));
    if (!any(!is_normal)) return log_of_normal(x);
    return map_parts<WideVec>([](Part part) { return log(part); }, x);
  }
};

#undef TORCHEXT_WIDE_OPERATOR
#undef TORCHEXT_WIDE_FUNCTION

template <class ComputeType>
struct ValueTraits<WideVec<ComputeType>> {
  using Scalar = ComputeType;
};

// In a fixed order.
template <class ComputeType, class Combine>
TORCHEXT_INLINE Vec<ComputeType> combine_parts(const WideVec<ComputeType>& x, Combine combine) {
  const Vec<ComputeType> first_pair = combine(x.parts[0], x.parts[1]);
  if constexpr (kWideVectorCount == 2) {
    return first_pair;
  } else {
    return combine(first_pair, combine(x.parts[2], x.parts[3]));
  }
}

template <class ComputeType, class Combine>
TORCHEXT_INLINE Vec<ComputeType> combine_parts(Vec<ComputeType> x, Combine) {
  return x;
}

}  // namespace torchext
