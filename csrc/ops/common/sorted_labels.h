// Binds SortedLabels, for a functor that calls add_at_labels.
#pragma once

#include "core/sorted_labels.h"
#include "ops/common/op_context.h"

namespace torchext {

inline void bind_sorted_labels(OpContext& context, const RowParams& params,
                               SortedLabels& sorted_labels, const TensorArg& labels) {
  sorted_labels.is_enabled = should_sort_labels(params.label_count, params.class_count);
  if (!sorted_labels.is_enabled) return;
  const auto [values, indices] = sort_as_int64(labels, context.get_class_dim());
  context.bind_per_label(sorted_labels.values, TensorArg(values, labels.name), params.label_count);
  context.bind_per_label(sorted_labels.indices, TensorArg(indices, labels.name),
                         params.label_count);
  context.retain(values);
  context.retain(indices);
}

}  // namespace torchext
