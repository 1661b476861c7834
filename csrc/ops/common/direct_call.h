// Calls an operator's kernel straight from Python, since the dispatcher's boxing takes longer than
// a small call's arithmetic. Such a call handles only dense, plain tensors and valid arguments.
// Otherwise it returns NotImplemented, and Python repeats it through the dispatcher.
#pragma once

#include <tuple>

#include "ops/common/tensor_arg.h"

namespace torchext {

struct PythonObject;

// Each throws if `object` does not have exactly this type.
Tensor to_tensor(PythonObject* object);
void unpack(PythonObject* object, int64_t& value);
void unpack(PythonObject* object, double& value);
void unpack(PythonObject* object, bool& value);
void unpack(PythonObject* object, ScalarType& value);
void unpack(PythonObject* object, OutputMask& value);
bool is_none(PythonObject* object);
PythonObject* get_tuple_item(PythonObject* tuple, size_t index, size_t size);

// These return new references.
PythonObject* to_python(const Tensor& tensor);
PythonObject* to_python(const OptionalTensor& tensor);
PythonObject* to_python(std::initializer_list<PythonObject*> items);

template <class... Tensors>
PythonObject* to_python(const std::tuple<Tensors...>& tensors) {
  return std::apply([](const auto&... tensor) { return to_python({to_python(tensor)...}); },
                    tensors);
}

template <class T>
T from_python(PythonObject* object) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return to_tensor(object);
  } else if constexpr (requires(T optional) { optional.has_value(); }) {
    return is_none(object) ? T() : T(from_python<typename T::value_type>(object));
  } else {
    T value;
    unpack(object, value);
    return value;
  }
}

// Lets other Python threads run within its scope.
class GilRelease {
 public:
  GilRelease();
  ~GilRelease();

 private:
  void* thread_state_;
};

using DirectKernel = PythonObject* (*)(PythonObject* arguments);

// Returns `name`.
const char* register_direct_kernel(const char* name, DirectKernel kernel);

template <auto kFunction, class Result, class... Args>
constexpr DirectKernel make_direct_kernel(Result (*)(Args...)) {
  if constexpr (std::is_void_v<Result>) {
    return nullptr;
  } else {
    return [](PythonObject* arguments) {
      size_t index = 0;
      // Braces evaluate from left to right.
      const std::tuple<std::decay_t<Args>...> values{
          from_python<std::decay_t<Args>>(get_tuple_item(arguments, index++, sizeof...(Args)))...};
      const Result result = (GilRelease(), std::apply(kFunction, values));
      return to_python(result);
    };
  }
}

}  // namespace torchext
