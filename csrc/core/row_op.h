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
//
// An `accessor` reaches the operands that have one value for each row, or for each label:
//   load(ref), store(ref, value)   an absent ref loads its constant and ignores a store
//   load_temperature()
//   is_valid_row()                 0 if ignore_index or row_mask excludes the row, else 1
//   load_at_label(operand)         a per-class operand at the row's label, or 0 without one
//   for_each_label(f), sum_over_labels(f)   call f with an accessor for each of the row's labels
//
// A `tile` has some of the row's classes of each operand in get_tile_operands(). A formula `f`
// takes one value of each of `sources`, and should capture `row` by reference, since GCC copies a
// large closure through memory.
//   load(operand), store(output)   an absent output ignores a store
//   set(operand, f, sources...)    changes only the tile, so an input may be overwritten too
//   max(input), sum(f, sources...) f may return an Array, for several sums in one pass
//   sum_without_label(f, source)   see separates_label; f(kNeutralValue<source>) must be 0
//   find_negated_argmax(input, tile_max)   see kHasArgmax
//   set_and_sum(output, f, sources...), set_pair(output, other_output, f, sources...)
//   add_at_label(output, first, second)    adds the two amounts in that order
//   add_at_labels(output, amounts, factor, sorted_labels)
#pragma once

#include "core/array.h"
#include "core/row_params.h"

namespace torchext {

// A functor derives from this through its Params, and hides the defaults that it changes.
struct RowOpBase : RowParams {
  // The per-row values that hooks pass to later hooks.
  template <class Vector>
  struct Row {
    Vector unused;
  };

  // The reduce pass's result: kMaxCount maxima, then sums. The first maximum is that of `input`,
  // and the second that of another operand. Without fields, there is no reduce pass.
  template <class Vector>
  struct State {};
  static constexpr int kMaxCount = 0;
  // The second maximum is instead that of the negated indices of the classes that have the first.
  static constexpr bool kHasArgmax = false;

  static constexpr bool kHasMapPass = false;
  // Above 0, map_tile returns an Array of this many sums, which needs_map_sums() can discard.
  static constexpr int kMapSumCount = 0;

  // The remaining defaults are correct unless a functor overwrites its input, and affect only
  // speed.

  // reduce_tile leaves exponentials in the first output, and map_tile needs nothing else of the
  // tile but its State, which is a third argument.
  static constexpr bool kCachesExp = false;
  // No hook loads a tile of an ignored row, so a GPU need not prefetch it.
  static constexpr bool kSkipsIgnoredRows = false;
  // map_tile overwrites what load_row_values read at the label, so a GPU must order the two.
  static constexpr bool kOverwritesLabelLogit = false;
  // A LossReduction may follow, which a GPU can fuse.
  static constexpr bool kIsLoss = false;
  // Whether to compile the GPU kernels with 16-byte accesses.
  static constexpr bool kVectorizable = true;
  // Whether to compile those again for each dtype, with default options as constants. The functor's
  // visit_default_options(visit) calls visit(option, default value) for each. For a TensorRef, that
  // is nullptr if it is absent by default, or else its usual Dtype.
  static constexpr bool kHasTypedKernels = false;

  TORCHEXT_INLINE bool needs_map_sums() const { return false; }
  // False promises that this call uses only a State's first maximum and first sum.
  TORCHEXT_INLINE bool needs_full_state() const { return true; }
  // `input` is read at the labels and nowhere else.
  TORCHEXT_INLINE bool reads_labels_only() const { return false; }
  TORCHEXT_INLINE void load_tile(auto&, const auto&) const {}
  TORCHEXT_INLINE void finish_row(auto&, auto&, const auto&) const {}
};

// What sum_without_label may pass to its formula in place of the label's value.
template <class Ref>
inline constexpr float kNeutralValue =
    std::is_same_v<Ref, InputRef> ? -Limits<float>::infinity() : 0;

template <class AccessorOrTile>
using ValueTypeOf = typename AccessorOrTile::ValueType;
template <class Op, class Vector>
using RowOf = typename Op::template Row<Vector>;
template <class Op, class Vector>
using StateOf = typename Op::template State<Vector>;
template <class Op, class Vector>
using MapSumsOf = Array<Vector, Op::kMapSumCount>;

template <class Op>
inline constexpr bool kHasReducePass = !std::is_empty_v<StateOf<Op, float>>;

// Represents a backend's accessor or tile in the concepts below.
struct BackendArchetype {
  using ValueType = float;
};

template <class Op>
concept ReducesTiles = requires(const Op op, BackendArchetype tile, RowOf<Op, float> row) {
  { op.reduce_tile(tile, row) } -> std::same_as<StateOf<Op, float>>;
};

template <class Op>
concept RescalesStates = requires(const Op op, RowOf<Op, float> row, StateOf<Op, float> state) {
  op.rescale_state(row, state, state);
};

template <class Op>
concept MapsTiles =
    requires(const Op op, BackendArchetype tile, RowOf<Op, float> row) { op.map_tile(tile, row); };

template <class Op>
concept MapsCachedTiles = requires(const Op op, BackendArchetype tile, RowOf<Op, float> row,
                                   StateOf<Op, float> state) { op.map_tile(tile, row, state); };

template <class Op>
concept StoresMapSums =
    requires(const Op op, BackendArchetype accessor, RowOf<Op, float> row,
             MapSumsOf<Op, float> sums) { op.store_map_sums(accessor, row, sums); };

// Each flag requires its hooks, and get_tile_operands() lists `input` first.
template <class Op>
concept RowOp =
    std::derived_from<Op, RowOpBase> &&
    requires(const Op op, BackendArchetype accessor) {
      { op.load_row_values(accessor) } -> std::same_as<RowOf<Op, float>>;
    } && kOperandIndex<Op, InputRef> == 0 && (!kHasReducePass<Op> || ReducesTiles<Op>) &&
    (Op::kMaxCount == 0 || RescalesStates<Op>) &&
    Op::kHasMapPass == (Op::kCachesExp ? MapsCachedTiles<Op> : MapsTiles<Op>) &&
    (Op::kMapSumCount == 0 || StoresMapSums<Op>);

template <class Op, class Tile, class Row, class State>
TORCHEXT_INLINE auto call_map_tile(const Op& op, Tile& tile, const Row& row, const State& state) {
  if constexpr (Op::kCachesExp) {
    return op.map_tile(tile, row, state);
  } else {
    return op.map_tile(tile, row);
  }
}

}  // namespace torchext
