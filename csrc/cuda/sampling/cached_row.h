// A row in the shared memory of a cluster, read once, from which samples are drawn in the same
// launch. Each thread owns a segment of adjacent classes. Weights are integers, so a sample depends
// on neither the row's alignment nor the division into segments.
#pragma once

#include <optional>

#include "cuda/row/strided_access.h"
#include "cuda/sampling/histogram_select.h"

namespace torchext {

struct CachedRowConfig {
  static constexpr int kPackSize = 4;

  int cluster_size;
  // Odd, so that the 16-byte reads of adjacent threads have no bank conflicts.
  int packs_per_thread;
  int weight_exponent;
  // Clusters for each row. Each reads the whole row, and draws some of its samples.
  int replica_count;
  int64_t samples_per_replica;
};

// The block's classes follow it in shared memory.
struct alignas(kVectorBytes) CachedRowStorage {
  RowCluster::Shared cluster;
  SelectStorage<float> select;
  uint64_t segment_weights[kMaxSamplerBlockSize], segment_ends[kMaxSamplerBlockSize];
  uint64_t block_begin;
  // The row's arguments. One thread reads them while the row loads, and they occupy no registers.
  struct {
    RowCoordinates coordinates;
    RandomStream random;
    Filters filters;
    DraftToken draft_token;
    float draft_logit;
  } arguments;
};

// Nothing, if the row does not fit. That depends on its class count and dtype alone.
inline std::optional<std::pair<CachedRowConfig, LaunchShape>> make_cached_row_config(
    const RowLayout& layout, int64_t independent_sample_count, const DeviceInfo& device) {
  constexpr int kPackSize = CachedRowConfig::kPackSize, kBlocksPerMultiprocessor = 4;
  const int max_cluster_size = std::min(tuning.max_cluster_size, device.max_cluster_size);
  const int max_row_bytes = device.max_shared_bytes - int(sizeof(CachedRowStorage));
  if (layout.compute_dtype == Dtype::kFloat64 ||
      layout.class_count > int64_t{max_cluster_size} * max_row_bytes ||
      layout.class_count > tuning.max_contiguous_class_count)
    return {};
  const int pack_count = ceil_div(int(layout.class_count) + kPackSize - 1, kPackSize);
  const int thread_count = ceil_div(pack_count * kPackSize, tuning.sampler_classes_per_thread);

  CachedRowConfig config{1 << ceil_log2(std::min(ceil_div(thread_count, tuning.sampler_block_size),
                                                 max_cluster_size))};
  const int block_size =
      std::clamp(round_up(ceil_div(thread_count, config.cluster_size), kWarpSize),
                 tuning.sampler_min_block_size, tuning.sampler_block_size);
  config.packs_per_thread = ceil_div(pack_count, block_size * config.cluster_size) | 1;
  const int row_bytes = block_size * config.packs_per_thread * kVectorBytes;
  if (row_bytes > max_row_bytes) return {};

  config.weight_exponent = get_weight_exponent(layout.class_count);
  const int64_t block_count = layout.get_row_count() * config.cluster_size;
  config.replica_count = int(std::max<int64_t>(
      std::min(independent_sample_count / block_size,
               kBlocksPerMultiprocessor * device.multiprocessor_count / block_count),
      1));
  config.samples_per_replica = ceil_div(independent_sample_count, config.replica_count);
  return {{config,
           {block_count * config.replica_count, block_size,
            int(sizeof(CachedRowStorage)) + row_bytes, config.cluster_size}}};
}

class CachedRow {
  static constexpr int kPackSize = CachedRowConfig::kPackSize;

 public:
  // Starts to read the row. Positions outside it get `padding`.
  TORCHEXT_DEVICE CachedRow(const RowLayout& layout, const CachedRowConfig& config, float padding,
                            char* shared)
      : config_(config),
        shared_(*reinterpret_cast<CachedRowStorage*>(shared)),
        values_(reinterpret_cast<float*>(shared + sizeof(CachedRowStorage))),
        cluster(config.cluster_size, shared_.cluster) {
    const RowCoordinates coordinates =
        layout.unravel_row_index(get_cluster_index() / config.replica_count);
    if (get_thread_index() == 0) shared_.arguments.coordinates = coordinates;
    dispatch_storage<AnyUpTo32Bit>(layout.input.dtype, [&]<class StorageType>(StorageType) {
      start_loads<StorageType>(layout, coordinates, padding);
    });
    commit_copies();
  }

  TORCHEXT_DEVICE CachedRowStorage& get_storage() const { return shared_; }

  // Call this once, before anything below.
  TORCHEXT_DEVICE void wait_until_loaded() const {
    cluster.wait_until_started();
    wait_for_copies<0>();
    sync_block();  // Threads read what others loaded.
  }

