// The parts of the CUDA backend that do not depend on an operator.
#include <string_view>
#include <utility>

#include "cuda/primitives.h"
#include "cuda/tuning.h"

#define TORCHEXT_QUOTE(...) #__VA_ARGS__
#define TORCHEXT_EXPAND_AND_QUOTE(...) TORCHEXT_QUOTE(__VA_ARGS__)

namespace torchext {

const char* get_dispatch_key() { return kDispatchKey; }

// Such as "800,900" for sm_80 and sm_90.
const char* get_backend_description() { return TORCHEXT_EXPAND_AND_QUOTE(__CUDA_ARCH_LIST__); }

int64_t get_min_inner_row_count(int64_t) { return 0; }

// Up to either limit, scanning every label for each tile costs less than the sort.
bool should_sort_labels(int64_t label_count, int64_t class_count) {
  return label_count > 64 && class_count > 32768;
}

}  // namespace torchext

// For benchmarks and tests. Returns the previous value, or -1 if tuning.h has no such name.
extern "C" __attribute__((visibility("default"))) int torchext_set_tuning(const char* name,
                                                                          int value) {
#define TORCHEXT_SET(field, default_value) \
  if (name == std::string_view(#field)) return std::exchange(torchext::tuning.field, value);
  TORCHEXT_TUNING(TORCHEXT_SET)
#undef TORCHEXT_SET
  return -1;
}
