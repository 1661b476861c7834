// The kernel for rows whose classes are adjacent in memory, with 16-byte accesses.
//
// Each thread streams its tiles through a private ring of stages in shared memory, by asynchronous
// copies. Bytes in flight then cost no registers, no barrier is needed, and the loop over tiles
// stays rolled, so one kernel serves part of a warp, a block or a cluster for each row. A ring that
// holds all of a thread's tiles caches the row for the map pass. Otherwise that pass runs in
// reverse, and reads again only what left the ring, newest first, from L2.
#pragma once

#include "cuda/row/contiguous_config.h"
#include "cuda/row/default_options.h"
#include "cuda/row/fused_reduction.h"
#include "cuda/row/passes.h"
#include "cuda/row/strided_access.h"

namespace torchext {

// A tile's Access to one stage of the ring. Only with kHasOptions can an operand be unaligned.
template <class Op, class Storage, bool kHasOptions>
struct StagedPackAccess : StridedAccess<Storage, int, kPackSizeOf<Storage>, kPacksPerTile> {
  using Base = StridedAccess<Storage, int, kPackSizeOf<Storage>, kPacksPerTile>;
  using Base::kItemCount, Base::kPackSize;

  const ContiguousConfig& config;
  char* input_row;  // It saves a typed kernel 64-bit multiplications for each tile.
  char* stage;
  bool is_shifted;  // The tile is aligned with the output, and the ring is not used.

  template <class Ref>
  TORCHEXT_INLINE void load(const Ref& operand, float (&values)[kItemCount]) const {
    if (!is_staged<Ref>()) return Base::load(operand, values);
    dispatch_storage<Storage>(operand.dtype, [&]<class StorageType>(StorageType) {
      read_stage<StorageType, Ref>(values);
    });
  }

  // The maximum of what `load` gives, in half the instructions. Only typed 16-bit kernels have it.
  TORCHEXT_INLINE float load_max(const InputRef&) const
    requires(!kHasOptions && sizeof(Storage) == 2)
  {
    uint32_t pair = 0;
    TORCHEXT_UNROLL
    for (int j = 0; j < kPacksPerTile; ++j) {
      const auto [at] = load_words<4>(get_staged_pack<InputRef>(j));
      const uint32_t pack_pair =
          max_pair<Storage>(max_pair<Storage>(at[0], at[1]), max_pair<Storage>(at[2], at[3]));
      pair = j == 0 ? pack_pair : this->is_valid(j) ? max_pair<Storage>(pair, pack_pair) : pair;
    }
    return maximum(unpack<Storage>(Words<1>{pair}, 0), unpack<Storage>(Words<1>{pair}, 1));
  }

  template <class Ref>
  TORCHEXT_INLINE void load_mask(const Ref& mask, float (&values)[kItemCount]) const {
    is_staged<Ref>() ? read_stage<uint8_t, Ref>(values) : Base::load_mask(mask, values);
  }

  template <class Ref>
  TORCHEXT_INLINE void store(const Ref& output, const float (&values)[kItemCount]) const {
    if (kHasOptions && !(config.aligned_output_mask & kOperandBit<Op, Ref>))
      return Base::store(output, values);
    dispatch_storage<Storage>(output.dtype, [&]<class StorageType>(StorageType) {
      TORCHEXT_UNROLL
      for (int j = 0; j < kPacksPerTile; ++j) {
        if (this->is_valid(j))
          store_words(get_global_pack<StorageType>(output, j),
                      pack<StorageType, kPackSize>(values + j * kPackSize));
      }
    });
  }

  // Starts the copies of every staged input into the stage.
  TORCHEXT_DEVICE void prefetch(const Op& op) const {
    op.get_tile_operands().for_each([&](const auto& operand) { prefetch_operand(operand); });
  }

 private:
  template <class Ref>
  TORCHEXT_INLINE bool is_staged() const {
    if constexpr (!(OperandRoles<Op>::kStaged & kOperandBit<Op, Ref>)) return false;
    return !kHasOptions || (config.operand_offsets[kOperandIndex<Op, Ref>] >= 0 && !is_shifted);
  }

  template <class StorageType, class Ref>
  TORCHEXT_INLINE StorageType* get_global_pack(const Ref& operand, int j) const {
    if constexpr (!kHasOptions && std::is_same_v<Ref, InputRef>)
      return reinterpret_cast<StorageType*>(input_row) + this->get_class_index(j);
    StorageType* row = operand.template get_pointer<StorageType>(operand.get_offset(this->row));
    return (kHasOptions ? row : keep_in_register(row)) + this->get_class_index(j);
  }