  // Replaces the value of each class by f(value, load(class index), class index). Adjacent
  // threads take adjacent classes, so that their loads from global memory coalesce.
  template <class Load, class F>
  TORCHEXT_DEVICE void transform(int class_count, Load load, F f) const {
    const int step = get_block_size();
    TORCHEXT_UNROLL_BY(1)
    for (int first = get_thread_index(); first < step * get_segment_size();
         first += kPackSize * step) {
      const auto for_each_class = [&](auto visit) {
        TORCHEXT_UNROLL
        for (int i = 0; i < kPackSize; ++i) {
          const int offset = first + i * step, class_index = block_first_class_ + offset;
          if (class_index >= 0 && class_index < class_count) visit(i, values_[offset], class_index);
        }
      };
      // All the loads are in flight before the first is waited for.
      decltype(load(0)) loaded[kPackSize] = {};
      for_each_class([&](int i, float&, int class_index) { loaded[i] = load(class_index); });
      for_each_class([&](int i, float& x, int class_index) { x = f(x, loaded[i], class_index); });
    }
    sync_block();  // Threads read what others stored.
  }

  // NaN unless every value of the segment satisfies is_valid.
  template <class F>
  TORCHEXT_DEVICE float compute_thread_max(F is_valid) {
    bool has_invalid = false;
    thread_max_ = -infinity<float>();
    for_each_in_segment(get_thread_index(), [&](float x, int) {
      thread_max_ = maximum(thread_max_, x);
      has_invalid |= !is_valid(x);
    });
    return has_invalid ? quiet_nan<float>() : thread_max_;
  }

  // Calls f(sample index) for this thread's samples. Every block of the cluster gets the same ones.
  template <class F>
  TORCHEXT_DEVICE void for_each_sample(int64_t sample_count, F f) const {
    const int64_t begin = get_replica_index() * config_.samples_per_replica;
    const int64_t end = begin + config_.samples_per_replica;
    for (int64_t i = begin + get_thread_index(); i < end && i < sample_count; i += get_block_size())
      f(i);
  }

  TORCHEXT_DEVICE int get_replica_index() const {
    return get_cluster_index() % config_.replica_count;
  }

  // The next four are for HistogramSelect.

  template <class Predicate, class F>
  TORCHEXT_DEVICE void for_each(Predicate may_match, F f) const {
    if (may_match(thread_max_))
      for_each_in_segment(get_thread_index(), [&](float x, int) { f(x); });
  }

  TORCHEXT_DEVICE bool has_maxima(int64_t k) const {
    return k <= config_.cluster_size * get_block_size();
  }

  template <class F>
  TORCHEXT_DEVICE void for_each_maximum(int64_t, F f) const {
    f(thread_max_);
  }

  TORCHEXT_DEVICE int64_t find_tie_end_index(ThresholdCount<float> threshold,
                                             RowCluster& cluster) const {
    uint32_t tie_count = 0;
    for_each([&](float x) { return x >= threshold.value; },
             [&](float x) { tie_count += x == threshold.value; });
    int remaining_count = int(threshold.tie_count - cluster.scan(tie_count).exclusive),
        end_index = 0;
    if (remaining_count > 0 && remaining_count <= int(tie_count)) {
      for_each_in_segment(get_thread_index(), [&](float x, int class_index) {
        if (x == threshold.value && --remaining_count == 0) end_index = class_index + 1;
      });
    }
    // A row that fits in a cluster has fewer than 2**24 classes, so a float holds the index.
    return int(cluster.reduce(Range<float>{0, float(end_index)}).high);
  }

  // get_weight(value, class index) is an integer. With has_zero_weight, it is 0 throughout the
  // segment.
  template <class Weight>
  TORCHEXT_DEVICE void sum_segment_weights(Weight get_weight, bool has_zero_weight) {
    uint64_t weight = 0;
    if (!has_zero_weight)
      for_each_in_segment(get_thread_index(),
                          [&](float x, int class_index) { weight += get_weight(x, class_index); });
    shared_.segment_weights[get_thread_index()] = weight;
  }

  // Returns the row's weight. After this, no block accesses another's memory.
  TORCHEXT_DEVICE uint64_t scan_segments() {
    const uint64_t weight = shared_.segment_weights[get_thread_index()];
    const Prefix prefix = cluster.scan(weight);
    shared_.segment_ends[get_thread_index()] = prefix.exclusive + weight;
    if (get_thread_index() == 0) shared_.block_begin = prefix.exclusive;
    sync_block();  // The table is complete before any thread searches it.
    return total_weight_ = prefix.total;
  }

