// The host's calls into CUDA, for a device's limits and for launches. Only primitives.h includes
// this header, so the emulator replaces both.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "backend.h"
#include "cuda/launch_shape.h"

namespace torchext {

inline constexpr char kDispatchKey[] = "CUDA";

inline void check_cuda_status(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// __grid_constant__ lets references into the parameter stay in constant memory.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kMaxBlockSize, Kernel::kMinBlockCount)
    run_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ __align__(16) char shared_memory[];
  kernel(shared_memory);
}

// Setting the device again would replace a context that the caller chose, such as a green one.
inline void select_device(int device_index) {
  int current_index = 0;
  check_cuda_status(cudaGetDevice(&current_index));
  if (current_index != device_index) check_cuda_status(cudaSetDevice(device_index));
}

template <class Kernel>
void allow_shared_bytes(int byte_count) {
  check_cuda_status(cudaFuncSetAttribute(run_kernel<Kernel>,
                                         cudaFuncAttributeMaxDynamicSharedMemorySize, byte_count));
}

struct EmptyKernel {
  static constexpr int kMaxBlockSize = 512, kMinBlockCount = 1;
  __device__ void operator()(char*) const {}
};

inline DeviceInfo query_device(int device_index, cudaStream_t stream) {
  DeviceInfo info{};
  check_cuda_status(cudaDeviceGetAttribute(&info.multiprocessor_count,
                                           cudaDevAttrMultiProcessorCount, device_index));
  check_cuda_status(cudaDeviceGetAttribute(&info.max_shared_bytes,
                                           cudaDevAttrMaxSharedMemoryPerBlockOptin, device_index));
  // A new GPU may be running code that was compiled for an old one.
  cudaFuncAttributes attributes;
  check_cuda_status(cudaFuncGetAttributes(&attributes, run_kernel<EmptyKernel>));
  info.max_cluster_size = 1;
  if (attributes.ptxVersion < 90) return info;

  // A partition of a GPU, or a green context of the stream, can have smaller clusters. This
  // requests blocks that fill a multiprocessor.
  allow_shared_bytes<EmptyKernel>(info.max_shared_bytes);
  const cudaLaunchConfig_t config{dim3(kMaxClusterSize), dim3(EmptyKernel::kMaxBlockSize),
                                  size_t(info.max_shared_bytes), stream};
  int cluster_size = 1;
  check_cuda_status(
      cudaOccupancyMaxPotentialClusterSize(&cluster_size, run_kernel<EmptyKernel>, &config));
  info.max_cluster_size = std::bit_floor(unsigned(std::clamp(cluster_size, 1, kMaxClusterSize)));
  return info;
}

inline cudaStream_t get_stream(const DeviceContext& context) {
  return static_cast<cudaStream_t>(get_current_stream(context.get_device_index()));
}

// The driver is not linked, so that the library also loads on a machine without one.
template <class Function>
Function* find_driver_function(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return reinterpret_cast<Function*>(dlsym(driver, name));
}

// Unlike a handle, an ID is never reused. It is 0 for the default stream of a thread that has no
// context yet, whose launch then takes the device's primary context.
inline uint64_t get_context_id(cudaStream_t stream) {
  static const auto get_context = find_driver_function<decltype(cuStreamGetCtx)>("cuStreamGetCtx");
  static const auto get_id = find_driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  CUcontext context = nullptr;
  unsigned long long id = 0;
  if (get_context(stream, &context) == CUDA_SUCCESS) get_id(context, &id);
  return id;
}

// The limits of a launch on the current stream.
inline DeviceInfo get_device_info(const DeviceContext& context) {
  static std::mutex mutex;
  static std::map<std::pair<int, uint64_t>, DeviceInfo> cache;
  const int device_index = context.get_device_index();
  select_device(device_index);
  const cudaStream_t stream = get_stream(context);
  const std::pair key{device_index, get_context_id(stream)};
  const std::lock_guard lock(mutex);
  if (!cache.contains(key)) cache[key] = query_device(device_index, stream);
  return cache[key];
}

template <class Kernel>
void launch_kernel(const Kernel& kernel, const LaunchShape& shape, const DeviceContext& context) {
  select_device(context.get_device_index());
  // Always the device's limit, so that concurrent callers cannot lower it for each other.
  if (shape.shared_bytes > kDefaultMaxSharedBytes)
    allow_shared_bytes<Kernel>(get_device_info(context).max_shared_bytes);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(shape.cluster_size), 1, 1};
  const cudaLaunchConfig_t config{dim3(shape.block_count),
                                  dim3(shape.block_size),
                                  size_t(shape.shared_bytes),
                                  get_stream(context),
                                  &cluster,
                                  shape.cluster_size > 1};
  check_cuda_status(cudaLaunchKernelEx(&config, run_kernel<Kernel>, kernel));
}

}  // namespace torchext
