// top_log_probs on a GPU. One launch reduces each segment to its maximum and sum. In a second, a
// block for each row selects the k best segments, and then the k best of their logits.
#include "cuda/launch.h"
#include "math/top_log_probs.h"

namespace torchext {
namespace {

// Lanes load single adjacent elements, so a result does not depend on the row's alignment.
constexpr int kSegmentItemCount = 8, kSegmentClassCount = kSegmentItemCount * kWarpSize;

template <class ComputeType>
TORCHEXT_DEVICE ComputeType reduce_warp_max(ComputeType x) {
  return reduce_warp(x, [](ComputeType a, ComputeType b) { return maximum(a, b); });
}

// A warp's sum of exponentials minus 1. Terms of 1 are counted apart, since they would absorb the
// small ones.
template <class ComputeType>
struct TailSum {
  ComputeType fraction_sum = 0, one_count = 0;

  TORCHEXT_DEVICE void add(ComputeType term) { term == 1 ? one_count += 1 : fraction_sum += term; }

  TORCHEXT_DEVICE ComputeType reduce() const {
    const uint32_t lanes_with_one = ballot(one_count > 0);
    const bool subtracts =
        get_lane_index() == (lanes_with_one ? find_first_set(lanes_with_one) : 0);
    return reduce_warp((one_count - subtracts) + fraction_sum,
                       [](ComputeType a, ComputeType b) { return a + b; });
  }
};

template <class ComputeType>
struct SegmentedRows {
  TopLogProbParams params;
  int64_t segment_count;
  // A row_max may be -inf, and its tail_sum is then -1 or NaN.
  LogSoftmaxStatistics<ComputeType>* segments;

  TORCHEXT_DEVICE TemperatureScale<ComputeType> load_scale(const RowCoordinates& row) const {
    return TemperatureScale<ComputeType>::make(ComputeType(params.read_temperature(row)));
  }
};

template <class ComputeType>
struct SegmentKernel : SegmentedRows<ComputeType> {
  static constexpr int kMaxBlockSize = 128, kMinBlockCount = 32 / sizeof(ComputeType);
  static constexpr int kSegmentsPerWarp = 4, kItemCount = kSegmentsPerWarp * kSegmentItemCount;

  int64_t warps_per_row;

  TORCHEXT_DEVICE void operator()(char*) const {
    const TopLogProbParams& params = this->params;
    const int64_t warp = int64_t{get_block_index()} * get_warp_count() + get_warp_index();
    const int64_t row_index = warp / warps_per_row;
    if (row_index >= params.get_row_count()) return;
    const int64_t first_segment = (warp - row_index * warps_per_row) * kSegmentsPerWarp;
    const RowCoordinates row = params.unravel_row_index(row_index);
    ComputeType logits[kItemCount];
    load_logits(row, first_segment * kSegmentClassCount + get_lane_index(), logits);
    const TemperatureScale<ComputeType> scale = this->load_scale(row);
    TORCHEXT_UNROLL
    for (int s = 0; s < kSegmentsPerWarp; ++s) {
      const ComputeType* x = logits + s * kSegmentItemCount;
      ComputeType segment_max = -infinity<ComputeType>();
      TORCHEXT_UNROLL
      for (int i = 0; i < kSegmentItemCount; ++i) segment_max = maximum(segment_max, x[i]);
      segment_max = reduce_warp_max(segment_max);
      const ComputeType finite_max = maximum(segment_max, Limits<ComputeType>::lowest());
      TailSum<ComputeType> sum;
      TORCHEXT_UNROLL
      for (int i = 0; i < kSegmentItemCount; ++i) sum.add(scale.exp(x[i] - finite_max));
      const ComputeType tail_sum = sum.reduce();
      if (get_lane_index() == 0 && first_segment + s < this->segment_count)
        this->segments[row_index * this->segment_count + first_segment + s] = {segment_max,
                                                                               tail_sum};
    }
  }

