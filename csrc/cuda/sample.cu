// Sampling from logits on a GPU. A row that fits in a cluster's shared memory takes one launch. For
// any other, the whole GPU finds each segment's maximum and a block for each row finds the
// threshold, before the segmented sampler runs. Each position of a draft is a row.
#include "cuda/sampling/cached_row.h"
#include "cuda/sampling/segmented_row.h"
#include "cuda/sampling/segmented_sampler.h"
#include "math/top_log_probs.h"

namespace torchext {
namespace {

template <class ComputeType>
TORCHEXT_DEVICE ComputeType load_logit(const RowLayout& layout, const RowCoordinates& row,
                                       int64_t class_index) {
  return layout.input.load_float<ComputeType>(layout.input.get_offset(row, class_index));
}

struct CachedSampleKernel {
  static constexpr int kMaxBlockSize = kMaxSamplerBlockSize, kMinBlockCount = 2;

  LogitSamplingParams params;
  CachedRowConfig config;

  TORCHEXT_DEVICE void operator()(char* shared) const {
    CachedRow row(params, config, -infinity<float>(), shared);
    auto& arguments = row.get_storage().arguments;
    const RowCoordinates& coordinates = arguments.coordinates;
    if (get_thread_index() == 0) {
      arguments.filters = params.read_filters(coordinates);
      arguments.random = params.make_stream(coordinates);
      arguments.draft_token = {};
      if (params.draft.probs.is_present()) {
        arguments.draft_token = params.draft.load_token(coordinates, params.class_count);
        arguments.draft_logit =
            load_logit<float>(params, coordinates, arguments.draft_token.class_index);
      }
    }
    row.wait_until_loaded();
    if (params.cap_and_mask.is_enabled()) {
      const BitmaskRow bitmask(params.cap_and_mask, coordinates);
      row.transform(
          int(params.class_count), [&](int class_index) { return bitmask.load_bits(class_index); },
          [&](float x, uint32_t bits, int) { return params.cap_and_mask.apply(x, bits & 1); });
    }
    const float thread_max = row.compute_thread_max([](float x) { return x == x; });
    const auto [exp_weights, threshold] =
        apply_filters(params, coordinates, arguments.filters, row, thread_max,
                      config.weight_exponent, row.cluster, row.get_storage().select);
    if (row.cluster.get_thread_rank() == 0 && row.get_replica_index() == 0)
      params.store_threshold(coordinates, threshold);
    const ThresholdedExpWeights<float, int> weights{exp_weights, threshold.value,
                                                    int(threshold.tie_end_index)};
    const bool can_sample = params.sample_count > 0 && abs(exp_weights.row_max) < infinity<float>();
    if (!can_sample) row.cluster.sync();  // A block may not exit while others read its candidates.

    // After a draft token is rejected, the row has its residuals instead of its logits.
    bool has_residuals = false;
    const auto get_weight = to_fixed_point<float>(
        [&](float x, int class_index) {
          return has_residuals ? maximum(x, 0.0f) : weights(x, class_index);  // Padding is -inf.
        },
        config.weight_exponent);
    const DraftToken& token = arguments.draft_token;
    bool is_accepted = false;
    TORCHEXT_UNROLL_BY(1)
    while (can_sample) {
      row.sum_segment_weights(get_weight, thread_max < threshold.value);
      const uint64_t total = row.scan_segments();
      if (has_residuals || !token.has_prob()) break;
      const uint64_t weight = get_weight(arguments.draft_logit, int(token.class_index));
      is_accepted = token.is_accepted(double(weight), double(total), arguments.random);
      if (is_accepted) break;
      compute_residuals(row, weights, float(double(total) * token.prob_scale) / get_weight.unit);
      has_residuals = prevent_hoisting(true);
    }

    row.for_each_sample(params.sample_count, [&](int64_t sample_index) {
      // One block stores each sample.
      int64_t sample = can_sample ? token.class_index : params.invalid_index;
      bool is_writer = row.cluster.get_thread_rank() < get_block_size();
      if (can_sample && !is_accepted) {
        is_writer = false;
        row.search(arguments.random.get_uniform(sample_index), get_weight,
                   [&](int class_index, float) { sample = class_index, is_writer = true; });
      }
      if (is_writer) params.store_sample(coordinates, sample_index, sample);
    });
  }

