// The driver of both samplers: it divides rows among threads, and owns each thread's workspace.
#pragma once

#include "cpu/sampling/allowed_logits.h"
#include "cpu/sampling/cdf.h"
#include "cpu/sampling/row_loader.h"
#include "cpu/sampling/segmented_row.h"
#include "math/sampling/params.h"
#include "math/sampling/sampler.h"

namespace torchext {

template <class ComputeType>
struct SamplerWorkspace {
  SamplerWorkspace(BumpAllocator& allocator, const SamplingParams& params, bool needs_copy,
                   bool needs_allowed_logits)
      : cdf(allocator, params.class_count, params.sample_count),
        tree{allocator.allocate<double>(
                 SegmentTree::get_node_count(get_segment_count(params.class_count)) +
                 Vec<ComputeType>::kLaneCount),
             get_segment_count(params.class_count)},
        segment_maxima(allocator.allocate<ComputeType>(tree.leaf_count)),
        segment_sums(allocator.allocate<ComputeType>(tree.leaf_count)),
        loader(allocator, params, needs_copy),
        allowed(allocator, needs_allowed_logits ? params.class_count : 0) {}

  Cdf cdf;
  SegmentTree tree;
  ComputeType *segment_maxima, *segment_sums;  // For logits.
  RowLoader<ComputeType> loader;
  AllowedLogits<ComputeType> allowed;
};

// Calls Sampler<S, T>(params, workspace, is_split).sample_row(row, values) for every row. `values`
// are of type T and in place, unless the row is strided or the sampler overwrites it.
template <template <class, class> class Sampler, class Params>
void sample_rows(const Params& params, bool overwrites_rows, bool needs_allowed_logits = false) {
  const bool needs_copy = overwrites_rows || params.input.class_stride != 1;
  const int64_t row_cost = params.class_count + kSampleCost * (params.sample_count + 1);
  const bool is_split = should_split_rows(params.get_row_count(), row_cost);
  const auto run = [&]<class ComputeType, class StorageType>(ComputeType, StorageType) {
    parallel_for(params.get_row_count(), is_split ? 0 : row_cost, [&](int64_t begin, int64_t end) {
      const WorkspaceScope workspace_scope;
      auto workspace = make_workspace<SamplerWorkspace<ComputeType>>(
          WorkspaceKind::kRow, params, needs_copy, needs_allowed_logits);
      Sampler<ComputeType, StorageType> sampler(params, workspace, is_split);
      for (int64_t row_index = begin; row_index < end; ++row_index) {
        const RowCoordinates row = params.unravel_row_index(row_index);
        sampler.sample_row(row, workspace.loader.template load<StorageType>(row));
      }
    });
  };
  if (params.compute_dtype == Dtype::kFloat64) return run(double{}, double{});
  if (needs_copy || params.input.dtype == Dtype::kFloat32) return run(float{}, float{});
  params.input.dtype == Dtype::kFloat16 ? run(float{}, Half{}) : run(float{}, BFloat16{});
}

}  // namespace torchext
