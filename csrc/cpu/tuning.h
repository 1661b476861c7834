// Every threshold that selects a CPU schedule or divides work among threads. `python bench sweep`
// shows the effect of a change on row kernels, and `python bench core` that on the samplers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchext {

// Threads. Costs are in units of the time for one element.

// Waking the other threads takes about this long.
inline constexpr int64_t kGrainSize = 8192;
inline constexpr int64_t kMinParallelCost = 2 * kGrainSize;
// Threads share a row if it costs this much, and whole rows would exceed this ratio of the longest
// thread's time to the mean.
inline constexpr int64_t kMinSplitCost = 4 * kGrainSize;
inline constexpr double kMaxLoadImbalance = 1.125;
inline constexpr int64_t kLabelCost = 4;
inline constexpr int64_t kScalarStepCost = 16;  // It is the cost of one step of for_each_row.
// A thread frees a larger workspace after each task.
inline constexpr size_t kMaxRetainedWorkspaceBytes = 16 << 20;

// Prefetching.

inline constexpr int kCacheLineBytes = 64;
// Far enough ahead of a stream to cover the latency of memory.
inline constexpr int kPrefetchDistanceBytes = 8192;
// Per-row operands advance slowly, so a few batches suffice.
inline constexpr int kPerRowPrefetchDistanceBytes = 1024;
inline constexpr int kSamplerPrefetchClassCount = 1024;
// Above this ratio of row stride to row length, prefetching adjacent rows would mostly load gaps.
inline constexpr int kMaxPrefetchedStrideRatio = 2;

// The choice of schedule.

// Up to this many classes, transposing costs less than horizontal reductions. Both are halved for
// 16-byte vectors.
inline constexpr int kMaxOuterClassCount = 64;
// For float32 without a maximum, which InnerVectorized neither stages nor waits for.
inline constexpr int kMaxLightOuterClassCount = 40;
// With a larger stride, a vector of classes would use too little of each cache line, and the rows
// between them fill a third of a wide vector. It is halved for float64 and for 16-byte vectors.
inline constexpr int kMaxInnerClassStride = 10;

// Fewer short rows than this leave most of a wide vector empty, so a batch takes its rows along the
// next dimension instead.
inline constexpr int kMinInnerRowCount = 14;

// InnerVectorized.

// Of wide vectors. A few operands' tiles fit in L1 together. Rows are grouped if a tile holds a
// group.
inline constexpr int kInnerTileVectorCount = 64;
// With two passes, a batch should still be in L1 for the second.
inline constexpr int kMaxTwoPassBatchBytes = 16384;
inline constexpr int64_t kMaxOnePassBatchElementCount = 4 * kGrainSize;
// A parallel call takes smaller batches before it leaves threads idle.
inline constexpr int kMinParallelBatchCount = 8;
// Longer rows compute their exponentials again, which bounds the workspace.
inline constexpr int64_t kMaxExpCacheClassCount = 1 << 20;

// OuterVectorized.

// Eight cache lines of a strided class are read together.
inline constexpr int kMaxBatchBytesPerClass = 512;
// Of one operand in a batch of short rows, which should still be in L1 for the second pass.
inline constexpr int kMaxOuterTwoPassBytes = 8192;
// Up to this, comparing the labels with each class is faster than a store for each row.
inline constexpr int kMaxComparedClassCount = 40;
inline constexpr int kMinOuterPrefetchDistanceBytes = 4096;
// A batch of strided classes fits in L2 between the two passes.
inline constexpr int kMaxCachedClassCount = 2048;
// The cache can hold the next batch until its use. Longer rows prefetch their next tile instead.
inline constexpr int kMaxBatchPrefetchClassCount = 256;

// Labels.

// With this many adjacent labels in a row, a vector has one row's labels instead of one label of
// several rows.
inline constexpr int kMinVectorizedLabelCount = 8;
// Up to this ratio, a sum for each class is faster than sorting the labels by tile.
inline constexpr int kMaxDenseClassesPerLabel = 4;

// ShortRows, which takes one pass over the classes for each rank.

inline constexpr int kMaxShortSamplerClassCount = 32;
inline constexpr int kMaxShortArgmaxClassCount = 192;
inline constexpr int kMaxShortTopStepCount = 1024;  // It limits k times the class count.

// top_log_probs sorts all classes unless it has this many for each rank, and this many more.

inline constexpr int kMinSelectedClassesPerRank = 3;
inline constexpr int kMinSelectedClassCount = 64;

// Samplers.

inline constexpr int kSegmentSize = 256;
inline constexpr int64_t kSampleCost = 64;
inline constexpr int64_t kCdfSampleCost = 32;
// Of a segment's maximum or plain sum, of its exponentials, and of those after a threshold.
inline constexpr int64_t kSegmentScanCost = 64;
inline constexpr int64_t kSegmentExpCost = 256;
inline constexpr int64_t kFilteredSegmentExpCost = 128;
// A full CDF is faster than a sum tree for a short row, or with few classes for each sample.
inline constexpr int kMaxShortCdfClassCount = 48;
inline constexpr int kMaxCdfClassesPerSample = 32;
// Without replacement, a random key for each class is faster than a tree up to this ratio.
inline constexpr int kMaxKeyedClassesPerSample = 24;
// For fewer samples from a short row, a linear search costs less than building a guide table.
inline constexpr int kMinGuidedSampleCount = 32;
inline constexpr int kMinVectorizedSampleCount = 4;
// From this many samples on, listing the classes that top-k keeps is faster than searching the row.
inline constexpr int kMinListedSampleCount = 8;

}  // namespace torchext
