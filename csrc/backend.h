// The interface between the operators (ops/), which see tensors, and a backend (cpu/ or cuda/),
// which sees pointers. Each shared library is the operators linked with one backend.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchext {

// Defined by ops/.

// What a backend can use during one operator call.
class DeviceContext {
 public:
  // Device memory from PyTorch's allocator, which is freed when the operator returns.
  virtual void* allocate(size_t bytes) = 0;
  virtual int get_device_index() const = 0;

  // Set during the forward pass of a loss with a mean or a sum.
  struct PendingReduction* pending_reduction = nullptr;

 protected:
  ~DeviceContext() = default;
};

// PyTorch's thread pool, and its current CUDA stream.
int get_thread_count();
void run_on_thread_pool(int64_t count, int64_t grain_size, void (*body)(int64_t, int64_t, void*),
                        void* closure);
void* get_current_stream(int device_index);

[[noreturn]] void throw_out_of_memory();

// Defined by each backend.

const char* get_dispatch_key();
const char* get_backend_description();

// launch_row_op is slow for fewer rows than this along the first row dimension.
int64_t get_min_inner_row_count(int64_t class_count);

// Whether add_at_labels needs SortedLabels.
bool should_sort_labels(int64_t label_count, int64_t class_count);

// Op is a functor of core/row_op.h.
template <class Op>
void launch_row_op(const Op& op, DeviceContext& context);

// F is a RowLayout. Calls f(row) for every row in parallel, and each call has `step_count` steps.
template <class F>
void for_each_row(const F& f, int64_t step_count, DeviceContext& context);

// Reports the invalid data that launch_penalties would, but writes nothing.
void check_penalties(const struct PenaltyParams& params);
void launch_penalties(const struct PenaltyParams& params, DeviceContext& context);

void launch_top_log_probs(const struct TopLogProbParams& params, DeviceContext& context);

void launch_sampler(const struct MultinomialParams& params, DeviceContext& context);
void launch_sampler(const struct LogitSamplingParams& params, DeviceContext& context);
void launch_cap_and_mask(const struct CapAndMaskParams& params, DeviceContext& context);

}  // namespace torchext

// Compiles a functor's kernels, in cpu/<op>.cpp and cuda/<op>.cu.
#define TORCHEXT_INSTANTIATE_ROW_OP(...) \
  template void torchext::launch_row_op(const torchext::__VA_ARGS__&, torchext::DeviceContext&)
