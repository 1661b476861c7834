// Runs a functor of core/row_op.h over batches of rows.
//
// Tile boundaries and the order of merging depend on the class count alone, so a row's result is
// bitwise equal in any batch and on any number of threads.
#pragma once

#include "core/reduction_state.h"
#include "cpu/parallel.h"
#include "cpu/row/batch_order.h"
#include "cpu/row/batched_loss.h"
#include "cpu/row/inner_vectorized.h"
#include "cpu/row/outer_vectorized.h"
#include "cpu/workspace.h"

namespace torchext {

// Schedule is InnerVectorized or OuterVectorized. Per-row hooks have a row in each lane of a
// Schedule::Vector, and a batch has up to Schedule::kMaxVectorCount of those. Tiles have wide
// vectors.
template <class Op, class ComputeType, class Schedule>
class RowKernel {
  using Vector = typename Schedule::Vector;
  using Accessor = typename RowBatch<ComputeType>::template Accessor<Vector>;
  using Row = RowOf<Op, Vector>;
  using State = StateOf<Op, Vector>;
  using MapSums = MapSumsOf<Op, Vector>;
  using TileRow = RowOf<Op, WideVec<ComputeType>>;
  using TileState = StateOf<Op, WideVec<ComputeType>>;

 public:
  explicit RowKernel(const Op& op)
      : op_(op),
        tile_count_(Schedule::get_tile_count(op.class_count)),
        batch_size_(Schedule::get_batch_size(op)),
        max_vector_count_(ceil_div(batch_size_, Vector::kLaneCount)) {}

  void run(DeviceContext& context) {
    const int64_t inner_row_count = op_.sizes[0];
    const BatchOrder order(op_, batch_size_);
    const int64_t batch_count = order.get_batch_count();
    const int64_t row_cost = (kHasReducePass<Op> || Op::kHasMapPass ? op_.class_count : 0) +
                             kLabelCost * op_.label_count + 1;
    const int64_t batch_cost = std::min(inner_row_count, batch_size_) * row_cost;
    is_split_ = tile_count_ > 1 && should_split_rows(batch_count, batch_cost);
    BatchedLoss<ComputeType> loss(Op::kIsLoss ? context.pending_reduction : nullptr, op_,
                                  batch_count);
    parallel_for(batch_count, is_split_ ? 0 : batch_cost, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      const WorkspaceScope workspace_scope;
      auto workspace = make_workspace<Workspace>(WorkspaceKind::kRow, *this);
      workspace.tile = get_tile_buffer();
      if constexpr (Vector::kLaneCount < WideVec<ComputeType>::kLaneCount)
        workspace.clear(max_vector_count_ * tile_count_);
      RowCoordinates first = order.get_first_row(begin);
      for (int64_t i = begin; i < end; ++i) {
        const int size = std::min(batch_size_, inner_row_count - first.at[0]);
        typename BatchedLoss<ComputeType>::Sums loss_sums{};
        process_batch(
            RowBatch<ComputeType>(op_, first, size, Vector::kLaneCount, workspace.buckets),
            workspace, loss.is_enabled() ? loss_sums.at : nullptr);
        if (loss.is_enabled()) loss.store_batch(i, loss_sums);
        order.advance(first);
      }
    });
  }

 private:
  static constexpr bool kAddsAtLabels = requires(Op op) { op.sorted_labels; };

  static bool needs_buckets(const Op& op) {
    if constexpr (kAddsAtLabels) return op.label_count > 1 && op.grad_log_prob.is_present();
    return false;
  }

