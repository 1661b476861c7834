// top_log_probs on a CPU. The sets whose maxima it saves are the lanes of each segment, so the pass
// over the row does no more arithmetic than cross-entropy's.
#include "math/top_log_probs.h"

#include "cpu/candidate_sort.h"
#include "cpu/row/block_sums.h"
#include "cpu/sampling/weighted_select.h"
#include "cpu/short_rows.h"

namespace torchext {
namespace {

template <class ComputeType>
class TopLogProbKernel {
  using Vector = Vec<ComputeType>;
  using Wide = WideVec<ComputeType>;
  static constexpr int kLaneCount = Vector::kLaneCount;
  static constexpr int kSegmentVectorCount = 32;
  static constexpr int kSegmentClassCount = kSegmentVectorCount * kLaneCount;
  static constexpr int kTileSize = kInnerTileVectorCount * Wide::kLaneCount;
  static constexpr ComputeType kNegativeInfinity = -Limits<ComputeType>::infinity();

 public:
  TopLogProbKernel(BumpAllocator& allocator, const TopLogProbParams& params)
      : params_(params),
        tile_count_(ceil_div(params.class_count, kTileSize)),
        maximum_count_(ceil_div(params.class_count, kSegmentClassCount) * kLaneCount),
        tile_maxima_(allocator.allocate<ComputeType>(tile_count_)),
        tile_sums_(allocator.allocate<ComputeType>(tile_count_)),
        lane_maxima_(allocator.allocate<ComputeType>(maximum_count_)),
        selection_size_(selects_from_logits() ? params.class_count : maximum_count_),
        selection_(allocator.allocate<ComputeType>(selection_size_)),
        buffers_{allocator.allocate<ComputeType>(selection_size_),
                 allocator.allocate<ComputeType>(selection_size_)},
        // See find_lower_bound, and add k ties.
        sorter_(allocator, std::min((2 * kSegmentVectorCount + 1) * params.k, params.class_count) +
                               kLaneCount) {}

  void process_row(const RowCoordinates& row, bool is_split) {
    row_offset_ = params_.input.get_offset(row);
    scale_ = TemperatureScale<Vector>::make(Vector(params_.read_temperature(row)));
    parallel_for(tile_count_, is_split ? kGrainSize : 0, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      for (int64_t tile = begin; tile < end; ++tile) reduce_tile(tile);
    });
    const LogSoftmaxStatistics<ComputeType> statistics = merge_tiles();
    const bool has_order = statistics.get_sum_exp() > 0 && params_.k > 0;
    const auto* sorted = has_order ? sorter_.sort(collect(find_lower_bound()), params_.k) : nullptr;
    params_.store_statistics(row, statistics);
    params_.store_results(row, statistics, scale_.inverse_temperature.v[0], sorted, 0, 1);
  }

 private:
  // Returns `size` capped logits, followed by -inf up to a whole vector. It may use `buffer`.
  TORCHEXT_INLINE const ComputeType* load(int64_t first_class, int size,
                                          ComputeType* buffer) const {
    const TensorRef& input = params_.input;
    const int64_t offset = row_offset_ + first_class * input.class_stride;
    const ComputeType* values = buffer;
    if (input.dtype == kDtypeOf<ComputeType> && input.class_stride == 1 && size % kLaneCount == 0) {
      values = input.get_pointer<ComputeType>(offset);
    } else {
      gather(input, {offset, input.class_stride, size}, buffer);
      Vector(kNegativeInfinity).store(buffer + size);
    }
    const Softcap softcap = params_.softcap;
    if (!softcap.is_enabled()) return values;
    for (int i = 0; i < size; i += kLaneCount)
      softcap.apply(Vector::load(values + i)).store(buffer + i);
    return buffer;
  }

  TORCHEXT_INLINE static Vector reduce_lanewise_max(const ComputeType* values, int size) {
    Vector first(kNegativeInfinity), second = first;
    int i = 0;
    const auto load_max = [&](int offset) {
      return maximum(Vector::load(values + offset), Vector::load(values + offset + kLaneCount));
    };
    for (; i + 4 * kLaneCount <= size; i += 4 * kLaneCount)
      first = maximum(first, load_max(i)), second = maximum(second, load_max(i + 2 * kLaneCount));
    for (; i < size; i += kLaneCount) first = maximum(first, Vector::load(values + i));
    return maximum(first, second);
  }

