// Everything that the kernels use of CUDA itself. tests/cuda_emulator has an emulated version of
// this header, with which the same kernels run on a CPU.
//
// Every warp-level call names the full warp, so all 32 threads must reach it together.
#pragma once

#include "core/dtype.h"
#include "cuda/runtime.h"

#define TORCHEXT_DEVICE __device__ __forceinline__

namespace torchext {

TORCHEXT_DEVICE int get_thread_index() { return threadIdx.x; }
TORCHEXT_DEVICE int get_block_size() { return blockDim.x; }
TORCHEXT_DEVICE int get_block_index() { return blockIdx.x; }

TORCHEXT_DEVICE void sync_block() { __syncthreads(); }
TORCHEXT_DEVICE void sync_warp() { __syncwarp(); }
TORCHEXT_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

template <class T>
TORCHEXT_DEVICE T shuffle_index(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

template <class T>
TORCHEXT_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

TORCHEXT_DEVICE uint32_t atomic_add(uint32_t* total, uint32_t term) {
  return atomicAdd(total, term);
}

TORCHEXT_DEVICE uint64_t atomic_add(uint64_t* total, uint64_t term) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(total), term);
}

TORCHEXT_DEVICE uint64_t compare_and_swap(uint64_t* word, uint64_t expected, uint64_t desired) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), expected, desired);
}

// Orders this thread's earlier and later global accesses for every thread of the device.
TORCHEXT_DEVICE void fence_device() { __threadfence(); }

// Clusters. Code for older architectures is never launched with one: see DeviceInfo.
#if __CUDA_ARCH__ >= 900
// Promises only that this thread has started, and orders no memory access.
TORCHEXT_DEVICE void arrive_cluster_relaxed() { __cluster_barrier_arrive_relaxed(); }
TORCHEXT_DEVICE void arrive_cluster() { __cluster_barrier_arrive(); }
TORCHEXT_DEVICE void wait_cluster() { __cluster_barrier_wait(); }

// The same shared variable in another block of the cluster.
template <class T>
TORCHEXT_DEVICE T* map_to_block(T* address, int block_rank) {
  return static_cast<T*>(__cluster_map_shared_rank(address, block_rank));
}
#else
TORCHEXT_DEVICE void arrive_cluster_relaxed() {}
TORCHEXT_DEVICE void arrive_cluster() {}
TORCHEXT_DEVICE void wait_cluster() {}

template <class T>
TORCHEXT_DEVICE T* map_to_block(T* address, int) {
  return address;
}
#endif

// N words that move in one access, at an address that is a multiple of their size.
template <int N>
struct alignas(4 * N) Words {
  uint32_t at[N];
};

template <int N>
TORCHEXT_INLINE Words<N> load_words(const void* source) {
  return *static_cast<const Words<N>*>(source);
}

template <int N>
TORCHEXT_INLINE void store_words(void* destination, Words<N> words) {
  *static_cast<Words<N>*>(destination) = words;
}

// Starts a copy from global to shared memory that occupies no register. The calling thread may read
// the destination once wait_for_copies has covered the copy's group. The condition is a predicate,
// because a branch around each copy would cost more instructions than the copy.
template <int kBytes>
TORCHEXT_DEVICE void copy_async(void* destination, const void* source, bool condition = true) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(destination);
#define TORCHEXT_COPY_ASYNC(cache_level)                                        \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." cache_level \
               ".shared.global [%0], [%1], %2; }" ::"r"(address),               \
               "l"(source), "n"(kBytes), "r"(int(condition))                    \
               : "memory")
  if constexpr (kBytes == 16) {
    TORCHEXT_COPY_ASYNC("cg");
  } else {
    TORCHEXT_COPY_ASYNC("ca");
  }
#undef TORCHEXT_COPY_ASYNC
#else
  if (condition) store_words(destination, load_words<kBytes / 4>(source));
#endif
}

// Closes a group of copies, which may be empty.
TORCHEXT_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's newest kPendingCount groups.
template <int kPendingCount>
TORCHEXT_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingCount) : "memory");
#endif
}

// Hides a value from the optimizer, which would otherwise compute everything that depends on it
// ahead of the loop over tiles, and hold the results in registers.
TORCHEXT_INLINE int64_t prevent_hoisting(int64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(value));
#endif
  return value;
}

// Makes the optimizer keep an integer or a global address, instead of deriving it for each use.
template <class T>
TORCHEXT_INLINE T keep_in_register(T value) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(value));
  if constexpr (std::is_pointer_v<T>) __builtin_assume(__isGlobal(value));
#endif
  return value;
}

// The index of the lowest set bit, or -1.
TORCHEXT_INLINE int find_first_set(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ffs(bits) - 1;
#endif
}

// The larger of each half of two pairs of a 16-bit type. As in fmax, a number wins over NaN.
template <class T>
TORCHEXT_INLINE uint32_t max_pair(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  const Pair pair = __hmax2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
  return reinterpret_cast<const uint32_t&>(pair);
}

// Rounds two floats to a 16-bit type with one instruction.
template <class T>
TORCHEXT_INLINE uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

}  // namespace torchext
