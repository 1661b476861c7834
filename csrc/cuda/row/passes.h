// A functor's reduce and map passes over one thread's tiles, which every row kernel shares.
//
// `tiles.for_each(f)` calls f with each tile's Access, and `tiles.for_each_again(f)` does so after
// a first pass, in whatever order reuses most of it.
#pragma once

#include "core/reduction_state.h"
#include "cuda/launch.h"
#include "cuda/row/tile.h"

namespace torchext {

// The running state of a thread.
template <class Op, class ComputeType>
class OnlineAccumulator {
 public:
  using State = ReductionStateOf<Op, ComputeType>;

  // The maxima of `partial` must not be below those so far.
  template <class Row>
  TORCHEXT_DEVICE void add(const Op& op, const Row& row, const State& partial) {
    if (op.needs_full_state()) {
      add_fields<Op::kMaxCount, kSumCountOf<Op>>(op, row, partial);
    } else {
      add_fields<std::min(Op::kMaxCount, 1), 1>(op, row, partial);
    }
  }

  template <class Row>
  TORCHEXT_DEVICE void rescale_and_add(const Op& op, const Row& row, const State& partial) {
    State raised = get_state();
    raised.update_running_max(partial.maxima);
    add(op, row, {raised.maxima, rescale_sums(op, row, partial, raised)});
  }

  TORCHEXT_DEVICE State get_state() const { return {maxima_, sums_.get_total()}; }

 private:
  template <int kMaxCount, int kSumCount, class Row>
  TORCHEXT_DEVICE void add_fields(const Op& op, const Row& row, const State& partial) {
    bool has_new_max = false;
    for (int i = 0; i < kMaxCount; ++i) has_new_max |= partial.maxima[i] != maxima_[i];
    const auto rescaled = rescale_sums(op, row, get_state(), partial);
    for (int i = 0; i < kSumCount; ++i) {
      if (has_new_max) sums_.parts[i] = {rescaled[i]};
      sums_.parts[i].add(partial.sums[i]);
    }
    for (int i = 0; i < kMaxCount; ++i) maxima_[i] = partial.maxima[i];
  }

  Array<ComputeType, Op::kMaxCount> maxima_ = State::make_identity().maxima;
  CompensatedSum<Array<ComputeType, kSumCountOf<Op>>> sums_{};
};

template <class Op, class ComputeType, class Row, class Tiles>
TORCHEXT_DEVICE ReductionStateOf<Op, ComputeType> reduce_tiles(
    const Op& op, const RowAccessor<ComputeType>& accessor, const Row& row, Tiles& tiles) {
  OnlineAccumulator<Op, ComputeType> accumulator;
  // The compiler then removes the functor's test for an ignored row from the loop below.
  if (Op::kSkipsIgnoredRows && accessor.is_ignored()) {
    tiles.for_each([](const auto&) {});
    return accumulator.get_state();
  }
  tiles.for_each([&]<class Access>(const Access& access) {
    Tile<Op, ComputeType, Access, false> tile(accessor, access, accumulator.get_state().maxima);
    op.load_tile(tile, row);
    accumulator.add(op, row, to_arrays<Op, ComputeType>(op.reduce_tile(tile, row)));
  });
  return accumulator.get_state();
}

// Runs the map pass, and merges its sums over `group` if the functor has any.
template <class Op, class ComputeType, class Row, class Tiles, class Group>
TORCHEXT_DEVICE void map_tiles(const Op& op, RowAccessor<ComputeType>& accessor, const Row& row,
                               const ReductionStateOf<Op, ComputeType>& row_state, Tiles& tiles,
                               const Group& group) {
  CompensatedSum<MapSumsOf<Op, ComputeType>> map_sums{};
  const auto map_tile = [&]<class Access>(const Access& access) {
    Tile<Op, ComputeType, Access, true> tile(accessor, access, row_state.maxima);
    op.load_tile(tile, row);
    // Computing the exponentials again is cheaper than holding them in registers.
    if constexpr (Op::kCachesExp) op.reduce_tile(tile, row);
    if constexpr (Op::kMapSumCount > 0) {
      const auto tile_sums = call_map_tile(op, tile, row, to_fields<Op, ComputeType>(row_state));
      if (op.needs_map_sums()) map_sums.add(tile_sums);
    } else {
      call_map_tile(op, tile, row, to_fields<Op, ComputeType>(row_state));
    }
  };
  if constexpr (kHasReducePass<Op>) {
    tiles.for_each_again(map_tile);
  } else {
    tiles.for_each(map_tile);
  }
  if constexpr (Op::kMapSumCount > 0) {
    if (op.needs_map_sums()) op.store_map_sums(accessor, row, group.sum(map_sums.get_total()));
  }
}

// All the steps of a row that `group` holds entirely.
template <class Op, class ComputeType, class Row, class Tiles, class Group>
TORCHEXT_DEVICE void process_row(const Op& op, RowAccessor<ComputeType>& accessor, Row& row,
                                 Tiles& tiles, const Group& group) {
  auto row_state = ReductionStateOf<Op, ComputeType>::make_identity();
  if constexpr (kHasReducePass<Op>)
    row_state = group.merge(op, row, reduce_tiles(op, accessor, row, tiles));
  if (Op::kHasMapPass || accessor.has_results())
    op.finish_row(accessor, row, to_fields<Op, ComputeType>(row_state));
  if constexpr (Op::kHasMapPass) map_tiles(op, accessor, row, row_state, tiles, group);
}

}  // namespace torchext
