// Sampling from logits on a CPU.
#include "cpu/candidate_sort.h"
#include "cpu/sampling/allowed_logits.h"
#include "cpu/sampling/filtered_row.h"
#include "cpu/sampling/short_row_sampler.h"

namespace torchext {
namespace {

template <class ComputeType, class StorageType>
class LogitSampler {
 public:
  LogitSampler(const LogitSamplingParams& params, SamplerWorkspace<ComputeType>& workspace,
               bool is_split)
      : params_(params),
        cdf_(workspace.cdf),
        filtered_(params, workspace, is_split),
        is_split_(is_split) {}

  // With `allowed`, `values` are its logits.
  void sample_row(const RowCoordinates& row, const StorageType* values,
                  const AllowedLogits<ComputeType>* allowed = nullptr) {
    const int64_t sample_count = params_.sample_count;
    const bool uses_cdf =
        sample_count > 0 && Cdf::should_use_cdf(params_.class_count, sample_count);
    if (!filtered_.load(row, values, allowed ? allowed->get_size() : params_.class_count, uses_cdf))
      return params_.template store_invalid_row<ComputeType>(row);
    const auto get_class_index = [=](int64_t index) {
      return allowed ? allowed->get_class_index(index) : index;
    };
    const auto [value, tie_end_index] = filtered_.get_threshold();
    params_.store_threshold(row, Threshold<ComputeType>{value, get_class_index(tie_end_index)});

    const auto store_sample = [&](int64_t sample_index, int64_t index) {
      params_.store_sample(row, sample_index, get_class_index(index));
      return true;
    };
    const int64_t top_k = filtered_.get_filters().top_k;
    if (top_k == 1 && sample_count > 0) {
      params_.make_stream(row);  // It checks the row's offset.
      const int64_t argmax = get_class_index(tie_end_index - 1);
      for (int64_t i = 0; i < sample_count; ++i) params_.store_sample(row, i, argmax);
    } else if (top_k > 0 && sample_count >= kMinListedSampleCount &&
               Cdf::should_use_cdf(top_k, sample_count)) {
      sample_from_list(row, top_k, get_class_index);
    } else if (uses_cdf) {
      filtered_.build_cdf(cdf_);
      cdf_.sample(sample_count, params_.make_stream(row), is_split_, store_sample);
    } else if (sample_count > 0) {
      sample_from_tree(filtered_.build_tree(), filtered_.get_logits(), filtered_.get_weights(),
                       params_.make_stream(row), 0, sample_count, store_sample);
    }
    if (params_.support_size > 0) store_support(row, get_class_index);
  }

 private:
  struct ClassList {
    ClassList(BumpAllocator& allocator, int64_t capacity, int64_t sample_count)
        : cdf(allocator, capacity, sample_count),
          weights(allocator.allocate<ComputeType>(capacity)),
          indices(allocator.allocate<int64_t>(capacity)) {}

    Cdf cdf;
    ComputeType* weights;
    int64_t* indices;
  };

  // Many samples come from a list of the classes that top-k kept. This and store_support take over
  // the workspace of the filters.
  void sample_from_list(const RowCoordinates& row, int64_t capacity, auto get_class_index) const {
    using Vector = Vec<ComputeType>;
    auto list = make_workspace<ClassList>(WorkspaceKind::kTile, capacity, params_.sample_count);
    int64_t count = 0;
    filtered_.for_each_supported_class([&](ComputeType logit, int64_t index) {
      if (count < capacity)
        list.weights[count] = logit, list.indices[count++] = get_class_index(index);
    });
    (-infinity<Vector>()).store(list.weights + count);
    const ExpWeights<Vector> get_weights = filtered_.get_weights().exp_weights;
    for (int64_t i = 0; i < count; i += Vector::kLaneCount)
      get_weights(Vector::load(list.weights + i)).store(list.weights + i);
    list.cdf.set_class_count(count);
    list.cdf.build([&](int64_t i) { return list.weights[i]; });
    list.cdf.sample(params_.sample_count, params_.make_stream(row), is_split_,
                    [&](int64_t sample_index, int64_t i) {
                      params_.store_sample(row, sample_index, list.indices[i]);
                    });
  }

