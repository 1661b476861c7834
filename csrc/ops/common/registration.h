// Registers this library's kernels for operators whose schemas the Python package defines.
#pragma once

#include <torch/csrc/stable/library.h>

#include <stdexcept>
#include <string>

#include "backend.h"
#include "ops/common/direct_call.h"

// Takes a sequence of TORCHEXT_KERNEL(function), each named like its operator.
#define TORCHEXT_REGISTER(...)                                                                     \
  static const torch::stable::detail::StableTorchLibraryInit C10_ANONYMOUS_VARIABLE(registration)( \
      torch::stable::detail::StableLibrary::Kind::IMPL,                                            \
      [](torch::stable::detail::StableLibrary& library) { library __VA_ARGS__; }, "torchext",      \
      torchext::get_dispatch_key(), __FILE__, __LINE__)
#define TORCHEXT_KERNEL(name) TORCHEXT_NAMED_KERNEL(#name, &name)
#define TORCHEXT_NAMED_KERNEL(name, function)                                 \
  .impl(register_direct_kernel(name, make_direct_kernel<function>(function)), \
        call_boxed<TORCH_BOX(function)>)

namespace torchext {

// PyTorch's mapping from C++ to Python exception types differs between versions, so the message
// starts with the name of the Python type, which torchext/_autograd.py restores.
template <void (*kKernel)(StableIValue*, uint64_t, uint64_t)>
void call_boxed(StableIValue* stack, uint64_t argument_count, uint64_t output_count) {
  try {
    kKernel(stack, argument_count, output_count);
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(std::string("ValueError: ") + error.what());
  } catch (const std::out_of_range& error) {
    throw std::runtime_error(std::string("IndexError: ") + error.what());
  }
}

}  // namespace torchext
