// A minimal functor, which docs/architecture.md quotes: log(sum(exp(x / T))) of each row.
#pragma once

#include "math/common/online_softmax.h"

namespace torchext {

struct LogSumExp : RowOpBase {
  static constexpr int kMaxCount = 1;

  PerRowRef output;

  template <class Vector>
  struct Row {
    TemperatureScale<Vector> scale;
  };

  template <class Vector>
  struct State {
    Vector row_max, sum_exp;
  };

  TORCHEXT_INLINE auto get_tile_operands() const { return list_operands(input); }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_scale(accessor)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    tile.load(input);
    const Vector tile_max = compute_tile_max(tile, input);
    return {tile_max, tile.sum([&](Vector x) { return row.scale.exp(x - tile_max); }, input)};
  }

  template <class Vector>
  TORCHEXT_INLINE void rescale_state(const Row<Vector>& row, State<Vector>& state,
                                     const State<Vector>& merged) const {
    state.sum_exp = state.sum_exp * row.scale.exp(state.row_max - merged.row_max);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>& row,
                                  const State<Vector>& state) const {
    accessor.store(output, compute_logsumexp(row.scale, state.row_max, log(state.sum_exp)));
  }
};

}  // namespace torchext
