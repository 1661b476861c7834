// The contract between a functor, which has an operator's parameters and arithmetic, and a backend,
// which has the loops. For each row, a backend calls:
//
//   row = load_row_values(accessor)
//   for each tile:  load_tile(tile, row), then tile_state = reduce_tile(tile, row)
//   for each tile state:  rescale_state(row, tile_state, merged maxima), then adds its sums
//   finish_row(accessor, row, merged state)
//   for each tile:  load_tile(tile, row), then map_tile(tile, row)
//   store_map_sums(accessor, row, the sum of what map_tile returned)
//
// Hooks are templates over Vector, which is a SIMD vector on a CPU and a scalar on a GPU, so they
// use the functions of scalar_math.h, and branch on values only through any(). Every field of a
// Row and of a State is a Vector.
// row_access.h has what a hook can do with its `accessor` or `tile`, and tests/example has a
// minimal functor.
#pragma once

#include <cstddef>

#include "core/row_access.h"

namespace torchext {

// A functor derives from this through its Params, and hides the defaults that it changes. It must
// define get_tile_operands(), which lists `input` first, and load_row_values().
struct RowOpBase : RowParams {
  // The passes. Each requires its hooks.

  // The per-row values that hooks pass to later hooks.
  template <class Vector>
  struct Row {
    Vector unused;
  };
  // The result of reduce_tile: kMaxCount maxima, then sums. Without fields, there is no reduce
  // pass.
  template <class Vector>
  struct State {};
  // Above 0, it requires rescale_state. The first maximum is `row_max`, that of `input`. The second
  // is another operand's.
  static constexpr int kMaxCount = 0;
  // It requires map_tile.
  static constexpr bool kHasMapPass = false;
  // Above 0, it requires store_map_sums, and map_tile returns an Array of this many sums.
  static constexpr int kMapSumCount = 0;
  TORCHEXT_INLINE bool needs_map_sums() const { return false; }
  TORCHEXT_INLINE void load_tile(auto&, const auto&) const {}
  TORCHEXT_INLINE void finish_row(auto&, auto&, const auto&) const {}

  // Flags that a functor must set, if they apply, for its results to be correct.

  // The second maximum is instead that of the negated indices of the classes that have the first.
  static constexpr bool kHasArgmax = false;
  // map_tile overwrites what load_row_values read at the label, so a GPU must order the two.
  static constexpr bool kOverwritesLabelLogit = false;

  // Flags for speed, whose defaults are always correct.

  // reduce_tile leaves exponentials in the first output, and map_tile needs nothing else of the
  // tile but its State, which is a third argument.
  static constexpr bool kCachesExp = false;
  // No hook loads a tile of an ignored row, so a GPU need not prefetch it.
  static constexpr bool kSkipsIgnoredRows = false;
  // A LossReduction may follow, which a GPU can fuse.
  static constexpr bool kIsLoss = false;
  // Whether to compile the GPU kernels with 16-byte accesses.
  static constexpr bool kVectorizable = true;
  // Whether to compile those again for each dtype, with default options as constants. The functor's
  // visit_default_options(visit) calls visit(option, default value) for each. For a TensorRef, that
  // is nullptr if it is absent by default, or else its usual Dtype.
  static constexpr bool kHasTypedKernels = false;
  // False promises that this call uses only a State's first maximum and first sum.
  TORCHEXT_INLINE bool needs_full_state() const { return true; }
  // `input` is read at the labels and nowhere else.
  TORCHEXT_INLINE bool reads_labels_only() const { return false; }
};

template <class Op, class Vector>
using RowOf = typename Op::template Row<Vector>;
template <class Op, class Vector>
using StateOf = typename Op::template State<Vector>;
template <class Op, class Vector>
using MapSumsOf = Array<Vector, Op::kMapSumCount>;

template <class Op>
inline constexpr bool kHasReducePass = !std::is_empty_v<StateOf<Op, float>>;

// Stands for a backend's accessor or tile where a hook is only looked up.
struct BackendArchetype {
  using ValueType = float;
};

// Each assertion names the part of the contract that `Op` lacks.
template <class Op>
constexpr void check_row_op() {
  using Row = RowOf<Op, float>;
  using State = StateOf<Op, float>;
  static_assert(std::derived_from<Op, RowOpBase>);
  static_assert(kOperandIndex<Op, InputRef> == 0, "get_tile_operands() must list `input` first");
  static_assert(
      requires(const Op op, BackendArchetype accessor) {
        { op.load_row_values(accessor) } -> std::same_as<Row>;
      }, "load_row_values(accessor) must return a Row");
  static_assert(
      !kHasReducePass<Op> || requires(const Op op, BackendArchetype tile, Row row) {
        { op.reduce_tile(tile, row) } -> std::same_as<State>;
      }, "a State with fields requires reduce_tile(tile, row), which returns it");
  if constexpr (Op::kMaxCount > 0) {
    static_assert(offsetof(State, row_max) == 0, "a State must start with row_max");
    static_assert(
        requires(const Op op, Row row, State state) { op.rescale_state(row, state, state); },
        "kMaxCount requires rescale_state(row, state, merged)");
  }
  static_assert(
      Op::kHasMapPass == (Op::kCachesExp ? requires(const Op op, BackendArchetype tile, Row row,
                                                    State state) { op.map_tile(tile, row, state); }
                                         : requires(const Op op, BackendArchetype tile,
                                                    Row row) { op.map_tile(tile, row); }),
      "kHasMapPass and map_tile require each other");
  static_assert(
      Op::kMapSumCount == 0 ||
          requires(const Op op, BackendArchetype accessor, Row row, MapSumsOf<Op, float> sums) {
            op.store_map_sums(accessor, row, sums);
          },
      "kMapSumCount requires store_map_sums(accessor, row, sums)");
}

template <class Op, class Tile, class Row, class State>
TORCHEXT_INLINE auto call_map_tile(const Op& op, Tile& tile, const Row& row, const State& state) {
  if constexpr (Op::kCachesExp) {
    return op.map_tile(tile, row, state);
  } else {
    return op.map_tile(tile, row);
  }
}

}  // namespace torchext