  // Every kWarpSize-th class from first_class on, and -inf past the row's end.
  TORCHEXT_DEVICE void load_logits(const RowCoordinates& row, int64_t first_class,
                                   ComputeType (&logits)[kItemCount]) const {
    const TensorRef& input = this->params.input;
    const int64_t offset = input.get_offset(row, first_class);
    const int64_t remaining_count = this->params.class_count - first_class;
    dispatch_floating_dtype(input.dtype, [&]<class StorageType>(StorageType) {
      if constexpr ((sizeof(StorageType) == 8) == (sizeof(ComputeType) == 8)) {
        const auto load = [&](int64_t stride, int64_t count) {
          TORCHEXT_UNROLL
          for (int i = 0; i < kItemCount; ++i) {
            logits[i] = i * kWarpSize < count ? convert<ComputeType>(input.get_pointer<StorageType>(
                                                    offset)[i * kWarpSize * stride])
                                              : -infinity<ComputeType>();
          }
        };
        // The usual case has constant offsets and no bounds checks.
        input.class_stride == 1 && remaining_count > (kItemCount - 1) * kWarpSize
            ? load(1, INT64_MAX)
            : load(input.class_stride, remaining_count);
      }
    });
    if (!this->params.softcap.is_enabled()) return;
    TORCHEXT_UNROLL
    for (ComputeType& x : logits) x = this->params.softcap.apply(x);
  }
};

// A bitonic sort by the whole block. All its comparisons have one direction, so `count` need not be
// a power of two. A barrier must precede it, and one ends it.
template <class Item>
TORCHEXT_DEVICE void sort_in_block(Item* items, int64_t count) {
  for (int64_t run = 1; run < count; run *= 2) {
    for (int64_t distance = run; distance > 0; distance /= 2) {
      for (int64_t pair = get_thread_index();; pair += get_block_size()) {
        const int64_t i = 2 * pair - (pair & (distance - 1));
        if (i >= count) break;
        const int64_t j = i ^ (distance == run ? 2 * run - 1 : distance);
        if (j >= count) continue;
        const Item first = items[i], second = items[j];
        if (second.precedes(first)) items[i] = second, items[j] = first;
      }
      sync_block();
    }
  }
}

template <class ComputeType>
struct SelectKernel : SegmentedRows<ComputeType> {
  using Item = Candidate<ComputeType>;
  static constexpr int kMaxBlockSize = 512, kMinBlockCount = 2, kItemsPerThread = 4;

  int64_t capacity;    // Of a row's items: k segments, and then what `select` needs.
  Item* global_items;  // Null if they are in shared memory, after one item's space for a counter.

  TORCHEXT_DEVICE void operator()(char* shared) const {
    const TopLogProbParams& params = this->params;
    const int64_t k = params.k, segment_count = this->segment_count, row_index = get_block_index();
    const RowCoordinates row = params.unravel_row_index(row_index);
    const TemperatureScale<ComputeType> scale = this->load_scale(row);
    const LogSoftmaxStatistics<ComputeType>* segments = this->segments + row_index * segment_count;
    const LogSoftmaxStatistics<ComputeType> statistics = merge_segments(segments, scale);
    uint32_t* counter = reinterpret_cast<uint32_t*>(shared);
    Item* best_segments =
        global_items ? global_items + row_index * capacity : reinterpret_cast<Item*>(shared) + 1;
    Item* best_logits = best_segments + k;

    if (statistics.get_sum_exp() > 0 && k > 0) {
      if (get_thread_index() == 0) *counter = 0;
      const auto get_segment = [&](int64_t i) { return Item{segments[i].row_max, i}; };
      select(segment_count, get_segment, make_last_item(), best_segments, counter);
      // A logit of any other segment is preceded by a maximum of each of these.
      const int64_t best_count = k < segment_count ? k : segment_count;
      const Item last = best_segments[best_count - 1];
      const Item bound{last.value, (last.index + 1) * kSegmentClassCount};
      const auto get_logit = [&](int64_t i) {
        const int64_t class_index =
            best_segments[i / kSegmentClassCount].index * kSegmentClassCount +
            i % kSegmentClassCount;
        if (class_index >= params.class_count) return make_last_item();
        const int64_t offset = params.input.get_offset(row, class_index);
        return Item{params.softcap.apply(params.input.load_float<ComputeType>(offset)),
                    class_index};
      };
      select(best_count * kSegmentClassCount, get_logit, best_count == k ? bound : make_last_item(),
             best_logits, counter);
    }
    if (get_thread_index() == 0) params.store_statistics(row, statistics);
    params.store_results(row, statistics, scale.inverse_temperature, best_logits,
                         get_thread_index(), get_block_size());
  }

