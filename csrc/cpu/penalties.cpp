// Penalties on a CPU. A row's histories are a dense list, and the hash table has indices into it.
#include "math/penalties.h"

#include <span>

#include "cpu/parallel.h"
#include "cpu/workspace.h"

namespace torchext {
namespace {

// Calls f(i, indices[i]) for a row's `count` indices, with the dtype test outside the loop.
template <class F>
TORCHEXT_INLINE void for_each_index(const TensorRef& indices, const RowCoordinates& row,
                                    int64_t count, F f) {
  const int64_t offset = indices.get_offset(row), stride = indices.class_stride;
  if (indices.dtype == Dtype::kInt64 && stride == 1) {
    const int64_t* data = indices.get_pointer<int64_t>(offset);
    for (int64_t i = 0; i < count; ++i) f(i, data[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) f(i, indices.load_integer(offset + i * stride));
  }
}

class HistoryTable {
  // A collision costs a mispredicted branch. This is the most for which slot_count_ fits in 32
  // bits.
  static constexpr int kSlotsPerHistory = 7;

 public:
  HistoryTable(BumpAllocator& allocator, int64_t max_history_count)
      : slot_count_(kSlotsPerHistory * max_history_count),
        slots_(allocator.allocate<uint32_t>(slot_count_)),
        histories_(allocator.allocate<ClassHistory>(max_history_count + 2)) {}

  void clear() {
    std::fill_n(slots_, slot_count_, 0);
    size_ = 0;
  }

  // Whether a token is new is unpredictable, so no branch depends on it. An empty slot points at
  // history 0, a sentinel that always matches.
  TORCHEXT_INLINE ClassHistory& find_or_insert(int64_t class_index) {
    histories_[0].class_index = class_index;
    histories_[size_ + 1] = {class_index};
    uint32_t slot = hash_class(class_index, slot_count_);
    while (histories_[slots_[slot]].class_index != class_index)
      slot = slot + 1 < slot_count_ ? slot + 1 : 0;
    const bool is_new = slots_[slot] == 0;
    size_ += is_new;
    return histories_[slots_[slot] += is_new * size_];
  }

  TORCHEXT_INLINE void for_each_history(auto f) const { std::for_each_n(histories_ + 1, size_, f); }

 private:
  uint32_t slot_count_, size_ = 0;
  uint32_t* slots_;
  ClassHistory* histories_;
};

// For a row with more tokens than classes, which has a history for each class.
class DenseHistoryTable {
 public:
  DenseHistoryTable(BumpAllocator& allocator, int64_t class_count)
      : histories_(allocator.allocate<ClassHistory>(class_count), class_count) {}

  void clear() { std::ranges::fill(histories_, ClassHistory{kNoClass}); }

  TORCHEXT_INLINE ClassHistory& find_or_insert(int64_t class_index) {
    histories_[class_index].class_index = class_index;
    return histories_[class_index];
  }

  TORCHEXT_INLINE void for_each_history(auto f) const {
    for (const ClassHistory& history : histories_) {
      if (history.class_index != kNoClass) f(history);
    }
  }

 private:
  std::span<ClassHistory> histories_;
};

template <class Table>
__attribute__((noinline)) void penalize_row(const PenaltyParams& params, const RowCoordinates& row,
                                            Table table) {
  const Penalties penalties = params.read_penalties(row);
  const TensorRef& input = params.input;
  const int64_t element_size = get_element_size(input.dtype);
  const int64_t stride_bytes = input.class_stride * element_size;
  char* const logits = input.get_pointer<char>(input.get_offset(row) * element_size);
  const auto find_history = [&](int64_t class_index) -> ClassHistory& {
    __builtin_prefetch(logits + class_index * stride_bytes, 1, 2);
    return table.find_or_insert(class_index);
  };
  const uint64_t class_count = params.class_count;
  table.clear();
  for_each_index(params.bias_index, row, params.bias_count, [&](int64_t i, int64_t class_index) {
    if (class_index >= 0) find_history(class_index).bias += params.read_bias_value(row, i);
  });
  for_each_index(params.token_ids, row, params.token_count, [&](int64_t i, int64_t class_index) {
    if (uint64_t(class_index) >= class_count) return;  // See read_token_id.
    ClassHistory& history = find_history(class_index);
    ++(i < penalties.prompt_length ? history.prompt_count : history.generated_count);
  });
  dispatch_floating_dtype(input.dtype, [&]<class StorageType>(StorageType) {
    table.for_each_history([&](const ClassHistory& history) {
      StorageType& logit =
          *reinterpret_cast<StorageType*>(logits + history.class_index * stride_bytes);
      logit = convert<StorageType>(penalties.apply(convert<double>(logit), history));
    });
  });
}

template <class Table>
void penalize_rows(const PenaltyParams& params) {
  const int64_t row_cost = kScalarStepCost * (params.token_count + params.bias_count);
  parallel_for(params.get_row_count(), row_cost, [&](int64_t begin, int64_t end) {
    const WorkspaceScope workspace_scope;
    const auto table = make_workspace<Table>(WorkspaceKind::kRow, params.get_max_history_count());
    for (int64_t row_index = begin; row_index < end; ++row_index)
      penalize_row(params, params.unravel_row_index(row_index), table);
  });
}

}  // namespace

void check_penalties(const PenaltyParams& params) {
  const int64_t row_cost = params.token_count + params.bias_count + kScalarStepCost;
  parallel_for(params.get_row_count(), row_cost, [&](int64_t begin, int64_t end) {
    for (int64_t row_index = begin; row_index < end; ++row_index) {
      const RowCoordinates row = params.unravel_row_index(row_index);
      params.read_penalties(row);
      for (int64_t i = 0; i < params.bias_count; ++i) params.read_bias_index(row, i);
    }
  });
}

void launch_penalties(const PenaltyParams& params, DeviceContext&) {
  params.get_max_history_count() == params.class_count ? penalize_rows<DenseHistoryTable>(params)
                                                       : penalize_rows<HistoryTable>(params);
}

}  // namespace torchext
