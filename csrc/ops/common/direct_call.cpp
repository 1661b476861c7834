#include "ops/common/direct_call.h"

#include <map>

// Parts of Python's stable ABI, and of PyTorch's from version 2.16 on. They are weak, so that the
// library also loads without Python and with an earlier torch.
extern "C" {
using torchext::PythonObject;
struct PyMethodDef {
  const char* name;
  PythonObject* (*function)(PythonObject* self, PythonObject* argument);
  int flags;
  const char* doc;
};
#define TORCHEXT_WEAK __attribute__((weak, visibility("default")))
TORCHEXT_WEAK PythonObject* PyCFunction_NewEx(PyMethodDef*, PythonObject*, PythonObject*);
TORCHEXT_WEAK PythonObject* PyLong_FromVoidPtr(void*);
TORCHEXT_WEAK void* PyLong_AsVoidPtr(PythonObject*);
TORCHEXT_WEAK long long PyLong_AsLongLong(PythonObject*);
TORCHEXT_WEAK double PyFloat_AsDouble(PythonObject*);
TORCHEXT_WEAK PythonObject* PyObject_Type(PythonObject*);
TORCHEXT_WEAK PythonObject* PySequence_GetItem(PythonObject*, ptrdiff_t);
TORCHEXT_WEAK ptrdiff_t PySequence_Size(PythonObject*);
TORCHEXT_WEAK PythonObject* PyTuple_New(ptrdiff_t);
TORCHEXT_WEAK PythonObject* PyTuple_GetItem(PythonObject*, ptrdiff_t);
TORCHEXT_WEAK int PyTuple_SetItem(PythonObject*, ptrdiff_t, PythonObject*);
TORCHEXT_WEAK ptrdiff_t PyTuple_Size(PythonObject*);
TORCHEXT_WEAK PythonObject* PyErr_Occurred();
TORCHEXT_WEAK void PyErr_Clear();
TORCHEXT_WEAK PythonObject* Py_NewRef(PythonObject*);
TORCHEXT_WEAK void Py_DecRef(PythonObject*);
TORCHEXT_WEAK void* PyEval_SaveThread();
TORCHEXT_WEAK void PyEval_RestoreThread(void*);
TORCHEXT_WEAK AOTITorchError torch_tensor_from_pyobject(void*, AtenTensorHandle*);
TORCHEXT_WEAK AOTITorchError torch_tensor_to_pyobject(AtenTensorHandle, void*, void**);
TORCHEXT_WEAK AOTITorchError torch_dtype_from_pyobject(void*, int32_t*);
TORCHEXT_WEAK AOTITorchError torch_has_storage(AtenTensorHandle, bool*);
TORCHEXT_WEAK AOTITorchError torch_is_neg(AtenTensorHandle, bool*);
#undef TORCHEXT_WEAK
}

