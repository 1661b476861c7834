// An element of a selection by value.
#pragma once

#include "core/scalar_math.h"

namespace torchext {

// A logit and its class, or a segment's maximum and its index.
template <class ComputeType>
struct Candidate {
  ComputeType value;
  int64_t index;

  // The order of the result: by descending value, and then by ascending index.
  TORCHEXT_INLINE bool precedes(const Candidate& other) const {
    return (value > other.value) | ((value == other.value) & (index < other.index));
  }
};

}  // namespace torchext
