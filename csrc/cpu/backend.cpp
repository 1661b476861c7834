// The parts of the CPU backend that do not depend on an operator.
#include "backend.h"

#include "cpu/simd/vec.h"
#include "cpu/tuning.h"

const char* torchext::get_dispatch_key() { return "CPU"; }

const char* torchext::get_backend_description() { return kInstructionSet; }

int64_t torchext::get_min_inner_row_count(int64_t class_count) {
  return class_count <= kMaxOuterClassCount ? kMinInnerRowCount : 0;
}

// RowBatch groups them by tile instead.
bool torchext::should_sort_labels(int64_t, int64_t) { return false; }