  TORCHEXT_DEVICE void compute_residuals(const CachedRow& row,
                                         const ThresholdedExpWeights<float, int>& weights,
                                         float draft_scale) const {
    const TensorRef& probs = params.draft.probs;
    const int64_t row_offset = probs.get_offset(row.get_storage().arguments.coordinates);
    dispatch_storage<AnyFloating>(probs.dtype, [&]<class StorageType>(StorageType) {
      const StorageType* row_probs = probs.get_pointer<StorageType>(row_offset);
      row.transform(
          int(params.class_count),
          [&](int class_index) { return row_probs[class_index * probs.class_stride]; },
          [&](float x, StorageType prob, int class_index) {
            return compute_residual(weights(x, class_index), draft_scale, convert<float>(prob));
          });
    });
  }
};

template <class ComputeType>
struct ComputeSegmentMax {
  ComputeType* segment_maxima;
  int64_t segment_count;

  TORCHEXT_DEVICE bool needs_segment(int64_t, int64_t) const { return true; }

  TORCHEXT_DEVICE void operator()(int64_t row_index, int64_t segment_index,
                                  const ComputeType* logits, int size) const {
    ComputeType segment_max = -infinity<ComputeType>();
    for (int i = 0; i < size; ++i) segment_max = max_propagate_nan(segment_max, logits[i]);
    segment_maxima[row_index * segment_count + segment_index] = segment_max;
  }
};

template <class ComputeType, class Weights>
TORCHEXT_DEVICE ComputeType sum_segment(Weights weights, int64_t segment_index,
                                        const ComputeType* logits, int size) {
  ComputeType sum = 0;
  for (int i = 0; i < size; ++i) sum += weights(logits[i], segment_index * kSegmentSize + i);
  return sum;
}

template <class ComputeType>
struct SegmentedLogitSampler {
  LogitSamplingParams params;
  int64_t segment_count;
  ComputeType* segment_maxima;
  ThresholdedExpWeights<ComputeType>* row_weights;
  // With draft probabilities: compute_residual's scale if a row rejects its token, and otherwise 0.
  ComputeType* draft_scales;

  TORCHEXT_DEVICE bool needs_segment(int64_t row_index, int64_t segment_index) const {
    const Threshold<ComputeType> threshold{row_weights[row_index].threshold,
                                           row_weights[row_index].tie_end_index};
    return threshold.selects(segment_maxima[row_index * segment_count + segment_index],
                             segment_index * kSegmentSize);
  }

  TORCHEXT_DEVICE ComputeType sum_weights(int64_t row_index, int64_t segment_index,
                                          const ComputeType* logits, int size) const {
    return sum_segment(row_weights[row_index], segment_index, logits, size);
  }

  TORCHEXT_DEVICE void sample(int64_t row_index, const GlobalRow<ComputeType>& row,
                              const SegmentTree& tree, int64_t sample_index) const {
    const ThresholdedExpWeights<ComputeType> weights = row_weights[row_index];
    const RandomStream random = params.make_stream(row.coordinates);
    if (draft_scales) draft_scales[row_index] = 0;
    if (!(abs(weights.exp_weights.row_max) < infinity<ComputeType>()))
      return params.store_sample(row.coordinates, sample_index, params.invalid_index);
    const DraftToken token = params.draft.load_token(row.coordinates, params.class_count);
    if (!token.has_prob()) return draw_sample(row, tree, weights, random, sample_index);
    const ComputeType logit = load_logit<ComputeType>(params, row.coordinates, token.class_index);
    if (token.is_accepted(weights(logit, token.class_index), tree.get_total(), random))
      return params.store_sample(row.coordinates, 0, token.class_index);
    draft_scales[row_index] = ComputeType(tree.get_total() * token.prob_scale);
  }

  template <class Weights>
  TORCHEXT_DEVICE void draw_sample(const GlobalRow<ComputeType>& row, const SegmentTree& tree,
                                   Weights weights, RandomStream random,
                                   int64_t sample_index) const {
    const SearchResult leaf = tree.find_leaf(random.get_uniform(sample_index));
    params.store_sample(row.coordinates, sample_index, row.search_segment(leaf, weights));
  }
};

// Runs after that, and samples the rows that rejected their draft token.
template <class ComputeType>
struct SegmentedResidualSampler : SegmentedLogitSampler<ComputeType> {
  TORCHEXT_DEVICE bool needs_segment(int64_t row_index, int64_t segment_index) const {
    return this->draft_scales[row_index] > 0 &&
           SegmentedLogitSampler<ComputeType>::needs_segment(row_index, segment_index);
  }

  TORCHEXT_DEVICE ComputeType sum_weights(int64_t row_index, int64_t segment_index,
                                          const ComputeType* logits, int size) const {
    return sum_segment(make_residual(row_index), segment_index, logits, size);
  }