  template <class Ref>
  TORCHEXT_INLINE char* get_staged_pack(int j) const {
    constexpr bool kIsFirst = !kHasOptions && std::is_same_v<Ref, InputRef>;
    return stage + (kIsFirst ? 0 : config.operand_offsets[kOperandIndex<Op, Ref>]) +
           j * kStagedPackStride;
  }

  template <class Ref>
  TORCHEXT_DEVICE void prefetch_operand(const Ref& operand) const {
    if constexpr ((OperandRoles<Op>::kStaged & kOperandBit<Op, Ref>) != 0) {
      if (!is_staged<Ref>() ||
          !(kHasOptions || std::is_same_v<Ref, InputRef> || operand.is_present()))
        return;
      // Only the size of an element matters here.
      constexpr bool kMayBeFloat32 = kPackSize == kPackSizeOf<float>;
      if constexpr (Ref::kKind == OperandKind::kMask) {
        copy_packs<uint8_t>(operand);
      } else if (kMayBeFloat32 && (!kHasOptions || operand.dtype == Dtype::kFloat32)) {
        copy_packs<std::conditional_t<kMayBeFloat32, float, Half>>(operand);
      } else {
        copy_packs<Half>(operand);
      }
    }
  }

  template <class StorageType, class Ref>
  TORCHEXT_DEVICE void copy_packs(const Ref& operand) const {
    TORCHEXT_UNROLL
    for (int j = 0; j < kPacksPerTile; ++j) {
      copy_async<kPackSize * sizeof(StorageType)>(
          get_staged_pack<Ref>(j), get_global_pack<StorageType>(operand, j), this->is_valid(j));
    }
  }

  template <class StorageType, class Ref>
  TORCHEXT_INLINE void read_stage(float (&values)[kItemCount]) const {
    TORCHEXT_UNROLL
    for (int j = 0; j < kPacksPerTile; ++j) {
      const auto words = load_words<kPackSize * sizeof(StorageType) / 4>(get_staged_pack<Ref>(j));
      TORCHEXT_UNROLL
      for (int i = 0; i < kPackSize; ++i) values[j * kPackSize + i] = unpack<StorageType>(words, i);
    }
  }
};

// One thread's part of a row. A row is an unaligned head, whole packs and a tail. The first threads
// take one head or tail element each, so odd widths need no masking within a pack.
template <class Op, class Storage, bool kHasOptions>
class ContiguousTiles {
  using Access = StagedPackAccess<Op, Storage, kHasOptions>;
  using EdgeAccess = StridedAccess<Storage, int, 1, 1>;
  static constexpr int kPackSize = Access::kPackSize;

 public:
  // Starts the first copies.
  TORCHEXT_DEVICE ContiguousTiles(const Op& op, const RowAccessor<float>& accessor,
                                  const ContiguousConfig& config, int rank, bool is_in_bounds,
                                  char* shared)
      : op_(op),
        row_(accessor.get_row()),
        config_(config),
        rank_(rank),
        class_count_(is_in_bounds ? int(op.class_count) : 0),
        is_read_(!(Op::kSkipsIgnoredRows && accessor.is_ignored())),
        input_row_(keep_in_register(
            op.input.template get_pointer<char>(op.input.get_offset(row_) * int(sizeof(Storage))))),
        ring_(shared + config.merge_bytes + get_warp_index() * config.ring_bytes +
              get_lane_index() * kVectorBytes) {
    align_with(config.input_phase);
    if (!kHasReducePass<Op>) align_for_map();
    int first = get_first_class();
    for (int offset = 0; is_read_ && offset < config.ring_bytes && first < packed_end_;
         offset += config.stage_bytes, first += config_.tile_span)
      make_access(first, offset).prefetch(op_);
    TORCHEXT_UNROLL
    for (int i = 0; i <= kPendingGroupCount; ++i) commit_copies();
  }

  template <class F>
  TORCHEXT_DEVICE void for_each(F f) {
    for_each_edge(f);
    for (first_ = get_first_class(); first_ < packed_end_; first_ += config_.tile_span) {
      const int next = first_ + config_.ring_span;
      process_tile(f, next, next < packed_end_);
      stage_offset_ += config_.stage_bytes;
      if (stage_offset_ == config_.ring_bytes) stage_offset_ = 0;
    }
  }

  template <class F>
  TORCHEXT_DEVICE void for_each_again(F f) {
    if (kHasOptions && config_.has_shifted_output) {
      align_for_map();
      for (first_ = get_first_class(); first_ < packed_end_;) first_ += config_.tile_span;
    }
    for_each_edge(f);
    while ((first_ -= config_.tile_span) >= head_size_) {
      if (stage_offset_ == 0) stage_offset_ = config_.ring_bytes;
      stage_offset_ -= config_.stage_bytes;
      const int next = first_ - config_.ring_span;
      process_tile(f, next, next >= head_size_);
    }
  }

