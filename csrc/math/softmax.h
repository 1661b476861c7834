// softmax, log_softmax and softmin.
#pragma once

#include "math/common/online_softmax.h"
#include "math/common/softcap.h"

namespace torchext {

struct SoftmaxBaseParams : RowOpBase {
  static constexpr bool kHasMapPass = true, kHasTypedKernels = true;

  bool is_softmin = false;
  ClassMask class_mask;
  Softcap softcap;
};

template <class Vector>
struct SoftmaxRow {
  TemperatureScale<Vector> scale;
  Vector threshold, input_factor, row_max;
  Vector normalizer;  // 1 / sum_exp, or log(sum_exp) in Softmax<true>.
};

// What precedes the softmax itself.
struct SoftmaxInputParams : SoftmaxBaseParams {
  ThresholdMask threshold;
  PerClassInput<struct BiasTag> bias;

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE SoftmaxRow<Vector> load_softmax_row(Accessor& accessor) const {
    const Vector temperature = accessor.load_temperature(), one(1);
    SoftmaxRow<Vector> row;
    row.threshold = accessor.load(threshold.value);
    row.input_factor = row.row_max = row.normalizer = one;
    row.scale = TemperatureScale<Vector>::make(temperature);
    if (bias.is_present()) [[unlikely]] {
      // x / T + bias is (x * t / T + bias * t) / t. With t = min(T, 1), no product can overflow.
      row.input_factor = minimum(row.scale.inverse_temperature, one);
      row.scale = TemperatureScale<Vector>::make(minimum(temperature, one));
    }
    return row;
  }

  // kLog omits the options that log_softmax lacks.
  template <bool kLog = false, class Tile, class Vector>
  TORCHEXT_INLINE void load_logits(Tile& tile, const SoftmaxRow<Vector>& row) const {
    tile.load(input);
    if constexpr (!kLog) {
      if (is_softmin) tile.set(input, [](Vector x) { return -x; }, input);
      threshold.apply_threshold(tile, input, row.threshold);
    }
    if (softcap.is_enabled()) [[unlikely]]
      softcap.apply_to_tile(tile, input);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void apply_bias_and_mask(Tile& tile, const SoftmaxRow<Vector>& row) const {
    if (bias.is_present()) [[unlikely]] {
      tile.load(bias);
      const Vector bias_factor = Vector(1) / row.scale.inverse_temperature;
      const auto add_bias = [&](Vector x, Vector b) {
        return fma(x, row.input_factor, b * bias_factor);
      };
      tile.set(input, add_bias, input, bias);
    }
    class_mask.masked_fill(tile, input, -infinity<Vector>());
  }
};

struct SoftmaxParams : SoftmaxInputParams {
  PerClassOutput<struct OutputTag> output;
};

template <bool kLog>
struct Softmax : SoftmaxParams {
  static constexpr int kMaxCount = 1;
  static constexpr bool kCachesExp = !kLog;

  template <class Vector>
  using Row = SoftmaxRow<Vector>;

  template <class Vector>
  using State = SoftmaxStatistics<Vector>;

  TORCHEXT_INLINE auto get_tile_operands() const {
    return list_operands(input, output, class_mask.mask, class_mask.lengths,
                         threshold.tie_end_index, bias);
  }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    visit(is_softmin, false);
    visit(threshold.is_enabled, false);
    visit(softcap.cap, 0);
    visit(bias, nullptr);
    class_mask.visit_default_options(visit);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return load_softmax_row(accessor);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_tile(Tile& tile, const Row<Vector>& row) const {
    load_logits<kLog>(tile, row);
    apply_bias_and_mask(tile, row);
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>& row) const {
    const Vector tile_max = compute_tile_max(tile, input);
    if constexpr (kCachesExp) {
      return {tile_max, cache_and_sum_exp(tile, output, input, row.scale, tile_max)};
    } else {
      return {tile_max, compute_sum_exp(tile, input, row.scale, tile_max)};
    }
  }

  template <class Vector>
  TORCHEXT_INLINE void rescale_state(const Row<Vector>& row, State<Vector>& state,
                                     const State<Vector>& merged) const {
    state.sum_exp = state.sum_exp * row.scale.exp(state.row_max - merged.row_max);
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor&, Row<Vector>& row, const State<Vector>& state) const {
    const auto [row_max, sum_exp] = SoftmaxStatistics<Vector>::make(state.row_max, state.sum_exp);
    row.row_max = row_max;
    row.normalizer = kLog ? log(sum_exp) : Vector(1) / sum_exp;
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row,
                                const State<Vector>& tile_state) const {
    normalize_cached_exp(tile, output, row.scale, tile_state.row_max, row.row_max, row.normalizer);
    store_output(tile, row, Vector(0));
  }