namespace torchext {
namespace {

// In the order of the tuple that Python passes. None of them is ever freed.
struct {
  PythonObject *none, *false_value, *true_value, *not_implemented;
  PythonObject *int_type, *float_type, *tensor_type, *parameter_type;
} objects;

std::map<std::string, DirectKernel>& get_kernels() {
  static std::map<std::string, DirectKernel> kernels;
  return kernels;
}

// The dispatcher repeats the call, so the message is never shown.
void require(bool condition) {
  if (!condition) throw std::invalid_argument("this call needs the dispatcher");
}

PythonObject* get_type(PythonObject* object) {
  PythonObject* type = PyObject_Type(object);
  Py_DecRef(type);
  return type;
}

PythonObject* call_kernel(PythonObject* kernel_address, PythonObject* arguments) {
  try {
    return reinterpret_cast<DirectKernel>(PyLong_AsVoidPtr(kernel_address))(arguments);
  } catch (const std::exception&) {
    PyErr_Clear();
    return Py_NewRef(objects.not_implemented);
  }
}

}  // namespace

Tensor to_tensor(PythonObject* object) {
  PythonObject* type = get_type(object);
  AtenTensorHandle handle;
  require((type == objects.tensor_type || type == objects.parameter_type) &&
          !torch_tensor_from_pyobject(object, &handle));
  Tensor tensor(handle);
  // Sparse and batched tensors have no storage. The kernel checks devices and storage sizes.
  bool has_storage, is_negated;
  require(!torch_has_storage(handle, &has_storage) && has_storage &&
          !torch_is_neg(handle, &is_negated) && !is_negated);
  return tensor;
}

void unpack(PythonObject* object, int64_t& value) {
  require(get_type(object) == objects.int_type);
  value = PyLong_AsLongLong(object);
  require(value != -1 || !PyErr_Occurred());
}

void unpack(PythonObject* object, double& value) {
  require(get_type(object) == objects.float_type);
  value = PyFloat_AsDouble(object);
}

void unpack(PythonObject* object, bool& value) {
  value = object == objects.true_value;
  require(value || object == objects.false_value);
}

void unpack(PythonObject* object, ScalarType& value) {
  int32_t code;
  require(!torch_dtype_from_pyobject(object, &code));
  value = torch::stable::detail::to<ScalarType>(torch::stable::detail::from(code));
}

void unpack(PythonObject* object, OutputMask& value) {
  const ptrdiff_t size = PySequence_Size(object);
  require(size >= 0);
  for (ptrdiff_t i = 0; i < size; ++i) {
    PythonObject* item = PySequence_GetItem(object, i);
    Py_DecRef(item);  // Only its address is used.
    value.push_back(from_python<bool>(item));
  }
}

bool is_none(PythonObject* object) { return object == objects.none; }

PythonObject* get_tuple_item(PythonObject* tuple, size_t index, size_t size) {
  require(index > 0 || PyTuple_Size(tuple) == ptrdiff_t(size));
  return PyTuple_GetItem(tuple, index);
}

PythonObject* to_python(const Tensor& tensor) {
  void* object;
  require(!torch_tensor_to_pyobject(tensor.get(), nullptr, &object));
  return static_cast<PythonObject*>(object);
}

PythonObject* to_python(const OptionalTensor& tensor) {
  return tensor ? to_python(*tensor) : Py_NewRef(objects.none);
}

PythonObject* to_python(std::initializer_list<PythonObject*> items) {
  PythonObject* tuple = PyTuple_New(items.size());
  for (size_t i = 0; tuple && i < items.size(); ++i) PyTuple_SetItem(tuple, i, items.begin()[i]);
  return tuple;
}

GilRelease::GilRelease() : thread_state_(PyEval_SaveThread()) {}
GilRelease::~GilRelease() { PyEval_RestoreThread(thread_state_); }

const char* register_direct_kernel(const char* name, DirectKernel kernel) {
  if (kernel) get_kernels().emplace(name, kernel);
  return name;
}

}  // namespace torchext

// Returns a Python function of the tuple of an operator's arguments, or None. Called through
// ctypes.
extern "C" __attribute__((visibility("default"))) PythonObject* torchext_make_direct_call(
    const char* name, PythonObject* known_objects) {
  using namespace torchext;
  const auto get = [&](int index) { return PyTuple_GetItem(known_objects, index); };
  objects = {get(0), get(1), get(2), get(3), get(4), get(5), get(6), get(7)};
  const auto kernel = get_kernels().find(name);
  if (kernel == get_kernels().end() || !torch_is_neg) return Py_NewRef(objects.none);
  constexpr int kTakesOneArgument = 8;  // METH_O
  static PyMethodDef method{"direct_call", call_kernel, kTakesOneArgument, nullptr};
  PythonObject* address = PyLong_FromVoidPtr(reinterpret_cast<void*>(kernel->second));
  PythonObject* function = PyCFunction_NewEx(&method, address, nullptr);
  Py_DecRef(address);
  return function;
}
