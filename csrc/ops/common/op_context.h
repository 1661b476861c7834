// One operator call: it binds tensors to the TensorRefs of a functor's parameters, after checking
// them against the input's rows, and launches the functor.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <memory>

#include "math/common/loss_reduction.h"
#include "ops/common/allocation.h"
#include "ops/common/data_error_log.h"
#include "ops/common/registration.h"
#include "ops/common/row_geometry.h"

namespace torchext {

// The parameters must stay at their address from the first binding to the last launch.
class OpContext final : public DeviceContext {
 public:
  // Binds `input` to params.input, with the classes along `dim`.
  OpContext(RowLayout& params, const Tensor& input, const char* name, int64_t dim);
  OpContext(RowParams& params, const Tensor& input, const char* name, int64_t dim);

  const TensorArg& get_input() const { return input_; }
  int get_class_dim() const { return geometry_.get_class_dim(); }
  int64_t get_row_count() const { return geometry_.get_row_count(); }
  // Final once every tensor of the input's shape is bound, so bind those first.
  Dtype get_compute_dtype() const { return layout_.compute_dtype; }

  // Floating, in the input's shape.
  void bind_input_shaped(TensorRef& ref, const TensorArg& tensor);
  // Of the input's rank, with the input's size or 1 in each dimension.
  void bind_broadcast(TensorRef& ref, const TensorArg& tensor);
  // Bytes that broadcast to the input's shape, or a vector of them with one for each class.
  void bind_mask(TensorRef& ref, const OptionalTensor& mask);
  // From 1 to word_count int32 words for each row, with broadcasting, or one vector of them.
  void bind_bitmask(TensorRef& ref, const OptionalTensor& bitmask, int64_t word_count);
  // A floating vector with an element for each class.
  void bind_class_vector(TensorRef& ref, const OptionalTensor& tensor, const char* name);
  // One value for each row, with broadcasting. Without a tensor, every row gets `value`.
  void bind_per_row_float(TensorRef& ref, const OptionalTensor& tensor, const char* name,
                          double value = 0);
  void bind_per_row_integer(TensorRef& ref, const OptionalTensor& tensor, const char* name,
                            int64_t value = 0);
  void bind_row_mask(RowParams& params, const OptionalTensor& row_mask);
  // Class indices in the row shape, or optionally with several along the class dimension.
  void bind_labels(RowParams& params, const TensorArg& labels, int64_t ignore_index,
                   bool allow_multiple_indices = false);
  // In the shape of the labels.
  void bind_per_label(TensorRef& ref, const TensorArg& tensor, int64_t label_count);
  // count_per_row values for each row, rows in order, in memory that the caller has sized.
  void bind_contiguous(TensorRef& ref, void* data, Dtype dtype, int64_t count_per_row = 1);
  // What allocate_statistics returned in the forward pass.
  void bind_statistics(const StatisticList& refs, const TensorArg& statistics, int extra_count = 0);

  // These allocate an output and bind it.
  // In the memory format and by default the dtype of `like`, which has the input's shape.
  Tensor allocate_like(TensorRef& ref, const TensorArg& like, std::optional<Dtype> dtype = {});
  // In the row shape, followed by count_per_row if given. The default is the compute dtype.
  Tensor allocate_per_row(TensorRef& ref, std::optional<Dtype> dtype = {},
                          std::optional<int64_t> count_per_row = {});
  // A vector of each statistic for all rows in turn, and then extra_count more values.
  Tensor allocate_statistics(const StatisticList& refs, int extra_count = 0);

  // Calls f() until every row is processed, and then throws if a kernel found invalid data.
  template <class F>
  void launch(F f, int64_t min_inner_row_count = 0) {
    const int64_t launch_count = geometry_.coalesce_dims(layout_, min_inner_row_count);
    for (int64_t i = 0; i < launch_count; ++i) {
      if (launch_count > 1) geometry_.set_outer_offsets(layout_, i);
      f();
    }
    errors_.throw_if_any(geometry_.get_row_shape(), *label_bound_);
  }

  // The same, for an f that computes vectors of short rows, as launch_row_op does.
  template <class F>
  void launch_rows(F f) {
    launch(f, get_min_inner_row_count(layout_.class_count));
  }

  template <class Op>
  void run(const Op& op) {
    launch_rows([&] { launch_row_op(op, *this); });
  }

  // For a functor that adds no fields to `params`.
  template <class Op, class Params>
  void run_as(const Params& params) {
    launch_rows([&] { launch_row_op(Op{params}, *this); });
  }

  void retain(Tensor temporary) { temporaries_.push_back(std::move(temporary)); }
  void* allocate(size_t bytes) override;
  int get_device_index() const override { return input_.device_index; }

 private:
  void bind_strided(TensorRef& ref, const TensorArg& tensor, bool has_class_dim);
  void bind_vector(TensorRef& ref, const TensorArg& tensor);
  void bind_per_row(TensorRef& ref, const TensorArg& tensor);
  void bind_statistic_data(const StatisticList& refs, void* data);
  int64_t get_statistics_size(const StatisticList& refs, int extra_count) const;

  RowLayout& layout_;
  const int64_t* label_bound_ = &layout_.class_count;  // For error messages.
  TensorArg input_;
  RowGeometry geometry_;
  std::optional<torch::stable::accelerator::DeviceGuard> device_guard_;
  DataErrorLog errors_;
  std::vector<Tensor> temporaries_;
  std::unique_ptr<char[]> small_temporary_;
};

}  // namespace torchext
