// Every threshold that selects a CUDA kernel or its launch configuration. The row count changes
// no row's order of additions, except in multinomial, whose samples depend on a row's position.
//
// `python bench/tune.py` times other values on a GPU, through torchext_set_tuning.
#pragma once

namespace torchext {

// clang-format off
#define TORCHEXT_TUNING(X)                                                                         \
  /* 0 selects the variants with options throughout. */                                            \
  X(uses_typed_variants, 1)                                                                        \
  /* Contiguous rows. Bytes of staged input for each thread, by the operator's passes. */          \
  X(reduce_bytes_per_thread, 384)                                                                  \
  X(map_bytes_per_thread, 128)                                                                     \
  X(cached_bytes_per_thread, 256)                                                                  \
  /* A row is spread over more blocks once a block would exceed this size. */                      \
  X(reduce_block_size, 256)                                                                        \
  X(map_block_size, 256)                                                                           \
  X(cached_block_size, 256)                                                                        \
  /* Many labels reduce the threads of a backward pass to no fewer than this for each row. */      \
  X(min_map_thread_count, 512)                                                                     \
  /* The size of a block that holds several rows. */                                               \
  X(multi_row_block_size, 128)                                                                     \
  /* A block caches this much of a row for the second pass, and reads the rest again from L2. */   \
  X(max_cached_bytes, 72 * 1024)                                                                   \
  X(max_cluster_size, 8)                                                                           \
  /* Longer rows need more blocks than a cluster has. 0 selects the general kernel throughout. */  \
  X(max_contiguous_class_count, 1 << 21)                                                           \
  /* Unaligned rows that are shorter than this are staged as batches of rows. */                   \
  X(min_unaligned_class_count, 128)                                                                \
  /* Batches of rows, and the general kernel. */                                                   \
  X(batch_block_size, 256)                                                                         \
  X(max_batch_bytes, 72 * 1024)                                                                    \
  X(classes_per_thread, 32)                                                                        \
  X(classes_per_thread_in_split, 64)                                                               \
  X(max_split_count, 512)                                                                          \
  /* With up to this many rows, a loss's last warp computes the mean. */                           \
  X(max_fused_mean_row_count, 1024)                                                                \
  /* The single-launch sampler. */                                                                 \
  X(sampler_classes_per_thread, 36)                                                                \
  X(sampler_block_size, 512)                                                                       \
  X(sampler_min_block_size, 128)                                                                   \
  /* multinomial takes the general kernels for more rows than this of fewer classes than this. */  \
  X(max_short_multinomial_row_count, 2048)                                                         \
  X(min_multinomial_class_count, 2048)
// clang-format on

struct Tuning {
#define TORCHEXT_DECLARE(name, value) int name = value;
  TORCHEXT_TUNING(TORCHEXT_DECLARE)
#undef TORCHEXT_DECLARE
};

inline Tuning tuning;

}  // namespace torchext
