// The "mean" and "sum" reductions of per-row losses, and the base of every loss's parameters.
#pragma once

#include <array>

#include "core/row_op.h"

namespace torchext {

enum class Reduction { kNone, kMean, kSum };

// The per-row values that a forward pass saves for the backward pass, followed by nulls.
using StatisticList = std::array<PerRowRef*, 8>;

// A per-row term of the sum with this index in LossSums. A backend may add up adjacent rows' terms
// instead of storing each.
template <int kIndex>
struct LossTermRef : PerRowRef {};

// ops/common/loss.h binds all of these.
struct LossParams : RowOpBase {
  Reduction reduction = Reduction::kNone;
  // The forward pass stores these. A mean is sum(row_loss) / sum(divisor_term).
  LossTermRef<0> row_loss;
  LossTermRef<1> divisor_term;
  // A mean adds sum(z_loss_term) / sum(z_loss_weight), if the loss has them.
  LossTermRef<2> z_loss_term;
  LossTermRef<3> z_loss_weight;
  // The backward pass loads these. The reciprocals of the two divisors are 1 except for a mean.
  TensorRef grad_output;
  PerRowRef inverse_total_weight{{.float_constant = 1}};
  PerRowRef inverse_z_loss_weight{{.float_constant = 1}};

  // A loss that saves statistics hides this.
  StatisticList get_statistics() { return {}; }

  // The gradient with respect to row_loss.
  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Vector load_grad_row_loss(const Accessor& accessor) const {
    return multiply_or_zero(accessor.load(inverse_total_weight), accessor.load(grad_output));
  }
};

template <class Vector>
struct LossSums {
  Vector row_loss, divisor_term, z_loss_term, z_loss_weight;
};

template <class Vector>
struct ReducedLoss {
  Vector loss, inverse_total_weight, inverse_z_loss_weight;

  // A mean of zero rows is 0.
  TORCHEXT_INLINE static ReducedLoss make(Reduction reduction, const LossSums<Vector>& sums) {
    const auto divide = [&](Vector sum, Vector divisor) {
      return reduction == Reduction::kMean ? select(divisor != Vector(0), sum / divisor, Vector(0))
                                           : sum;
    };
    return {divide(sums.row_loss, sums.divisor_term) + divide(sums.z_loss_term, sums.z_loss_weight),
            divide(Vector(1), sums.divisor_term), divide(Vector(1), sums.z_loss_weight)};
  }
};

// Has one row, whose classes are the rows of a loss. `input` is their row_loss.
struct LossReduction : RowOpBase {
  static constexpr bool kVectorizable = false;

  Reduction reduction;
  PerClassInput<struct DivisorTermTag> divisor_term;
  PerClassInput<struct ZLossTermTag> z_loss_term;
  PerClassInput<struct ZLossWeightTag> z_loss_weight;
  PerRowRef loss, inverse_total_weight, inverse_z_loss_weight;

  template <class Vector>
  using State = LossSums<Vector>;

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, divisor_term, z_loss_term, z_loss_weight);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor&) const {
    return {};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>&) const {
    const auto sum = [&](const auto& operand) {
      if (!operand.is_present()) return Vector(0);
      tile.load(operand);
      return tile.sum([](Vector x) { return x; }, operand);
    };
    return {sum(input), sum(divisor_term), sum(z_loss_term), sum(z_loss_weight)};
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor& accessor, Row<Vector>&,
                                  const State<Vector>& sums) const {
    const auto reduced = ReducedLoss<Vector>::make(reduction, sums);
    accessor.store(loss, reduced.loss);
    accessor.store(inverse_total_weight, reduced.inverse_total_weight);
    accessor.store(inverse_z_loss_weight, reduced.inverse_z_loss_weight);
  }
};

// The reduction that follows a forward pass. A backend that fuses it into that pass sets is_done.
struct PendingReduction {
  LossReduction op;
  uint64_t* counter;  // Uninitialized device memory.
  bool is_done = false;
};

}  // namespace torchext