  void store_support(const RowCoordinates& row, auto get_class_index) const {
    const int64_t capacity = std::min(params_.support_size, params_.class_count);
    const auto sorter =
        make_workspace<CandidateSorter<ComputeType>>(WorkspaceKind::kTile, capacity);
    int64_t count = 0;
    filtered_.for_each_supported_class([&](ComputeType logit, int64_t index) {
      if (count < capacity) sorter.get_candidates()[count++] = {logit, index};
    });
    const Candidate<ComputeType>* sorted = sorter.sort(count, count);
    for (int64_t rank = 0; rank < params_.support_size; ++rank)
      params_.store_support(row, rank, rank < count ? get_class_index(sorted[rank].index) : -1);
  }

  const LogitSamplingParams& params_;
  Cdf cdf_;
  FilteredRow<ComputeType, StorageType> filtered_;
  bool is_split_;
};

// For a call with softcap or a bitmask.
template <class ComputeType, class StorageType>
class AllowedLogitSampler {
 public:
  AllowedLogitSampler(const LogitSamplingParams& params, SamplerWorkspace<ComputeType>& workspace,
                      bool is_split)
      : params_(params),
        allowed_(workspace.allowed),
        sampler_(params, workspace, is_split),
        is_split_(is_split) {}

  void sample_row(const RowCoordinates& row, const StorageType* values) {
    allowed_.load(params_.cap_and_mask, row, values, is_split_);
    sampler_.sample_row(row, allowed_.get_logits(), &allowed_);
  }

 private:
  const LogitSamplingParams& params_;
  AllowedLogits<ComputeType>& allowed_;
  LogitSampler<ComputeType, ComputeType> sampler_;
  bool is_split_;
};

// Samples a request's positions up to its first rejection.
template <class ComputeType, class StorageType>
class DraftVerifier {
  using Vector = Vec<ComputeType>;

 public:
  DraftVerifier(const LogitSamplingParams& params, SamplerWorkspace<ComputeType>& workspace,
                bool is_split)
      : params_(params), loader_(workspace.loader), filtered_(params, workspace, is_split) {}

  void sample_row(const RowCoordinates& request, const StorageType* values) {
    for (int64_t position = 0; position <= params_.draft.length; ++position) {
      const RowCoordinates row = Draft::get_row(request, position);
      if (position > 0) values = loader_.template replace<StorageType>(row);
      const bool is_valid = filtered_.load(row, values, params_.class_count, false);
      const int64_t token = is_valid ? sample_token(row) : params_.invalid_index;
      params_.store_sample(row, 0, token);
      if (!is_valid || token != params_.draft.load_class_index(row)) break;
    }
    params_.truncate_at_rejection(request);
  }

 private:
  int64_t sample_token(const RowCoordinates& row) const {
    const auto& logits = filtered_.get_logits();
    const ThresholdedExpWeights<Vector> weights = filtered_.get_weights();
    const SegmentTree& tree = filtered_.build_tree();
    const RandomStream random = params_.make_stream(row);
    const DraftToken token = params_.draft.load_token(row, params_.class_count);
    if (!token.has_prob())
      return logits.search_segment(tree.find_leaf(random.get_uniform(0)), weights);

    const double total = tree.get_total();
    const ComputeType weight = weights(Vector(logits[token.class_index]), token.class_index).v[0];
    if (token.is_accepted(weight, total, random)) return token.class_index;

    // Returns f(the segment's residual weights).
    const auto with_residual = [&](int64_t segment, auto f) {
      const TensorRef& probs = params_.draft.probs;
      const int64_t first = segment * kSegmentSize;
      const int size = std::min<int64_t>(kSegmentSize, params_.class_count - first);
      alignas(kVectorBytes) ComputeType draft_probs[kSegmentSize + Vector::kLaneCount];
      Vector(0).store(draft_probs + size);
      gather(probs, {probs.get_offset(row, first), probs.class_stride, size}, draft_probs);
      return f([&, weights, scale = Vector(total * token.prob_scale)](Vector x, int64_t i) {
        return compute_residual(weights(x, i), scale, Vector::load(draft_probs + (i - first)));
      });
    };
    filtered_.rebuild_tree([&](int64_t segment) {
      return with_residual(segment,
                           [&](auto residual) { return logits.sum_segment(segment, residual); });
    });
    const SearchResult leaf = tree.find_leaf(random.get_uniform(0));
    return with_residual(leaf.index,
                         [&](auto residual) { return logits.search_segment(leaf, residual); });
  }

