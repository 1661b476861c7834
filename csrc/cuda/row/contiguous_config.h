// The launch configuration for contiguous rows. It does not depend on the row count.
#pragma once

#include "cuda/row/op_traits.h"
#include "cuda/row/storage.h"

namespace torchext {

inline constexpr int kMaxContiguousBlockSize = 512;
inline constexpr int kPacksPerTile = 2;
// A warp's lanes are adjacent in a stage, so reads have no bank conflicts.
inline constexpr int kStagedPackStride = kWarpSize * kVectorBytes;
inline constexpr int kStagedTileBytes = kPacksPerTile * kStagedPackStride;
// Groups of copies that stay in flight while a tile is processed. A ring that is refilled needs
// one stage more.
inline constexpr int kPendingGroupCount = 2;

// Adjacent lanes fill whole sectors, and divide the elements of a head and a tail among them.
inline constexpr int kMinAlignedGroupSize = 4, kMinUnalignedGroupSize = 8;

struct ContiguousConfig {
  int64_t row_count;
  int group_size;    // Threads for each row.
  int log2_divisor;  // Of group_size if a block has several rows, else of the blocks for each row.
  int cluster_size;

  int merge_bytes;  // Shared memory holds the slots for merging, and then each warp's ring.
  int stage_count, stage_bytes, ring_bytes;
  // The classes from a thread's pack to its next, to its next tile, and to the stage's next tile.
  int pack_step, tile_span, ring_span;
  int operand_offsets[kMaxOperandCount];  // In a stage, or -1 for an operand that is not staged.

  // A row starts `integer_constant + get_offset(row)` elements after a pack boundary.
  TensorRef input_phase, output_phase;
  // The map pass follows output_phase. The reduce pass never does, so that its result does not
  // depend on the row's position in the output.
  bool has_shifted_output;
  uint32_t aligned_output_mask;
};

inline TensorRef get_phase(const TensorRef& operand, int pack_size) {
  TensorRef phase;
  phase.integer_constant =
      reinterpret_cast<uintptr_t>(operand.data) / get_element_size(operand.dtype) % pack_size;
  for (int d = 0; d < kMaxRowDims; ++d) phase.row_strides[d] = operand.row_strides[d] % pack_size;
  return phase;
}

// The mask of the operands whose packs are aligned wherever those of a row with `phase` are.
inline uint32_t find_aligned(const OpTraits& op, const TensorRef& phase, int pack_size) {
  return op.find_operands([&](const TensorRef& operand) {
    const TensorRef operand_phase = get_phase(operand, pack_size);
    return operand.class_stride == 1 && operand_phase.integer_constant == phase.integer_constant &&
           std::ranges::equal(operand_phase.row_strides, phase.row_strides);
  });
}

inline void choose_alignment(ContiguousConfig& config, const OpTraits& op, int pack_size) {
  config.output_phase = config.input_phase = get_phase(op.layout.input, pack_size);
  const uint32_t aligned_mask = find_aligned(op, config.input_phase, pack_size);
  for (int i = 0; i < kMaxOperandCount; ++i) {
    const bool is_staged = (op.staged_mask & aligned_mask) >> i & 1;
    config.operand_offsets[i] = is_staged ? config.stage_bytes : -1;
    if (is_staged) config.stage_bytes += kStagedTileBytes;
  }
  const uint32_t contiguous_mask =
      op.find_operands([](const TensorRef& operand) { return operand.class_stride == 1; });
  config.has_shifted_output = op.output_mask & contiguous_mask & ~aligned_mask && !op.has_map_sums;
  if (config.has_shifted_output)
    config.output_phase = get_phase(*op.operands[std::countr_zero(op.output_mask)], pack_size);
  config.aligned_output_mask = find_aligned(op, config.output_phase, pack_size);
}

inline std::pair<ContiguousConfig, LaunchShape> make_contiguous_config(const OpTraits& op,
                                                                       int pack_size,
                                                                       const DeviceInfo& device) {
  const RowLayout& layout = op.layout;
  ContiguousConfig config{layout.get_row_count()};
  choose_alignment(config, op, pack_size);

  const bool is_cached = op.has_reduce && op.has_map, has_merge = op.has_reduce || op.has_map_sums;
  const auto select_by_passes = [&](int cached, int reduce_only, int map_only) {
    return is_cached ? cached : op.has_reduce ? reduce_only : map_only;
  };
  const int bytes_per_thread = select_by_passes(
      tuning.cached_bytes_per_thread, tuning.reduce_bytes_per_thread, tuning.map_bytes_per_thread);
  const int preferred_block_size =
      select_by_passes(tuning.cached_block_size, tuning.reduce_block_size, tuning.map_block_size);

  const int pack_count = int(layout.class_count / pack_size);
  const int thread_count = int(std::min<int64_t>(
      ceil_div(pack_count * op.get_input_count() * kVectorBytes, bytes_per_thread),
      op.get_max_thread_count()));

  LaunchShape shape;
  if (thread_count <= kWarpSize) {
    const int min_group_size =
        layout.class_count % pack_size
            ? kMinUnalignedGroupSize
            : std::min(ceil_div(pack_count + 1, kPacksPerTile), kMinAlignedGroupSize);
    config.log2_divisor = ceil_log2(std::max(thread_count, min_group_size));
    config.group_size = 1 << config.log2_divisor;
    shape.block_size = tuning.multi_row_block_size;
    shape.block_count = ceil_div(layout.get_row_count(), shape.block_size / config.group_size);
  } else {
    config.log2_divisor = ceil_log2(ceil_div(thread_count, preferred_block_size));
    if (has_merge) {
      const int max_cluster_size = std::min(tuning.max_cluster_size, device.max_cluster_size);
      config.log2_divisor = std::min(config.log2_divisor, ceil_log2(max_cluster_size));
      shape.cluster_size = 1 << config.log2_divisor;
    }
    const int blocks_per_row = 1 << config.log2_divisor;
    const int warp_bytes =
        (kPendingGroupCount + 1) * std::popcount(op.staged_mask) * kStagedTileBytes +
        shape.cluster_size * op.merge_slot_bytes + kVectorBytes;
    const int max_block_size =
        std::min(device.max_shared_bytes / warp_bytes * kWarpSize, kMaxContiguousBlockSize);
    shape.block_size =
        std::min(round_up(ceil_div(thread_count, blocks_per_row), kWarpSize), max_block_size);
    shape.block_count = layout.get_row_count() * blocks_per_row;
    config.group_size = shape.block_size * blocks_per_row;
    if (has_merge)
      config.merge_bytes =
          round_up(config.group_size / kWarpSize * op.merge_slot_bytes, kVectorBytes);
  }
  config.cluster_size = shape.cluster_size;

  const int block_stage_bytes = shape.block_size / kWarpSize * config.stage_bytes;
  const int max_cached_bytes =
      std::min(tuning.max_cached_bytes, device.max_shared_bytes - config.merge_bytes);
  const int cached_stage_count = is_cached ? max_cached_bytes / std::max(block_stage_bytes, 1) : 0;
  config.stage_count = std::clamp(ceil_div(pack_count, config.group_size * kPacksPerTile), 1,
                                  std::max(cached_stage_count, kPendingGroupCount + 1));
  config.ring_bytes = config.stage_count * config.stage_bytes;
  config.pack_step = config.group_size * pack_size;
  config.tile_span = config.pack_step * kPacksPerTile;
  config.ring_span = config.tile_span * config.stage_count;
  shape.shared_bytes = config.merge_bytes + config.stage_count * block_stage_bytes;
  return {config, shape};
}

}  // namespace torchext