 private:
  TORCHEXT_DEVICE int get_first_class() const { return head_size_ + rank_ * kPackSize; }

  TORCHEXT_DEVICE void align_with(const TensorRef& phase) {
    const int head_size = -int(phase.integer_constant + phase.get_offset(row_)) & (kPackSize - 1);
    head_size_ = head_size < class_count_ ? head_size : class_count_;
    packed_end_ = head_size_ + ((class_count_ - head_size_) & -kPackSize);
  }

  TORCHEXT_DEVICE void align_for_map() {
    is_shifted_ = kHasOptions && config_.has_shifted_output;
    if (is_shifted_) align_with(config_.output_phase);
  }

  TORCHEXT_DEVICE Access make_access(int first, int stage_offset) const {
    return {{row_, first, config_.pack_step, packed_end_ - first},
            config_,
            input_row_,
            ring_ + stage_offset,
            is_shifted_};
  }

  // Then reuses the tile's stage for the tile at class `next`.
  template <class F>
  TORCHEXT_DEVICE void process_tile(F& f, int next, bool has_next) const {
    wait_for_copies<kPendingGroupCount>();
    f(make_access(first_, stage_offset_));
    if (has_next && is_read_) make_access(next, stage_offset_).prefetch(op_);
    commit_copies();
  }

  template <class F>
  TORCHEXT_DEVICE void for_each_edge(F& f) const {
    const int packed_count = packed_end_ - head_size_;
    TORCHEXT_UNROLL_BY(1)
    for (int i = rank_; i < class_count_ - packed_count; i += config_.group_size)
      f(EdgeAccess{row_, i < head_size_ ? i : i + packed_count});
  }

  const Op& op_;
  const RowCoordinates& row_;
  const ContiguousConfig& config_;
  int rank_, class_count_;
  bool is_read_, is_shifted_ = false;
  char *input_row_, *ring_;
  int stage_offset_ = 0;  // The current stage's, in bytes.
  int head_size_, packed_end_;
  int first_;  // The current tile's first class.
};

template <class Op, class Storage, bool kHasOptions>
struct ContiguousKernel {
  static constexpr int kMaxBlockSize = kMaxContiguousBlockSize;
  static constexpr int kMinBlockCount = kHasOptions ? 1 : 2;

  Op launch_op;

  ContiguousConfig config;
  FusedReduction fused_reduction;

  TORCHEXT_DEVICE void operator()(char* shared) const {
    run_with_options<Storage, kHasOptions>(*this, shared);
  }

  TORCHEXT_DEVICE void run(const Op& op, char* shared) const {
    const uint32_t block = get_block_index(), thread = get_thread_index();
    const bool is_multi_row = config.group_size <= kWarpSize;
    const int64_t row_index =
        is_multi_row ? (int64_t{block} * get_block_size() + thread) >> config.log2_divisor
                     : block >> config.log2_divisor;
    const uint32_t remainder = (is_multi_row ? thread : block) & ((1 << config.log2_divisor) - 1);
    const int rank = is_multi_row ? remainder : remainder * get_block_size() + thread;
    const bool is_in_bounds = row_index < config.row_count;

    const AdjacentGroup<Op, float> group(config.group_size, rank, config.cluster_size, shared);
    const int64_t safe_index = is_in_bounds ? row_index : 0;
    RowAccessor<float> accessor(
        op, kHasOptions ? op.unravel_row_index(safe_index) : RowCoordinates{{safe_index}}, rank,
        config.group_size, is_in_bounds);
    ContiguousTiles<Op, Storage, kHasOptions> tiles(op, accessor, config, rank, is_in_bounds,
                                                    shared);
    if constexpr (Op::kIsLoss) fused_reduction.start(accessor.is_writer());
    auto row = op.load_row_values(accessor);
    process_row(op, accessor, row, tiles, group);
    if constexpr (Op::kIsLoss) fused_reduction.finish(accessor.is_writer());
  }
};

template <class Op, class Storage, bool kHasOptions>
void launch_contiguous_kernel(const Op& op, const OpTraits& traits, DeviceContext& context) {
  const auto [config, shape] =
      make_contiguous_config(traits, kPackSizeOf<Storage>, get_device_info(context));
  launch(
      ContiguousKernel<Op, Storage, kHasOptions>{
          op, config, Op::kIsLoss ? FusedReduction(op, context) : FusedReduction()},
      shape, context);
}

}  // namespace torchext