  struct Workspace {
    Workspace(BumpAllocator& allocator, const RowKernel& kernel) {
      const Op& op = kernel.op_;
      const int64_t state_count = kernel.max_vector_count_ * kernel.tile_count_;
      const int64_t cache_size = Schedule::get_cache_size(op);
      states = allocator.allocate<State>(state_count);
      map_sums = Op::kMapSumCount ? allocator.allocate<MapSums>(state_count) : nullptr;
      cache = cache_size ? allocator.allocate<ComputeType>(cache_size) : nullptr;
      if (needs_buckets(op) && kernel.tile_count_ > 1) {
        buckets = {allocator,
                   op,
                   std::min(kernel.batch_size_, op.sizes[0]),
                   Schedule::kTileClassCount,
                   kernel.tile_count_,
                   /*interleaves_rows=*/std::is_same_v<Vector, WideVec<ComputeType>>};
      }
    }

    // A tile sets only the lanes of its own rows.
    void clear(int64_t state_count) {
      std::fill_n(states, state_count, State{});
      if (map_sums) std::fill_n(map_sums, state_count, MapSums{});
    }

    State* states;  // By tile, then vector of rows.
    MapSums* map_sums;
    ComputeType* cache;  // Null if the schedule caches nothing between the two passes.
    ComputeType* tile = nullptr;
    LabelBuckets<ComputeType> buckets;
  };

  static ComputeType* get_tile_buffer() {
    return static_cast<ComputeType*>(
        get_thread_workspace(WorkspaceKind::kTile, Schedule::kTileBufferBytes));
  }

  __attribute__((flatten)) void process_batch(const RowBatch<ComputeType>& batch,
                                              const Workspace& workspace,
                                              Vec<ComputeType>* loss_sums) const {
    if (op_.reads_labels_only()) batch.prefetch_next_at_labels();
    const Schedule schedule(op_, batch, workspace.cache);
    const int vector_count = ceil_div(batch.get_size(), Vector::kLaneCount);
    Row rows[Schedule::kMaxVectorCount];
    for (int i = 0; i < vector_count; ++i) {
      Accessor accessor(batch, i * Vector::kLaneCount);
      rows[i] = op_.load_row_values(accessor);
    }
    if constexpr (kHasReducePass<Op>) run_pass<&RowKernel::reduce_tiles>(schedule, rows, workspace);
    for (int i = 0; i < vector_count; ++i) {
      Accessor accessor(batch, i * Vector::kLaneCount, Op::kIsLoss ? loss_sums : nullptr);
      const State* states = workspace.states + i;
      State merged;
      if constexpr (kHasReducePass<Op>) {
        if (tile_count_ != 1) merged = merge_states(rows[i], states), states = &merged;
      }
      op_.finish_row(accessor, rows[i], *states);
    }
    if constexpr (kAddsAtLabels) {
      if (workspace.buckets.tile_count > 0) batch.fill_buckets(op_.grad_log_prob);
    }
    if constexpr (Op::kHasMapPass) run_pass<&RowKernel::map_tiles>(schedule, rows, workspace);
    if constexpr (Op::kMapSumCount > 0) {
      if (!op_.needs_map_sums()) return;
      for (int i = 0; i < vector_count; ++i) {
        CompensatedSum<MapSums> sum;
        for (int64_t t = 0; t < tile_count_; ++t)
          sum.add(workspace.map_sums[t * max_vector_count_ + i]);
        Accessor accessor(batch, i * Vector::kLaneCount, Op::kIsLoss ? loss_sums : nullptr);
        op_.store_map_sums(accessor, rows[i], sum.get_total());
      }
    }
  }

