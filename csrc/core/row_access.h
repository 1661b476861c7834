// What a functor's hooks can do with the accessor and the tile that a backend passes to them.
#pragma once

#include <concepts>

#include "core/array.h"
#include "core/row_params.h"
#include "core/sorted_labels.h"

namespace torchext {

template <class AccessorOrTile>
using ValueTypeOf = typename AccessorOrTile::ValueType;

// What sum_without_label may pass to its formula in place of the label's value.
template <class Ref>
inline constexpr float kNeutralValue =
    std::is_same_v<Ref, InputRef> ? -Limits<float>::infinity() : 0;

// Stands for a function that returns a Result.
template <class Result>
struct FormulaArchetype {
  TORCHEXT_INLINE Result operator()(const auto&...) const { return {}; }
};

// It reaches the operands that have one value for each row, or for each label.
template <class Accessor, class Vector = ValueTypeOf<Accessor>>
concept IsRowAccessor = requires(Accessor accessor, PerRowRef ref, InputRef operand, Vector value,
                                 FormulaArchetype<Vector> f) {
  // An absent ref loads its constant, and ignores a store.
  { accessor.load(ref) } -> std::same_as<Vector>;
  accessor.store(ref, value);
  { accessor.load_temperature() } -> std::same_as<Vector>;
  // It is 0 if ignore_index or row_mask excludes the row, and otherwise 1.
  { accessor.is_valid_row() } -> std::same_as<Vector>;
  // If it is true, no label of a row is ignored. A backend that does not know returns false.
  { accessor.has_only_valid_labels() } -> std::same_as<bool>;
  // It loads a per-class operand at the row's label, or gives 0 without one.
  { accessor.load_at_label(operand) } -> std::same_as<Vector>;
  // They call f with an accessor for each of the row's labels, possibly twice. Its lanes may be
  // several labels of one row, so f must pass each per-row value that it captures through that
  // accessor's align_row.
  { accessor.align_row(value) } -> std::same_as<Vector>;
  accessor.for_each_label(f);
  { accessor.sum_over_labels(f) } -> std::same_as<Vector>;
};

// It has some of the row's classes of each operand in get_tile_operands(). A formula `f` takes one
// value of each operand that follows it. It should capture `row` by reference, since GCC copies a
// large closure through memory.
template <class Tile, class Output, class Vector = ValueTypeOf<Tile>>
concept IsRowTile = requires(Tile tile, InputRef input, Output output, Vector value,
                             FormulaArchetype<Vector> f, FormulaArchetype<Array<Vector, 2>> pair,
                             TensorRef amounts, SortedLabels sorted_labels) {
  tile.load(input);
  // An absent output ignores a store.
  tile.store(output);
  // They change only the tile, so they may overwrite an input too.
  tile.set(output, f, input);
  tile.set_pair(output, input, pair, input);
  { tile.set_and_sum(output, f, input) } -> std::same_as<Vector>;
  { tile.max(input) } -> std::same_as<Vector>;
  // `value` is the tile's maximum. See kHasArgmax.
  { tile.find_negated_argmax(input, value) } -> std::same_as<Vector>;
  // A formula may return an Array, for several sums in one pass.
  { tile.sum(f, input) } -> std::same_as<Vector>;
  { tile.sum(pair, input) } -> std::same_as<Array<Vector, 2>>;
  // f(kNeutralValue) must be 0. See separates_label.
  { tile.sum_without_label(f, input) } -> std::same_as<Vector>;
  // It adds the two values in this order.
  tile.add_at_label(output, value, value);
  // It adds `value` times each label's amount.
  tile.add_at_labels(output, amounts, value, sorted_labels);
};

}  // namespace torchext
