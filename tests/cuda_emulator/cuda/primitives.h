// The emulated version of csrc/cuda/primitives.h. It comes first on the include path, so the
// unchanged kernels run on a CPU, with their threads as fibers.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <source_location>
#include <string>

#include "backend.h"
#include "cuda/launch_shape.h"

#define TORCHEXT_DEVICE inline

namespace torchext {

// No tensor has this key. The tests redirect calls on CPU tensors to it.
inline constexpr char kDispatchKey[] = "PrivateUse1";

namespace emulator {

struct Launch {
  LaunchShape shape;
  int max_block_size;
  const char* name;
  std::string details;  // For the launch log, as `key=value` words.
  std::function<void(char* shared)> body;
};

// Throws if the kernel breaks a rule.
void run(const Launch& launch);

// Waits for the rest of the warp, which must make the same call, and returns each lane's value.
const uint64_t* exchange(uint64_t value, int call_id);

void check_alignment(const void* address, int byte_count);
void start_copy(void* destination, const void* source, int byte_count);
void complete_copies(int pending_group_count);
void* map_to_block(void* address, int block_rank);

}  // namespace emulator

int get_thread_index();
int get_block_size();
int get_block_index();
void sync_block(std::source_location location = std::source_location::current());
void arrive_cluster();
void wait_cluster();
void commit_copies();
DeviceInfo get_device_info(const DeviceContext& context);

inline void arrive_cluster_relaxed() { arrive_cluster(); }
inline void sync_warp() { emulator::exchange(0, __LINE__); }
inline void fence_device() {}

template <class T>
T* map_to_block(T* address, int block_rank) {
  return static_cast<T*>(emulator::map_to_block(address, block_rank));
}

inline uint32_t ballot(bool vote) {
  const uint64_t* votes = emulator::exchange(vote, __LINE__);
  uint32_t bits = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <class T>
T shuffle_index(T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, emulator::exchange(bits, __LINE__) + lane % kWarpSize, sizeof(T));
  return value;
}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle_index(value, (get_thread_index() % kWarpSize) ^ lane_mask);
}

template <class T>
T atomic_add(T* total, std::type_identity_t<T> term) {
  return (*total += term) - term;
}

inline uint64_t compare_and_swap(uint64_t* word, uint64_t expected, uint64_t desired) {
  const uint64_t previous = *word;
  if (previous == expected) *word = desired;
  return previous;
}

template <int N>
struct Words {
  uint32_t at[N];
};

template <int N>
Words<N> load_words(const void* source) {
  emulator::check_alignment(source, 4 * N);
  Words<N> words;
  std::memcpy(&words, source, 4 * N);
  return words;
}

template <int N>
void store_words(void* destination, Words<N> words) {
  emulator::check_alignment(destination, 4 * N);
  std::memcpy(destination, &words, 4 * N);
}

template <int kBytes>
void copy_async(void* destination, const void* source, bool condition = true) {
  if (condition) emulator::start_copy(destination, source, kBytes);
}

template <int kPendingCount>
void wait_for_copies() {
  emulator::complete_copies(kPendingCount);
}

inline int64_t prevent_hoisting(int64_t value) { return value; }
inline int find_first_set(uint32_t bits) { return bits ? std::countr_zero(bits) : -1; }

template <class T>
T keep_in_register(T value) {
  return value;
}

template <class T>
uint32_t round_pair(float low, float high) {
  return T(low).x | uint32_t{T(high).x} << 16;
}

template <class T>
uint32_t max_pair(uint32_t a, uint32_t b) {
  const auto compute_max = [=](int shift) {
    const T x(uint16_t(a >> shift), T::from_bits()), y(uint16_t(b >> shift), T::from_bits());
    return std::fmax(float(x), float(y));
  };
  return round_pair<T>(compute_max(0), compute_max(16));
}

template <class Kernel>
void launch_kernel(const Kernel& kernel, const LaunchShape& shape, const DeviceContext&) {
  std::string details;
  const auto add_detail = [&](const char* key, int64_t value) {
    details += std::string(" ") + key + "=" + std::to_string(value);
  };
  if constexpr (requires { kernel.config.stage_count; }) {
    add_detail("group_size", kernel.config.group_size);
    add_detail("stage_count", kernel.config.stage_count);
    add_detail("has_shifted_output", kernel.config.has_shifted_output);
  } else if constexpr (requires { kernel.config.is_dense; }) {
    add_detail("group_size", 1 << kernel.config.threads.log2_group_size);
    add_detail("is_dense", kernel.config.is_dense);
  } else if constexpr (requires { kernel.config.split_count; }) {
    add_detail("group_size", 1 << kernel.config.log2_group_size);
    add_detail("is_interleaved", kernel.config.is_interleaved);
    add_detail("split_count", kernel.config.split_count);
  }
  emulator::run({shape, Kernel::kMaxBlockSize, typeid(Kernel).name(), details,
                 [&](char* shared) { kernel(shared); }});
}

}  // namespace torchext
