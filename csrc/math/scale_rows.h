// Multiplies a gradient that was computed ahead of its grad_output by that grad_output.
#pragma once

#include "core/row_op.h"

namespace torchext {

// output = input * scale, where a 0 on either side gives 0 even if the other side is not finite.
struct ScaleRows : RowOpBase {
  static constexpr bool kHasMapPass = true;

  TensorRef scale;  // For each row.
  PerClassOutput<struct OutputTag> output;

  template <class Vector>
  struct Row {
    Vector scale;
  };

  TORCHEXT_INLINE auto get_tile_operands() const { return list_operands(input, output); }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {accessor.load(scale)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row) const {
    tile.load(input);
    tile.set(output, [&](Vector x) { return multiply_nonzero(row.scale, x); }, input);
    tile.store(output);
  }
};

}  // namespace torchext
