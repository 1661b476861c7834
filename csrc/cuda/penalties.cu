// Penalties on a GPU. A block builds its row's hash table with integer atomics, in shared memory if
// it fits. The slot of a class depends on timing, but its history does not.
#include "cuda/launch.h"
#include "math/penalties.h"

namespace torchext {
namespace {

struct HistoryTable {
  ClassHistory* slots;
  uint32_t slot_count;

  TORCHEXT_DEVICE ClassHistory& find_or_insert(int64_t class_index) const {
    for (uint32_t slot = hash_class(class_index, slot_count);;
         slot = slot + 1 < slot_count ? slot + 1 : 0) {
      const int64_t previous = compare_and_swap(
          reinterpret_cast<uint64_t*>(&slots[slot].class_index), uint64_t(kNoClass), class_index);
      if (previous == kNoClass || previous == class_index) return slots[slot];
    }
  }
};

struct PenaltyKernel {
  static constexpr int kMaxBlockSize = 1024, kMinBlockCount = 1;

  PenaltyParams params;
  uint32_t slot_count;
  ClassHistory* global_slots;  // Null if the tables are in shared memory.

  TORCHEXT_DEVICE void operator()(char* shared) const {
    // With a call for each, the compiler knows the address space.
    if (global_slots) {
      penalize_row({global_slots + int64_t{get_block_index()} * slot_count, slot_count});
    } else {
      penalize_row({reinterpret_cast<ClassHistory*>(shared), slot_count});
    }
  }

  TORCHEXT_DEVICE void penalize_row(HistoryTable table) const {
    const RowCoordinates row = params.unravel_row_index(get_block_index());
    const Penalties penalties = params.read_penalties(row);
    for (uint32_t slot = get_thread_index(); slot < slot_count; slot += get_block_size())
      table.slots[slot] = {kNoClass};
    sync_block();  // The table is empty before any thread inserts.

    for (int i = get_thread_index(); i < params.token_count; i += get_block_size()) {
      const int64_t class_index = params.read_token_id(row, i);
      if (class_index < 0) continue;
      ClassHistory& history = table.find_or_insert(class_index);
      atomic_add(i < penalties.prompt_length ? &history.prompt_count : &history.generated_count, 1);
    }
    add_biases(table, row);
    sync_block();  // Every history is complete.

    for (uint32_t slot = get_thread_index(); slot < slot_count; slot += get_block_size()) {
      const ClassHistory history = table.slots[slot];
      if (history.class_index == kNoClass) continue;
      const int64_t offset = params.input.get_offset(row, history.class_index);
      params.input.store_float(offset,
                               penalties.apply(params.input.load_float<double>(offset), history));
    }
  }

  // Each class belongs to one warp, whose lanes add its values in the order of bias_index.
  TORCHEXT_DEVICE void add_biases(HistoryTable table, const RowCoordinates& row) const {
    for (int first = 0; first < params.bias_count; first += kWarpSize) {
      const int i = first + get_lane_index();
      const int64_t class_index = i < params.bias_count ? params.read_bias_index(row, i) : kNoClass;
      const bool is_own =
          class_index >= 0 && hash_class(class_index, get_warp_count()) == get_warp_index();
      const double value = is_own ? params.read_bias_value(row, i) : 0;
      ClassHistory* history = is_own ? &table.find_or_insert(class_index) : nullptr;
      for (uint32_t lanes = ballot(is_own); lanes; lanes &= lanes - 1) {
        if (get_lane_index() == find_first_set(lanes)) history->bias += value;
        sync_warp();
      }
    }
  }
};

}  // namespace

// After a device-side assertion no call can read the logits, so a separate pass would not help.
void check_penalties(const PenaltyParams&) {}

void launch_penalties(const PenaltyParams& params, DeviceContext& context) {
  const int64_t row_count = params.get_row_count();
  const int64_t slot_count = 2 * params.get_max_history_count();
  const int64_t table_bytes = slot_count * sizeof(ClassHistory);
  const bool is_shared = table_bytes <= get_device_info(context).max_shared_bytes;
  const int64_t block_size =
      std::clamp<int64_t>(round_up(params.token_count + params.bias_count, kWarpSize), kWarpSize,
                          PenaltyKernel::kMaxBlockSize);
  launch(
      PenaltyKernel{params, uint32_t(slot_count),
                    is_shared ? nullptr : allocate<ClassHistory>(context, row_count * slot_count)},
      {row_count, int(block_size), is_shared ? int(table_bytes) : 0}, context);
}

}  // namespace torchext