  __attribute__((noinline, flatten)) void reduce_tile(int64_t tile) const {
    alignas(kCacheLineBytes) ComputeType buffer[kTileSize + kLaneCount];
    const int64_t first_class = tile * kTileSize;
    const int size = std::min<int64_t>(kTileSize, params_.class_count - first_class);
    const ComputeType* values = load(first_class, size, buffer);
    ComputeType* lane_maxima = lane_maxima_ + first_class / kSegmentVectorCount;
    Vector tile_max(Limits<Vector>::lowest());
    for (int i = 0; i < size; i += kSegmentClassCount, lane_maxima += kLaneCount) {
      const Vector maxima = i + kSegmentClassCount <= size
                                ? reduce_lanewise_max(values + i, kSegmentClassCount)
                                : reduce_lanewise_max(values + i, size - i);
      maxima.store(lane_maxima);
      tile_max = maximum(tile_max, maxima);
    }
    tile_max = horizontal_reduce(tile_max, kMaximum);

    const TensorRef& input = params_.input;
    const int64_t element_size = get_element_size(input.dtype);
    const char* source =
        input.get_pointer<char>((row_offset_ + first_class * input.class_stride) * element_size);
    const auto compute_exp = [&, scale = scale_](int64_t i) {
      return scale.exp(Vector::load(values + i) - tile_max);
    };
    const auto compute_term = [&](int64_t k) {
      const int64_t i = k * Wide::kLaneCount;
      prefetch_vector<Wide>(source, i * element_size + kPrefetchDistanceBytes);
      return Wide::generate([&](int part) { return compute_exp(i + part * kLaneCount); });
    };
    Vector sum = combine_parts(sum_in_blocks(size / Wide::kLaneCount, compute_term), kAdd);
    for (int i = size & -Wide::kLaneCount; i < size; i += kLaneCount) sum = sum + compute_exp(i);
    tile_sums_[tile] = horizontal_reduce(sum, kAdd).v[0];
    tile_maxima_[tile] = tile_max.v[0];
  }

  LogSoftmaxStatistics<ComputeType> merge_tiles() const {
    ComputeType row_max = Limits<ComputeType>::lowest();
    for (int64_t t = 0; t < tile_count_; ++t) row_max = std::max(row_max, tile_maxima_[t]);
    const auto sum_tiles = [&] {
      double sum = 0;
      for (int64_t t = 0; t < tile_count_; t += kLaneCount) {
        const Vector terms = Vector::load(tile_sums_ + t) *
                             scale_.exp(Vector::load(tile_maxima_ + t) - Vector(row_max));
        for (int lane = 0; lane < kLaneCount && t + lane < tile_count_; ++lane)
          sum += terms.v[lane];
      }
      return sum;
    };
    double tail_sum = sum_tiles() - 1;
    if (tail_sum >= 0 && tail_sum < 0.5) {  // The sum has lost digits to the one maximum's term.
      remove_maximum(std::find(tile_maxima_, tile_maxima_ + tile_count_, row_max) - tile_maxima_);
      tail_sum = sum_tiles();
    }
    return LogSoftmaxStatistics<ComputeType>::make(row_max, ComputeType(tail_sum));
  }

  // Sums the tile again, without its maximum.
  void remove_maximum(int64_t tile) const {
    alignas(kCacheLineBytes) ComputeType buffer[kTileSize + kLaneCount];
    const int size = std::min<int64_t>(kTileSize, params_.class_count - tile * kTileSize);
    const ComputeType* values = load(tile * kTileSize, size, buffer);
    const Vector tile_max(tile_maxima_[tile]);
    const Vector sum = sum_in_blocks(ceil_div(size, kLaneCount), [&](int64_t k) {
      const Vector x = Vector::load(values + k * kLaneCount);
      return select(x == tile_max, Vector(0), scale_.exp(x - tile_max));
    });
    tile_sums_[tile] = horizontal_reduce(sum, kAdd).v[0];
  }

  // The lane maxima give a close bound only if they are several times k.
  bool selects_from_logits() const {
    return 2 * params_.k > maximum_count_ &&
           params_.class_count >= kMinSelectedClassesPerRank * params_.k + kMinSelectedClassCount;
  }

  // At least k logits reach the result, and at most 2 * k lane maxima exceed it.
  ComputeType find_lower_bound() const {
    const int64_t k = params_.k;
    if (selects_from_logits()) {
      for (int64_t first = 0; first < params_.class_count; first += kTileSize) {
        const int size = std::min<int64_t>(kTileSize, params_.class_count - first);
        const ComputeType* values = load(first, size, selection_ + first);
        if (values != selection_ + first) std::copy_n(values, size, selection_ + first);
      }
      return select_largest(selection_, params_.class_count, k, buffers_).value;
    }
    if (k > maximum_count_) return kNegativeInfinity;
    // The groups are interleaved, so that a run of large logits is spread over all of them.
    const int64_t group_count = std::min(ceil_div(3 * k, kLaneCount) * kLaneCount, maximum_count_);
    std::copy_n(lane_maxima_, group_count, selection_);
    for (int64_t i = group_count, group = 0; i < maximum_count_; i += kLaneCount) {
      maximum(Vector::load(selection_ + group), Vector::load(lane_maxima_ + i))
          .store(selection_ + group);
      group = group + kLaneCount < group_count ? group + kLaneCount : 0;
    }
    const ComputeType bound = select_kth_largest(group_count);
    int64_t count = 0;
    for (int64_t i = 0; i < maximum_count_; i += kLaneCount) {
      const Vector maxima = Vector::load(lane_maxima_ + i);
      count += compress(selection_ + count, maxima > Vector(bound), maxima);
    }
    return count > 2 * k ? select_kth_largest(count) : bound;
  }