  TORCHEXT_DEVICE void sample(int64_t row_index, const GlobalRow<ComputeType>& row,
                              const SegmentTree& tree, int64_t) const {
    if (this->draft_scales[row_index] == 0) return;
    this->draw_sample(row, tree, make_residual(row_index),
                      this->params.make_stream(row.coordinates), 0);
  }

  struct Residual {
    ThresholdedExpWeights<ComputeType> weights;
    ComputeType draft_scale;
    const TensorRef& probs;
    int64_t row_offset;

    TORCHEXT_DEVICE ComputeType operator()(ComputeType x, int64_t class_index) const {
      return compute_residual(
          weights(x, class_index), draft_scale,
          probs.load_float<ComputeType>(row_offset + class_index * probs.class_stride));
    }
  };

  TORCHEXT_DEVICE Residual make_residual(int64_t row_index) const {
    const TensorRef& probs = this->params.draft.probs;
    return {this->row_weights[row_index], this->draft_scales[row_index], probs,
            probs.get_offset(this->params.unravel_row_index(row_index))};
  }
};

template <class ComputeType>
struct ThresholdKernel {
  static constexpr int kMaxBlockSize = kMaxSamplerBlockSize, kMinBlockCount = 1;

  struct Shared {
    RowCluster::Shared cluster;
    SelectStorage<ComputeType> select;
  };

  SegmentedLogitSampler<ComputeType> sampler;
  int weight_exponent;

  TORCHEXT_DEVICE void operator()(char* shared_memory) const {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    RowCluster cluster(1, shared.cluster);
    const LogitSamplingParams& params = sampler.params;
    const RowCoordinates coordinates = params.unravel_row_index(get_block_index());
    const SegmentedRow<ComputeType> row(
        params, coordinates, sampler.segment_maxima + get_block_index() * sampler.segment_count,
        sampler.segment_count);
    const auto [exp_weights, threshold] =
        apply_filters(params, coordinates, params.read_filters(coordinates), row,
                      row.get_thread_max(), weight_exponent, cluster, shared.select);
    if (get_thread_index() > 0) return;
    sampler.row_weights[get_block_index()] = {exp_weights, threshold.value,
                                              threshold.tie_end_index};
    params.store_threshold(coordinates, threshold);
  }
};

// A warp takes kWarpSize * kClassesPerThread adjacent classes.
template <class ComputeType>
struct StoreCappedAndMasked : CapAndMaskParams {
  static constexpr int kClassesPerThread = 8;

  int64_t get_thread_count() const {
    return round_up(ceil_div(class_count, kClassesPerThread), kWarpSize);
  }

