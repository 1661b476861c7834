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
// The same for a function whose first parameter is a record, whose fields end the schema.
#define TORCHEXT_RECORD_KERNEL(name) TORCHEXT_NAMED_KERNEL(#name, &FlatSignature<&name>::call)
#define TORCHEXT_NAMED_KERNEL(name, function)                                 \
  .impl(register_direct_kernel(name, make_direct_kernel<function>(function)), \
        call_boxed<TORCH_BOX(function)>)

namespace torchext {

// PyTorch's mapping from C++ to Python exception types differs between versions, so the message
// starts with the name of the Python type, which torchext/_operator.py restores.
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

// A record is an aggregate with the fields of a Python NamedTuple. Its tie_fields() lists them all,
// in order, from which their types are deduced.
template <class Result, class Record, class... Args>
auto get_record_fields(Result (*)(const Record&, Args...))
    -> decltype(std::declval<Record>().tie_fields());

template <auto kFunction, class Fields = decltype(get_record_fields(kFunction))>
struct FlatSignature;

template <class Result, class Record, class... Args, Result (*kFunction)(const Record&, Args...),
          class... Fields>
struct FlatSignature<kFunction, std::tuple<Fields...>> {
  static Result call(Args... args, Fields... fields) { return kFunction({fields...}, args...); }
};

// A tensor field of a record.
using TensorField = const Tensor&;
using OptionalTensorField = const OptionalTensor&;

}  // namespace torchext