  ComputeType select_kth_largest(int64_t count) const {
    return select_largest(selection_, count, params_.k, buffers_).value;
  }

  // Lists the logits above `bound` and the first k that equal it, and returns their number.
  int64_t collect(ComputeType bound) const {
    alignas(kCacheLineBytes) ComputeType buffer[kSegmentClassCount + kLaneCount];
    int64_t count = 0, tie_count = 0;
    const auto find_lanes = [&](const ComputeType* values) {
      const Vector x = Vector::load(values);
      return (tie_count < params_.k ? x >= Vector(bound) : x > Vector(bound)).bits();
    };
    for (int64_t m = 0; m < maximum_count_; m += kLaneCount) {
      if (!find_lanes(lane_maxima_ + m)) continue;
      const int64_t first_class = m * kSegmentVectorCount;
      const int size = std::min<int64_t>(kSegmentClassCount, params_.class_count - first_class);
      const ComputeType* values = load(first_class, size, buffer);
      for (int i = 0; i < size; i += kLaneCount) {
        for (unsigned lanes = find_lanes(values + i); lanes; lanes &= lanes - 1) {
          const int offset = i + std::countr_zero(lanes);
          sorter_.get_candidates()[count++] = {values[offset], first_class + offset};
          tie_count += values[offset] == bound;
        }
      }
    }
    return count;
  }

  const TopLogProbParams& params_;
  const int64_t tile_count_, maximum_count_;
  ComputeType *tile_maxima_, *tile_sums_, *lane_maxima_;
  const int64_t selection_size_;
  ComputeType *selection_, *buffers_[2];
  CandidateSorter<ComputeType> sorter_;

  // The current row.
  int64_t row_offset_;
  TemperatureScale<Vector> scale_;
};

template <class ComputeType>
void process_short_rows(const TopLogProbParams& params, ShortRows<ComputeType>& rows) {
  using Vector = WideVec<ComputeType>;
  alignas(Vector) ComputeType lanes[Vector::kLaneCount];
  std::fill_n(lanes, Vector::kLaneCount, params.read_temperature(rows.get_coordinates(0)));
  for (int lane = 1; params.temperature.row_strides[0] != 0 && lane < rows.get_size(); ++lane)
    lanes[lane] = params.read_temperature(rows.get_coordinates(lane));
  const auto scale = TemperatureScale<Vector>::make(Vector::load(lanes));
  rows.load(params.softcap);
  auto selection = rows.select_first();
  Vector tail_sum(0);
  for (int c = 0; c < params.class_count; ++c) {
    const Vector term = scale.exp(rows.logits.load(c) - selection.value);
    tail_sum = tail_sum + select(selection.index == Vector(c), term - Vector(1), term);
  }
  const auto statistics = LogSoftmaxStatistics<Vector>::make(selection.value, tail_sum);
  const auto store = [&](const TensorRef& output, const Vector& value) {
    value.store(lanes);
    scatter(output, rows.get_span(output), lanes);
  };
  store(params.row_max, statistics.row_max), store(params.tail_sum, statistics.tail_sum);
  const Vector log_sum_exp_shifted = statistics.compute_log_sum_exp();
  typename ShortRows<ComputeType>::Tile log_probs;
  for (int rank = 0; rank < params.k; ++rank) {
    if (rank > 0) selection = rows.select_next(selection);
    fma(selection.value - statistics.row_max, scale.inverse_temperature, -log_sum_exp_shifted)
        .store(log_probs.at[rank]);
    select(statistics.get_sum_exp() > Vector(0), selection.index, Vector(rank)).store(lanes);
    const StridedSpan span = rows.get_span(params.index, rank);
    int64_t* indices = params.index.get_pointer<int64_t>(span.offset);
    for (int lane = 0; lane < span.count; ++lane) indices[lane * span.stride] = int(lanes[lane]);
  }
  scatter_tile(params.log_prob, {rows.get_span(params.log_prob), 1, int(params.k)},
               log_probs.at[0]);
}

}  // namespace

void launch_top_log_probs(const TopLogProbParams& params, DeviceContext&) {
  const int64_t step_count = params.k * params.class_count;
  if (params.class_count <= kStagedClassCount && step_count > 0 &&
      step_count <= kMaxShortTopStepCount) {
    return for_each_short_rows(params, params.class_count + step_count,
                               [&](auto& rows) { process_short_rows(params, rows); });
  }
  const int64_t row_cost = params.class_count + kSampleCost * (params.k + 1);
  const bool is_split = should_split_rows(params.get_row_count(), params.class_count);
  dispatch_compute_dtype(params, [&]<class ComputeType>(ComputeType) {
    parallel_for(params.get_row_count(), is_split ? 0 : row_cost, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      const WorkspaceScope workspace_scope;
      auto kernel = make_workspace<TopLogProbKernel<ComputeType>>(WorkspaceKind::kRow, params);
      for (int64_t row_index = begin; row_index < end; ++row_index)
        kernel.process_row(params.unravel_row_index(row_index), is_split);
    });
  });
}

}  // namespace torchext
