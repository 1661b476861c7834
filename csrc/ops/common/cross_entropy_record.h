// The arguments that every cross-entropy operator takes.
#pragma once

#include "math/cross_entropy.h"
#include "ops/common/registration.h"
#include "ops/common/targets.h"

namespace torchext {

// CrossEntropyParams in torchext/_ops/cross_entropy_operators.py.
struct CrossEntropyRecord {
  TensorField target;
  OptionalTensorField temperature_tensor, weight, row_mask, row_weight;
  bool return_statistics;
  int64_t dim, ignore_index, reduction;
  double temperature, label_smoothing, softcap, z_loss;

  auto tie_fields() const {
    return std::tie(target, temperature_tensor, weight, row_mask, row_weight, return_statistics,
                    dim, ignore_index, reduction, temperature, label_smoothing, softcap, z_loss);
  }

  void bind(OpContext& context, CrossEntropyParams& params) const {
    context.bind_per_row_float(params.temperature, temperature_tensor, "temperature", temperature);
    bind_targets(context, params, params.targets, target, weight, row_mask, ignore_index,
                 label_smoothing);
    context.bind_per_row_float(params.row_weight, row_weight, "row_weight", 1);
    params.softcap = Softcap::make(softcap);
    params.z_loss = z_loss;
  }
};

}  // namespace torchext
