// The hash function of the tables whose keys are classes.
#pragma once

#include "core/scalar_math.h"

namespace torchext {

// Fibonacci hashing, which spreads adjacent classes evenly over up to 2**32 slots.
TORCHEXT_INLINE uint32_t hash_class(int64_t class_index, uint32_t slot_count) {
  return uint64_t{uint32_t(class_index) * 0x9e3779b9u} * slot_count >> 32;
}

}  // namespace torchext
