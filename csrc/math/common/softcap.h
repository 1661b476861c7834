// cap * tanh(x / cap), except that a logit of -inf stays -inf.
#pragma once

#include "core/row_op.h"

namespace torchext {

struct Softcap {
  double cap = 0;  // 0 disables it.
  double inverse_cap = 0;

  static Softcap make(double cap) { return {cap, cap == 0 ? 0 : 1 / cap}; }

  TORCHEXT_INLINE bool is_enabled() const { return cap != 0; }

  template <class Vector>
  TORCHEXT_INLINE Vector apply(Vector x) const {
    return is_enabled() ? apply_softcap(x, Vector(cap), Vector(inverse_cap)) : x;
  }

  template <class Tile, class Logits>
  TORCHEXT_INLINE void load_capped(Tile& tile, const Logits& logits) const {
    tile.load(logits);
    apply_to_tile(tile, logits);
  }

  template <class Tile, class Logits, class Vector = ValueTypeOf<Tile>>
  TORCHEXT_INLINE void apply_to_tile(Tile& tile, const Logits& logits) const {
    if (!is_enabled()) return;
    const auto cap_logit = [c = Vector(cap), i = Vector(inverse_cap)](Vector x) {
      return apply_softcap(x, c, i);
    };
    tile.set(logits, cap_logit, logits);
  }

  // From the gradient of the capped logits to that of the stored ones.
  template <class Tile, class Grad, class Logits, class Vector = ValueTypeOf<Tile>>
  TORCHEXT_INLINE void apply_backward(Tile& tile, const Grad& grad, const Logits& capped) const {
    if (!is_enabled()) return;
    const auto multiply_by_derivative = [i = Vector(inverse_cap)](Vector g, Vector z) {
      const Vector t = z * i;
      return multiply_or_zero(g, clamp_min(fma(-t, t, Vector(1)), Vector(0)));
    };
    tile.set(grad, multiply_by_derivative, grad, capped);
  }

 private:
  template <class Vector>
  TORCHEXT_INLINE static Vector apply_softcap(Vector x, Vector cap, Vector inverse_cap) {
    return select(x > -infinity<Vector>(), cap * tanh(x * inverse_cap), x);
  }
};

}  // namespace torchext