  const LogitSamplingParams& params_;
  RowLoader<ComputeType>& loader_;
  FilteredRow<ComputeType, StorageType> filtered_;
};

// Lane i is set if bit i is.
template <class ComputeType>
TORCHEXT_INLINE auto make_lane_mask(uint32_t bits) {
  using Vector = Vec<ComputeType>;
  using Integer = typename Vector::Integer;
  const auto lane_bits = []<int... I>(std::integer_sequence<int, I...>) {
    return typename Vector::Bits{1 << I...};
  }(std::make_integer_sequence<int, Vector::kLaneCount>{});
  // Each bit goes into the mantissa of 1, since only floating comparisons give a Mask.
  return Vector::from_bits((lane_bits & Integer(bits)) | Vector(1).bits()) != Vector(1);
}

// Of up to kSegmentSize classes, from `first` on.
template <class ComputeType>
void store_capped_and_masked(const CapAndMaskParams& params, const RowCoordinates& row,
                             int64_t first) {
  using Vector = Vec<ComputeType>;
  const CapAndMask cap_and_mask = params.cap_and_mask;
  const BitmaskRow bitmask(cap_and_mask, row);
  const int size = std::min<int64_t>(kSegmentSize, params.class_count - first);
  const auto get_span = [&](const TensorRef& ref) {
    return StridedSpan{ref.get_offset(row, first), ref.class_stride, size};
  };
  alignas(kVectorBytes) ComputeType logits[kSegmentSize + Vector::kLaneCount];
  Vector(0).store(logits + size);
  gather(params.input, get_span(params.input), logits);
  for (int i = 0; i < size; i += Vector::kLaneCount) {
    const auto is_allowed = make_lane_mask<ComputeType>(bitmask.load_bits(first + i));
    cap_and_mask.apply(Vector::load(logits + i), is_allowed).store(logits + i);
  }
  scatter(params.output, get_span(params.output), logits);
}

}  // namespace

void launch_sampler(const LogitSamplingParams& params, DeviceContext&) {
  const bool is_short = params.class_count <= kMaxShortSamplerClassCount;
  const int64_t short_row_cost = kSampleCost * (params.sample_count + 1);
  if (params.draft.is_enabled()) {
    if (!is_short) return sample_rows<DraftVerifier>(params, false);
    return for_each_short_rows(params, short_row_cost,
                               [&](auto& requests) { verify_short_rows(params, requests); });
  }
  if (is_short_argmax(params)) {
    return for_each_short_rows(params, params.class_count + params.sample_count,
                               [&](auto& rows) { sample_argmax(params, rows); });
  }
  if (is_short) {
    return for_each_short_rows(params, short_row_cost, [&](auto& rows) {
      ShortRowSampler(params, rows).sample_rows(rows.get_lanes());
    });
  }
  if (params.cap_and_mask.is_enabled())
    return sample_rows<AllowedLogitSampler>(params, false, true);
  sample_rows<LogitSampler>(params, false);
}

void launch_cap_and_mask(const CapAndMaskParams& params, DeviceContext&) {
  const int64_t segment_count = get_segment_count(params.class_count);
  const int64_t cost = std::clamp<int64_t>(params.class_count, 1, kSegmentSize);
  dispatch_compute_dtype(params, [&]<class ComputeType>(ComputeType) {
    parallel_for(params.get_row_count() * segment_count, cost, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      for (int64_t i = begin; i < end; ++i) {
        store_capped_and_masked<ComputeType>(params, params.unravel_row_index(i / segment_count),
                                             i % segment_count * kSegmentSize);
      }
    });
  });
}

}  // namespace torchext