  // Inverts the cumulative distribution at `uniform`. The block that has the class calls
  // on_sample(class index, value).
  template <class Weight, class F>
  TORCHEXT_DEVICE void search(double uniform, Weight get_weight, F on_sample) const {
    uint64_t target = uint64_t(uniform * double(total_weight_));
    if (target >= total_weight_) target = total_weight_ - 1;
    int segment = 0, last = get_block_size() - 1;
    if (target < shared_.block_begin || target >= shared_.segment_ends[last]) return;
    while (segment < last) {
      const int middle = (segment + last) / 2;
      shared_.segment_ends[middle] > target ? last = middle : segment = middle + 1;
    }
    uint64_t end = shared_.segment_ends[segment] - shared_.segment_weights[segment];
    int offset = 0;
    for_each_in_segment(segment, [&](float x, int class_index) {
      end += get_weight(x, class_index);
      offset += end <= target;
    });
    offset += segment * get_segment_size();
    on_sample(block_first_class_ + offset, values_[offset]);
  }

  // Gives a class of this block the value 0. A barrier must follow.
  TORCHEXT_DEVICE void remove(int class_index, uint64_t weight) {
    const int offset = class_index - block_first_class_;
    values_[offset] = 0;
    shared_.segment_weights[offset / get_segment_size()] -= weight;
  }

  template <class F>
  TORCHEXT_DEVICE void for_each_in_segment(int segment, F f) const {
    const int begin = segment * get_segment_size();
    TORCHEXT_UNROLL_BY(1)
    for (int offset = begin; offset < begin + get_segment_size(); offset += kPackSize) {
      const auto words = load_words<kPackSize>(values_ + offset);
      TORCHEXT_UNROLL
      for (int i = 0; i < kPackSize; ++i)
        f(unpack<float>(words, i), block_first_class_ + offset + i);
    }
  }

 private:
  TORCHEXT_DEVICE uint32_t get_cluster_index() const {
    return uint32_t(get_block_index()) >> find_first_set(config_.cluster_size);
  }

  TORCHEXT_DEVICE int get_segment_size() const { return config_.packs_per_thread * kPackSize; }

  template <class StorageType>
  TORCHEXT_DEVICE void start_loads(const RowLayout& layout, const RowCoordinates& coordinates,
                                   float padding) {
    constexpr int kLoadsInFlight = 5, kPackWords = kPackSize * sizeof(StorageType) / 4,
                  kStep = kWarpSize * kPackSize;
    const TensorRef& input = layout.input;
    const StorageType* row = input.get_pointer<StorageType>(input.get_offset(coordinates));
    const int class_count = int(layout.class_count);
    // Starting a few classes early aligns every pack.
    block_first_class_ = (cluster.get_thread_rank() - get_thread_index()) * get_segment_size() -
                         int(reinterpret_cast<uintptr_t>(row) / sizeof(StorageType) % kPackSize);
    const int begin = get_warp_index() * kWarpSize * get_segment_size(),
              end = begin + kWarpSize * get_segment_size();
    const auto is_vector = [&](int offset) {
      const int first = block_first_class_ + offset;
      return offset < end && input.class_stride == 1 && first >= 0 &&
             first + kPackSize <= class_count;
    };
    const int lane_begin = begin + get_lane_index() * kPackSize;
    TORCHEXT_UNROLL_BY(1)
    for (int batch = lane_begin; batch < end; batch += kLoadsInFlight * kStep) {
      Words<kPackWords> words[kLoadsInFlight];
      TORCHEXT_UNROLL
      for (int j = 0; j < kLoadsInFlight; ++j) {
        const int offset = batch + j * kStep;
        if (!is_vector(offset)) continue;
        if constexpr (std::is_same_v<StorageType, float>) {
          copy_async<kVectorBytes>(values_ + offset, row + block_first_class_ + offset);
        } else {
          words[j] = load_words<kPackWords>(row + block_first_class_ + offset);
        }
      }
      TORCHEXT_UNROLL
      for (int j = 0; j < kLoadsInFlight && !std::is_same_v<StorageType, float>; ++j) {
        if (!is_vector(batch + j * kStep)) continue;
        float values[kPackSize];
        TORCHEXT_UNROLL
        for (int i = 0; i < kPackSize; ++i) values[i] = unpack<StorageType>(words[j], i);
        store_words(values_ + batch + j * kStep, pack<float, kPackSize>(values));
      }
    }
    TORCHEXT_UNROLL_BY(1)
    for (int offset = lane_begin; offset < end; offset += kStep) {
      if (is_vector(offset)) continue;
      TORCHEXT_UNROLL
      for (int i = offset; i < offset + kPackSize; ++i) {
        const int class_index = block_first_class_ + i;
        values_[i] = class_index >= 0 && class_index < class_count
                         ? convert<float>(row[class_index * input.class_stride])
                         : padding;
      }
    }
  }

  const CachedRowConfig& config_;
  CachedRowStorage& shared_;
  float* values_;
  int block_first_class_;
  float thread_max_;
  uint64_t total_weight_;

 public:
  RowCluster cluster;
};

}  // namespace torchext