  // For kLog, which caches nothing.
  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row) const {
    const auto compute_log_prob = [&](Vector x) {
      return fma(x - row.row_max, row.scale.inverse_temperature, -row.normalizer);
    };
    tile.set(output, compute_log_prob, input);
    store_output(tile, row, -infinity<Vector>());
  }

  // A masked class has probability 0 even in a NaN row, which a fully masked row is.
  template <class Tile, class Vector>
  TORCHEXT_INLINE void store_output(Tile& tile, const Row<Vector>& row, Vector masked_value) const {
    if (any(row.normalizer != row.normalizer)) class_mask.masked_fill(tile, output, masked_value);
    tile.store(output);
  }
};

// `input` is the forward pass's output y.
struct SoftmaxBackwardParams : SoftmaxBaseParams {
  PerClassInput<struct GradOutputTag> grad_output;
  PerClassInput<struct LogitsTag> logits;  // The forward pass's input, for `softcap`.
  PerClassOutput<struct GradInputTag> grad_input;
  PerClassOutput<struct GradBiasTag> grad_bias;  // Before its sum over broadcast dimensions.
};

// grad_bias is as follows, and grad_input is that times the softcap's derivative, divided by T:
//   softmax      y * (g - sum(g * y))
//   log_softmax  g - exp(y) * sum(g)
template <bool kLog>
struct SoftmaxBackward : SoftmaxBackwardParams {
  template <class Vector>
  struct Row {
    TemperatureScale<Vector> scale;
    Vector grad_sum;
  };

  template <class Vector>
  struct State {
    Vector grad_sum;
  };

  TORCHEXT_INLINE auto get_tile_operands() const {
    if constexpr (kLog) {
      return list_operands(input, grad_input, grad_output, logits, grad_bias, class_mask.mask,
                           class_mask.lengths);
    } else {
      return list_operands(input, grad_input, grad_output, logits, grad_bias);
    }
  }

  TORCHEXT_INLINE void visit_default_options(auto visit) {
    visit(softcap.cap, 0);
    visit(logits, nullptr);
    visit(grad_bias, nullptr);
    if constexpr (kLog) class_mask.visit_default_options(visit);
  }

  template <class Accessor, class Vector = ValueTypeOf<Accessor>>
  TORCHEXT_INLINE Row<Vector> load_row_values(Accessor& accessor) const {
    return {load_scale(accessor)};
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void load_tile(Tile& tile, const Row<Vector>&) const {
    tile.load(input);
    tile.load(grad_output);
    if constexpr (kLog) class_mask.masked_fill(tile, grad_output, Vector(0));
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE State<Vector> reduce_tile(Tile& tile, const Row<Vector>&) const {
    if constexpr (kLog) {
      return {tile.sum([](Vector g) { return g; }, grad_output)};
    } else {
      return {
          tile.sum([](Vector y, Vector g) { return multiply_or_zero(y, g); }, input, grad_output)};
    }
  }

  template <class Accessor, class Vector>
  TORCHEXT_INLINE void finish_row(Accessor&, Row<Vector>& row, const State<Vector>& state) const {
    row.grad_sum = state.grad_sum;
  }

  template <class Tile, class Vector>
  TORCHEXT_INLINE void map_tile(Tile& tile, const Row<Vector>& row) const {
    if (grad_bias.is_present()) [[unlikely]] {
      set_grad(tile, grad_bias, row.grad_sum, Vector(1));
      tile.store(grad_bias);
    }
    set_grad(tile, grad_input, row.grad_sum,
             is_softmin ? -row.scale.inverse_temperature : row.scale.inverse_temperature);
    if (softcap.is_enabled()) [[unlikely]] {
      softcap.load_capped(tile, logits);
      softcap.apply_backward(tile, grad_input, logits);
    }
    tile.store(grad_input);
  }

  template <class Tile, class Grad, class Vector>
  TORCHEXT_INLINE void set_grad(Tile& tile, const Grad& grad, Vector grad_sum,
                                Vector grad_scale) const {
    const auto compute_grad = [&](Vector y, Vector g) {
      return (kLog ? fma(exp2(y * Vector(kLog2E)), -grad_sum, g)
                   : multiply_or_zero(y, g - grad_sum)) *
             grad_scale;
    };
    tile.set(grad, compute_grad, input, grad_output);
    if constexpr (kLog) {
      if (any(!(abs(grad_sum) < infinity<Vector>()))) class_mask.masked_fill(tile, grad, Vector(0));
    }
  }
};

}  // namespace torchext
