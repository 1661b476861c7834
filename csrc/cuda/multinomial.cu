// Sampling from weights on a GPU.
#include "math/multinomial.h"

#include "cuda/row/row_kernel.h"
#include "cuda/sampling/cached_row.h"
#include "cuda/sampling/segmented_sampler.h"

namespace torchext {
namespace {

// A weight in fixed point, relative to a power of two that is just above the row's maximum.
struct ScaledWeight {
  float factors[2];  // Their product may overflow.

  TORCHEXT_DEVICE ScaledWeight(float row_max, int weight_exponent) {
    int max_exponent;
    std::frexp(row_max, &max_exponent);
    const int exponent = weight_exponent - max_exponent;
    factors[0] = std::ldexp(1.0f, exponent / 2);
    factors[1] = std::ldexp(1.0f, exponent - exponent / 2);
  }

  TORCHEXT_DEVICE double scale(float weight) const {
    return double(weight) * factors[0] * factors[1];
  }

  TORCHEXT_DEVICE uint64_t operator()(float weight, int) const {
    return uint64_t(fma(weight * factors[0], factors[1], 0.5f));
  }
};

struct CachedMultinomialKernel {
  static constexpr int kMaxBlockSize = kMaxSamplerBlockSize, kMinBlockCount = 2;

  MultinomialParams params;
  CachedRowConfig config;

  TORCHEXT_DEVICE void operator()(char* shared) const {
    CachedRow row(params, config, 0, shared);
    const RowCoordinates& coordinates = row.get_storage().arguments.coordinates;
    RandomStream& random = row.get_storage().arguments.random;
    if (get_thread_index() == 0) random = params.make_generator_stream(coordinates);
    row.wait_until_loaded();
    // Without replacement, this starts over when the remaining weights have lost precision.
    for (int64_t next_sample = 0; next_sample < params.sample_count;) {
      const float thread_max = row.compute_thread_max([](float x) { return is_valid_weight(x); });
      if (thread_max != thread_max) report_invalid_weight(row, coordinates);
      const float row_max = row.cluster.reduce(Range<float>{0, thread_max}).high;
      if (row_max != row_max || !params.check_distribution(coordinates, next_sample, row_max))
        return;
      const ScaledWeight get_weight(row_max, config.weight_exponent);
      row.sum_segment_weights(get_weight, thread_max == 0);
      uint64_t total = row.scan_segments();

      const auto draw_sample = [&](int64_t sample_index) {
        row.search(random.get_uniform(sample_index), get_weight,
                   [&](int class_index, float weight) {
                     params.store_weighted_sample(coordinates, sample_index, class_index,
                                                  get_weight.scale(weight), double(total));
                     if (params.is_without_replacement)
                       row.remove(class_index, get_weight(weight, class_index));
                   });
      };
      if (!params.is_without_replacement)
        return row.for_each_sample(params.sample_count, draw_sample);
      do {
        if (get_thread_index() == 0) draw_sample(next_sample);
        sync_block();  // The class is removed before the next scan.
        total = row.scan_segments();
      } while (++next_sample < params.sample_count && total >> (config.weight_exponent - 1));
    }
  }

  TORCHEXT_DEVICE void report_invalid_weight(const CachedRow& row,
                                             const RowCoordinates& coordinates) const {
    row.for_each_in_segment(get_thread_index(), [&](float x, int) {
      if (!is_valid_weight(x)) params.report_error(DataError::kWeight, coordinates, x);
    });
  }
};

template <class ComputeType>
struct SegmentedWeightSampler {
  MultinomialParams params;
  int64_t segment_count;
  uint32_t*
      sampled_mask;  // Without replacement, a word for each segment with a bit for each class.

  TORCHEXT_DEVICE bool needs_segment(int64_t, int64_t) const { return true; }

  TORCHEXT_DEVICE double sum_weights(int64_t row_index, int64_t segment_index,
                                     const ComputeType* weights, int size) const {
    double sum = 0;
    ComputeType invalid_weight = 0;
    for (int i = size; i-- > 0;) {
      sum += weights[i];
      if (!is_valid_weight(weights[i])) invalid_weight = weights[i];
    }
    if (invalid_weight != 0)
      params.report_error(DataError::kWeight, params.unravel_row_index(row_index), invalid_weight);
    if (params.is_without_replacement) sampled_mask[row_index * segment_count + segment_index] = 0;
    return sum;
  }

  // A thread draws one sample, or all of a row's if each depends on those before it.
  TORCHEXT_DEVICE void sample(int64_t row_index, const GlobalRow<ComputeType>& row,
                              const SegmentTree& tree, int64_t first_sample) const {
    const auto get_sampled_bits = [&](uint64_t class_index) -> uint32_t& {
      return sampled_mask[row_index * segment_count + class_index / kSegmentSize];
    };
    const auto get_weight = [&](ComputeType weight, uint64_t class_index) {
      return params.is_without_replacement &&
                     get_sampled_bits(class_index) >> class_index % kSegmentSize & 1
                 ? ComputeType(0)
                 : weight;
    };
    double total = tree.get_total();
    if (!params.check_distribution(row.coordinates, 0, total)) return;
    const auto on_sample = [&](int64_t sample_index, int64_t class_index) {
      const ComputeType weight = params.input.load_float<ComputeType>(
          params.input.get_offset(row.coordinates, class_index));
      params.store_weighted_sample(row.coordinates, sample_index, class_index, weight, total);
      if (!params.is_without_replacement || sample_index + 1 == params.sample_count) return false;
      get_sampled_bits(class_index) |= 1u << class_index % kSegmentSize;
      ComputeType weights[kSegmentSize];
      row.load_weights(class_index / kSegmentSize, get_weight, weights);
      double segment_weight = 0;
      for (const ComputeType remaining_weight : weights) segment_weight += remaining_weight;
      tree.set_leaf(class_index / kSegmentSize, segment_weight);
      return params.check_distribution(row.coordinates, sample_index + 1, total = tree.get_total());
    };
    sample_from_tree(tree, row, get_weight, params.make_generator_stream(row.coordinates),
                     first_sample, params.sample_count, on_sample);
  }
};

}  // namespace

void launch_sampler(const MultinomialParams& params, DeviceContext& context) {
  const int64_t row_count = params.get_row_count(), segment_count = get_segment_count(params);
  const int64_t independent_sample_count = params.is_without_replacement ? 1 : params.sample_count;
  const auto cached =
      make_cached_row_config(params, independent_sample_count, get_device_info(context));
  // A block for each row would be mostly idle.
  const bool has_many_short_rows = params.class_count < tuning.min_multinomial_class_count &&
                                   row_count > tuning.max_short_multinomial_row_count;
  if (cached && !has_many_short_rows)
    return launch(CachedMultinomialKernel{params, cached->first}, cached->second, context);
  uint32_t* sampled_mask = params.is_without_replacement
                               ? allocate<uint32_t>(context, row_count * segment_count)
                               : nullptr;
  dispatch_compute_dtype(params, [&]<class ComputeType>(ComputeType) {
    sample_segmented_rows<ComputeType>(
        SegmentedWeightSampler<ComputeType>{params, segment_count, sampled_mask},
        independent_sample_count, context);
  });
}

template void for_each_row(const CorrectSampledClassGrads&, int64_t, DeviceContext&);

}  // namespace torchext

TORCHEXT_INSTANTIATE_ROW_OP(RefineSampleLogProb);
TORCHEXT_INSTANTIATE_ROW_OP(MultinomialBackward);