  template <auto kPass>
  TORCHEXT_INLINE void run_pass(const Schedule& schedule, const Row* rows,
                                const Workspace& workspace) const {
    if (!is_split_) return (this->*kPass)(schedule, rows, workspace, 0, tile_count_);
    parallel_for(tile_count_, kGrainSize, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      Workspace thread_workspace = workspace;
      thread_workspace.tile = get_tile_buffer();
      (this->*kPass)(schedule, rows, thread_workspace, begin, end);
    });
  }

  __attribute__((noinline, flatten)) void reduce_tiles(const Schedule& schedule, const Row* rows,
                                                       const Workspace& workspace, int64_t begin,
                                                       int64_t end) const {
    const auto reduce_tile = [&](auto& tile, int64_t t) __attribute__((always_inline)) {
      const TileRow& row = tile.template load_rows<TileRow>(rows);
      op_.load_tile(tile, row);
      tile.store_rows(workspace.states + t * max_vector_count_, op_.reduce_tile(tile, row));
    };
    schedule.template for_each_tile<false>(begin, end, workspace.tile, reduce_tile);
  }

  __attribute__((noinline, flatten)) void map_tiles(const Schedule& schedule, const Row* rows,
                                                    const Workspace& workspace, int64_t begin,
                                                    int64_t end) const {
    const auto map_tile = [&](auto& tile, int64_t t) __attribute__((always_inline)) {
      const TileRow& row = tile.template load_rows<TileRow>(rows);
      if (!schedule.is_cached()) {
        op_.load_tile(tile, row);
        if constexpr (Op::kCachesExp) op_.reduce_tile(tile, row);
      }
      const int64_t index = t * max_vector_count_;
      const TileState& state = tile.template load_rows<TileState>(workspace.states + index);
      if constexpr (Op::kMapSumCount > 0) {
        const auto sums = call_map_tile(op_, tile, row, state);
        if (op_.needs_map_sums()) tile.store_rows(workspace.map_sums + index, sums);
      } else {
        call_map_tile(op_, tile, row, state);
      }
    };
    schedule.template for_each_tile<true>(begin, end, workspace.tile, map_tile);
  }

  State merge_states(const Row& row, const State* states) const {
    auto merged = ReductionStateOf<Op, Vector>::make_identity();
    for (int64_t t = 0; t < tile_count_; ++t)
      merged.update_running_max(to_arrays<Op, Vector>(states[t * max_vector_count_]).maxima);
    CompensatedSum<decltype(merged.sums)> sum;
    for (int64_t t = 0; t < tile_count_; ++t)
      sum.add(rescale_sums(op_, row, to_arrays<Op, Vector>(states[t * max_vector_count_]), merged));
    merged.sums = sum.get_total();
    return to_fields<Op, Vector>(merged);
  }

  const Op& op_;
  const int64_t tile_count_, batch_size_, max_vector_count_;
  bool is_split_ = false;
};

template <class Op, class ComputeType>
void dispatch_schedule(const Op& op, DeviceContext& context) {
  const bool is_light = Op::kMaxCount == 0 && op.input.dtype == Dtype::kFloat32;
  const int max_outer_class_count = is_light ? kMaxLightOuterClassCount : kMaxOuterClassCount;
  const int max_inner_stride =
      kMaxInnerClassStride / (kHasNarrowVectors || sizeof(ComputeType) == 8 ? 2 : 1);
  if (op.class_count <= max_outer_class_count / (kHasNarrowVectors ? 2 : 1) ||
      op.input.class_stride > max_inner_stride)
    return RowKernel<Op, ComputeType, OuterVectorized<Op, ComputeType>>(op).run(context);
  if constexpr (std::is_same_v<ComputeType, float>) {
    using Grouped = InnerVectorized<Op, float, true>;
    if (op.class_count <= Grouped::kTileClassCount)
      return RowKernel<Op, float, Grouped>(op).run(context);
  }
  RowKernel<Op, ComputeType, InnerVectorized<Op, ComputeType, false>>(op).run(context);
}

template <class Op>
void launch_row_op(const Op& op, DeviceContext& context) {
  check_row_op<Op>();
  dispatch_compute_dtype(
      op, [&]<class ComputeType>(ComputeType) { dispatch_schedule<Op, ComputeType>(op, context); });
}

template <class F>
void for_each_row(const F& f, int64_t step_count, DeviceContext&) {
  parallel_for(f.get_row_count(), kScalarStepCost * step_count, [&](int64_t begin, int64_t end) {
    for (int64_t row_index = begin; row_index < end; ++row_index) f(f.unravel_row_index(row_index));
  });
}

}  // namespace torchext
