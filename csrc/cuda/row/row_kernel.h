// Runs a functor of core/row_op.h on a GPU: selects the kernel for the rows' layout, and its
// variant for their dtypes and options.
#pragma once

#include "cuda/row/batch_kernel.h"
#include "cuda/row/contiguous_kernel.h"

namespace torchext {

// Calls launch_typed<T>() and returns true if the functor has a variant for one dtype and default
// options that serves this call. vectorized_mask has the operands that can move as vectors.
template <class Op, class F>
bool try_typed_variant(const Op& op, const OpTraits& traits, uint32_t vectorized_mask,
                       F launch_typed) {
  if constexpr (Op::kHasTypedKernels) {
    if (tuning.uses_typed_variants && has_default_options(op) &&
        !(traits.find_present() & traits.primary_mask & ~vectorized_mask)) {
      dispatch_storage<AnyUpTo32Bit>(op.input.dtype, launch_typed);
      return true;
    }
  }
  return false;
}

template <class Op>
void dispatch_contiguous(const Op& op, const OpTraits& traits, int pack_size,
                         DeviceContext& context) {
  const uint32_t aligned_mask = find_aligned(traits, get_phase(op.input, pack_size), pack_size);
  const auto launch_typed = [&]<class StorageType>(StorageType) {
    launch_contiguous_kernel<Op, StorageType, false>(op, traits, context);
  };
  // The pack size sets the order of additions, so it is the same with and without options.
  const bool has_float32 = traits.has_operand_of(Dtype::kFloat32);
  const bool is_mixed = has_float32 && op.input.dtype != Dtype::kFloat32;
  if (!is_mixed && op.sizes[1] == 1 && try_typed_variant(op, traits, aligned_mask, launch_typed))
    return;
  has_float32 ? launch_contiguous_kernel<Op, AnyUpTo32Bit, true>(op, traits, context)
              : launch_contiguous_kernel<Op, Any16Bit, true>(op, traits, context);
}

// Returns false if neither vectorized kernel supports the rows.
template <class Op>
bool try_vectorized_kernels(const Op& op, const OpTraits& traits, DeviceContext& context) {
  if (traits.has_operand_of(Dtype::kFloat64) || op.class_count == 0 ||
      op.class_count > tuning.max_contiguous_class_count)
    return false;
  const int pack_size = kVectorBytes / get_element_size(op.input.dtype);
  if (op.input.class_stride == 1 &&
      (op.class_count % pack_size == 0 || op.class_count >= tuning.min_unaligned_class_count)) {
    dispatch_contiguous(op, traits, pack_size, context);
    return true;
  }
  const BatchConfig config = make_batch_config(traits, get_device_info(context));
  if (!config.buffered_mask) return false;
  const auto launch_typed = [&]<class StorageType>(StorageType) {
    launch_batch_kernel<Op, StorageType, false>(op, config, context);
  };
  if (!try_typed_variant(op, traits, config.buffered_mask, launch_typed))
    launch_batch_kernel<Op, AnyUpTo32Bit, true>(op, config, context);
  return true;
}

template <class Op>
void launch_row_op(const Op& op, DeviceContext& context) {
  check_row_op<Op>();
  const OpTraits traits = make_op_traits(op);
  if constexpr (Op::kVectorizable) {
    if (op.compute_dtype == Dtype::kFloat32 && try_vectorized_kernels(op, traits, context)) return;
  }
  dispatch_compute_dtype(op, [&]<class ComputeType>(ComputeType) {
    launch_strided_kernel<Op, ComputeType>(op, traits, context);
  });
}

}  // namespace torchext
