// Exports the kernels' random number generator, whose 128-bit output no operator returns.
#include <algorithm>

#include "math/sampling/philox.h"

// Replaces the four words of `counter` with the output.
extern "C" __attribute__((visibility("default"))) void compute_philox(uint64_t key,
                                                                      uint32_t* counter) {
  uint32_t words[] = {counter[0], counter[1], counter[2], counter[3]};
  torchext::apply_philox_rounds(words, uint32_t(key), uint32_t(key >> 32));
  std::ranges::copy(words, counter);
}