  // Every real item precedes it.
  TORCHEXT_DEVICE static Item make_last_item() { return {-infinity<ComputeType>(), INT64_MAX}; }

  // Every warp computes the same result, which takes no barrier.
  TORCHEXT_DEVICE LogSoftmaxStatistics<ComputeType> merge_segments(
      const LogSoftmaxStatistics<ComputeType>* segments,
      TemperatureScale<ComputeType> scale) const {
    ComputeType row_max = Limits<ComputeType>::lowest();
    TORCHEXT_UNROLL_BY(8)
    for (int64_t i = get_lane_index(); i < this->segment_count; i += kWarpSize)
      row_max = maximum(row_max, segments[i].row_max);
    row_max = reduce_warp_max(row_max);
    TailSum<double> sum;
    TORCHEXT_UNROLL_BY(8)
    for (int64_t i = get_lane_index(); i < this->segment_count; i += kWarpSize) {
      const ComputeType factor = scale.exp(segments[i].row_max - row_max);
      sum.add(factor);
      sum.fraction_sum += segments[i].tail_sum * factor;
    }
    return LogSoftmaxStatistics<ComputeType>::make(row_max, ComputeType(sum.reduce()));
  }

  // Of the `source_count` values of get_item that precede `bound`, leaves the first k in `items`,
  // sorted. Whenever 2 * k are listed, it discards all but k, and the last of those is the new
  // bound. `counter` is 0 before and after.
  template <class F>
  TORCHEXT_DEVICE void select(int64_t source_count, F get_item, Item bound, Item* items,
                              uint32_t* counter) const {
    const int64_t k = this->params.k, step = kItemsPerThread * get_block_size();
    for (int64_t first = 0, count = 0; first < source_count; first += step) {
      Item loaded[kItemsPerThread];
      TORCHEXT_UNROLL
      for (int j = 0; j < kItemsPerThread; ++j) {
        const int64_t i = first + j * get_block_size() + get_thread_index();
        loaded[j] = i < source_count ? get_item(i) : make_last_item();
      }
      sync_block();  // The counter is 0, and the bound has been read.
      TORCHEXT_UNROLL
      for (const Item& item : loaded) {
        if (item.precedes(bound)) items[count + atomic_add(counter, 1)] = item;
      }
      sync_block();  // The items and the counter are complete.
      count += *counter;
      sync_block();  // Every thread has read the counter.
      if (get_thread_index() == 0) *counter = 0;
      if (count < 2 * k && first + step < source_count) continue;
      sort_in_block(items, count);
      if (count >= k) count = k, bound = items[k - 1];
    }
  }
};

template <class ComputeType>
void launch_kernels(const TopLogProbParams& params, DeviceContext& context) {
  using Reduce = SegmentKernel<ComputeType>;
  using Select = SelectKernel<ComputeType>;
  using Item = Candidate<ComputeType>;
  const int64_t row_count = params.get_row_count();
  const int64_t segment_count = ceil_div(params.class_count, kSegmentClassCount);
  const SegmentedRows<ComputeType> rows{
      params, segment_count,
      allocate<LogSoftmaxStatistics<ComputeType>>(context, row_count * segment_count)};
  const int64_t warps_per_row = ceil_div(segment_count, Reduce::kSegmentsPerWarp);
  launch(Reduce{rows, warps_per_row},
         {ceil_div(row_count * warps_per_row, Reduce::kMaxBlockSize / kWarpSize),
          Reduce::kMaxBlockSize},
         context);

  const int block_size =
      int(std::clamp<int64_t>(segment_count * kSegmentClassCount / Select::kItemsPerThread,
                              kWarpSize, Select::kMaxBlockSize));
  const int64_t capacity = 3 * params.k + Select::kItemsPerThread * block_size;
  const bool is_shared = (capacity + 1) * sizeof(Item) <= get_device_info(context).max_shared_bytes;
  launch(
      Select{rows, capacity, is_shared ? nullptr : allocate<Item>(context, row_count * capacity)},
      {row_count, block_size, int((is_shared * capacity + 1) * sizeof(Item))}, context);
}

}  // namespace

void launch_top_log_probs(const TopLogProbParams& params, DeviceContext& context) {
  dispatch_compute_dtype(params, [&]<class ComputeType>(ComputeType) {
    launch_kernels<ComputeType>(params, context);
  });
}

}  // namespace torchext