  TORCHEXT_DEVICE void operator()(int64_t row_index, int64_t thread_index) const {
    const int lane = get_lane_index();
    const int64_t first = (thread_index - lane) * kClassesPerThread + lane;
    if (first >= class_count) return;
    const RowCoordinates row = unravel_row_index(row_index);
    const BitmaskRow bitmask(cap_and_mask, row);
    const int64_t remaining_count = class_count - first;
    const StridedAccess<AnyFloating, int64_t, 1, kClassesPerThread> access{
        row, first, kWarpSize, remaining_count < INT32_MAX ? int(remaining_count) : INT32_MAX};
    ComputeType logits[kClassesPerThread];
    access.load(input, logits);
    TORCHEXT_UNROLL
    for (int i = 0; i < kClassesPerThread; ++i) {
      const bool is_allowed =
          access.is_valid(i) && bitmask.load_bits(access.get_class_index(i)) & 1;
      logits[i] = cap_and_mask.apply(logits[i], is_allowed);
    }
    access.store(output, logits);
  }
};

// Returns temporary memory with `count` values for each row.
template <class ComputeType>
TensorRef allocate_rows(const RowLayout& layout, int64_t count, DeviceContext& context) {
  TensorRef rows{.data = allocate<ComputeType>(context, layout.get_row_count() * count),
                 .class_stride = 1,
                 .row_strides = {count},
                 .dtype = kDtypeOf<ComputeType>};
  for (int d = 1; d < kMaxRowDims; ++d)
    rows.row_strides[d] = rows.row_strides[d - 1] * layout.sizes[d - 1];
  return rows;
}

// Replaces the input with a temporary copy after softcap and the bitmask, if there are any.
template <class ComputeType>
void apply_cap_and_mask(LogitSamplingParams& params, DeviceContext& context) {
  if (!params.cap_and_mask.is_enabled()) return;
  const TensorRef output = allocate_rows<ComputeType>(params, params.class_count, context);
  launch_cap_and_mask({params, params.cap_and_mask, output}, context);
  static_cast<TensorRef&>(params.input) = output;
}

template <class ComputeType>
void launch_segmented_sampler(LogitSamplingParams params, DeviceContext& context) {
  apply_cap_and_mask<ComputeType>(params, context);
  const int64_t row_count = params.get_row_count(), segment_count = get_segment_count(params);
  const SegmentedLogitSampler<ComputeType> sampler{
      params, segment_count, allocate<ComputeType>(context, row_count * segment_count),
      allocate<ThresholdedExpWeights<ComputeType>>(context, row_count),
      params.draft.probs.is_present() ? allocate<ComputeType>(context, row_count) : nullptr};
  for_each_segment<ComputeType>(
      ComputeSegmentMax<ComputeType>{sampler.segment_maxima, segment_count}, params, context);
  const int block_size = int(
      std::clamp<int64_t>(round_up(segment_count, kWarpSize), 2 * kWarpSize, kMaxSamplerBlockSize));
  launch(ThresholdKernel<ComputeType>{sampler, get_weight_exponent(params.class_count)},
         {row_count, block_size, sizeof(typename ThresholdKernel<ComputeType>::Shared)}, context);
  if (params.sample_count > 0)
    sample_segmented_rows<ComputeType>(sampler, params.sample_count, context);
  if (sampler.draft_scales)
    sample_segmented_rows<ComputeType>(SegmentedResidualSampler<ComputeType>{sampler}, 1, context);
}

void sample_rows(const LogitSamplingParams& params, DeviceContext& context) {
  const auto cached = make_cached_row_config(params, params.sample_count, get_device_info(context));
  if (cached) return launch(CachedSampleKernel{params, cached->first}, cached->second, context);
  dispatch_compute_dtype(params, [&]<class ComputeType>(ComputeType) {
    launch_segmented_sampler<ComputeType>(params, context);
  });
}

// Replaces each of the top classes that the filters removed with -1.
template <class ComputeType>
struct MaskSupport : LogitSamplingParams {
  TORCHEXT_DEVICE void operator()(int64_t row_index, int64_t rank) const {
    const RowCoordinates row = unravel_row_index(row_index);
    if (rank >= class_count) return store_support(row, rank, -1);
    const int64_t index = *support.get_pointer<int64_t>(support.get_offset(row, rank));
    const Threshold<ComputeType> found{threshold.load_float<ComputeType>(threshold.get_offset(row)),
                                       tie_end_index.load_integer(tie_end_index.get_offset(row))};
    if (!found.supports(input.load_float<ComputeType>(input.get_offset(row, index)), index))
      store_support(row, rank, -1);
  }
};

template <class ComputeType>
void launch_support(LogitSamplingParams params, DeviceContext& context) {
  apply_cap_and_mask<ComputeType>(params, context);
  TopLogProbParams top{{static_cast<const RowLayout&>(params)}};
  top.k = std::min(params.support_size, params.class_count);
  top.index = params.support;
  top.log_prob = {allocate_rows<ComputeType>(params, top.k, context)};
  top.row_max = {allocate_rows<ComputeType>(params, 1, context)};
  top.tail_sum = {allocate_rows<ComputeType>(params, 1, context)};
  launch_top_log_probs(top, context);
  for_each_item(MaskSupport<ComputeType>{params}, params.get_row_count(), params.support_size,
                context);
}

struct TruncateAtRejection : LogitSamplingParams {
  TORCHEXT_DEVICE void operator()(const RowCoordinates& request) const {
    truncate_at_rejection(request);
  }
};

}  // namespace

void launch_sampler(const LogitSamplingParams& params, DeviceContext& context) {
  if (!params.draft.is_enabled()) {
    sample_rows(params, context);
    if (params.support_size == 0) return;
    return dispatch_compute_dtype(params, [&]<class ComputeType>(ComputeType) {
      launch_support<ComputeType>(params, context);
    });
  }
  // All positions are sampled at once, before it is known whether their logits must be valid.
  LogitSamplingParams positions = params;
  positions.sizes[1] = params.draft.length + 1;
  positions.allows_invalid_rows = true;
  sample_rows(positions, context);
  for_each_row(TruncateAtRejection{params}, positions.sizes[1], context);
}

void launch_cap_and_mask(const CapAndMaskParams& params, DeviceContext& context) {
  dispatch_compute_dtype(params, [&]<class ComputeType>(ComputeType) {
    const StoreCappedAndMasked<ComputeType> store{params};
    for_each_item(store, params.get_row_count(), store.get_thread_count(), context);
  });
}

}  // namespace torchext
