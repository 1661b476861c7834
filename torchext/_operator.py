"""Registers an operator with PyTorch, and selects each call's dispatch path.

| When | What runs |
| --- | --- |
| under `torch.func`, forward-mode AD or ONNX export | the decomposition, in ATen calls |
| under `torch.compile` | the operator, which is traced |
| an argument requires a gradient | the operator's `autograd.Function` |
| otherwise | the kernel alone |

Python overhead decides the time of small calls, so the methods that take flat values serve those.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from torchext._batching import add_batch_dim
from torchext._library import make_direct_calls
from torchext._records import RecordLayout, Values, is_record_type, parse_field
from torchext._torch_compat import (
    OpOverload,
    call_skipping_autograd,
    is_dispatcher_observed,
    is_transform_active,
    trace_as,
)
from torchext._validation import check_not_nested

_LIBRARY = torch.library.Library("torchext", "DEF")

# The stable ABI carries only an exception's message, so the C++ prefixes it with the type.
_EXCEPTION_TYPES = {"ValueError": ValueError, "IndexError": IndexError}


def is_traced_for_onnx(tensor: Tensor) -> bool:
    """The exporter traces a program's operators again, to decompose them."""
    return type(tensor) is not Tensor and torch.onnx.is_in_onnx_export()


def check_out_of_memory(error: RuntimeError, input: Tensor) -> None:
    """Raise `torch.OutOfMemoryError` if `error` is a failed allocation of a kernel or of ATen."""
    message = str(error)
    if message.startswith("out of memory") or "DefaultCPUAllocator" in message:
        if input.is_cuda and not torch.cuda.is_current_stream_capturing():
            # Before torch 2.13, an earlier kernel's failure looks the same. This raises it.
            torch.cuda.synchronize(input.device)
        raise torch.OutOfMemoryError(message) from None


def _define_schema(
    name: str,
    layout: RecordLayout[Any],
    output_types: Sequence[str],
    mutates: Sequence[str] = (),
    tags: Sequence[torch.Tag] = (),
) -> OpOverload:
    parameters = ", ".join(
        f"{x.schema_type}{f'({x.name}!)' * (x.name in mutates)} {x.name}" for x in layout.fields
    )
    schema = f"{name}({parameters}) -> ({', '.join(output_types)})"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(torch.ops.torchext, name).default


def define_composite[Arguments](
    name: str,
    arguments_type: type[Arguments],
    kernel: Callable[[Arguments], Tensor | None],
    *,
    mutates: Sequence[str] = (),
    tags: Sequence[torch.Tag] = (),
) -> OpOverload:
    """Define an operator whose kernel runs while a graph is traced, and which no graph contains.

    It returns a tensor, unless it mutates one.
    """
    layout = RecordLayout(arguments_type)
    op = _define_schema(name, layout, [] if mutates else ["Tensor"], mutates, tags)
    for key in "CompositeImplicitAutograd", "FuncTorchVmapMode":  # vmap must see a random call.
        _LIBRARY.impl(op, lambda *values: kernel(layout.unflatten(values)), key)
    return op


class Operator[Arguments, Outputs]:
    """One operator, without a gradient until `register_gradient` gives it one.

    Args:
        arguments_type: The record from which the schema's parameters are generated.
        outputs_type: A record, `Tensor`, `Tensor | None`, or None for no output.
        infer_outputs: The fake kernel. It checks the arguments, and allocates without computing.
        kernel: The implementation, for an operator that has none in C++.
        mutates: The names of the tensors that it writes.
        is_backward: Whether `autograd.grad(is_grads_batched=True)` may call it.
    """

    instances: ClassVar[dict[str, "Operator[Any, Any]"]] = {}

    def __init__(
        self,
        name: str,
        arguments_type: type[Arguments],
        outputs_type: Any,
        infer_outputs: Callable[[Arguments], Outputs],
        kernel: Callable[[Arguments], Outputs] | None = None,
        *,
        mutates: Sequence[str] = (),
        is_backward: bool = False,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        self.name, self.layout = name, RecordLayout(arguments_type)
        self.output_layout = RecordLayout(outputs_type) if is_record_type(outputs_type) else None
        if self.output_layout is not None:
            output_types = [field.schema_type for field in self.output_layout.fields]
        else:
            output_types = [parse_field("", outputs_type).schema_type] if outputs_type else []
        self.op = _define_schema(name, self.layout, output_types, mutates, tags)
        # Indexed by is_cuda. A failed direct call is repeated, so it must not have written.
        self.direct_calls = (None, None) if mutates else make_direct_calls(name)
        self._mutated_names = mutates
        self._infer_outputs = self._bind_flat(infer_outputs)
        self._apply: Callable[..., Any] | None = None
        self._decompose: Callable[..., Any] | None = None
        implementation = self._raise_missing_kernel if kernel is None else self._bind_flat(kernel)
        _LIBRARY.impl(self.op, implementation, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.op, self._run_autograd_kernel, "Autograd")
        torch.library.register_fake(self.op, self._infer_outputs, lib=_LIBRARY)
        if is_backward:
            # PyTorch's loop over the batch rejects a `Tensor?` output, so it gets an alias.
            alias = _define_schema(f"looped_{name}", self.layout, ["Tensor"] * len(output_types))
            _LIBRARY.impl(alias, self.op, "CompositeExplicitAutograd")
            _LIBRARY.impl(self.op, alias, "Batched")
        self.instances[name] = self

    def register_gradient(
        self, apply: Callable[..., Any], decompose: Callable[[Arguments], Outputs]
    ) -> None:
        """`apply` is that of an `autograd.Function` from the flat arguments to the flat outputs."""
        self._apply, self._decompose = apply, self._bind_flat(decompose)

    def register_batching_rule(
        self, call: Callable[[Arguments], Outputs] | None = None, output_dim: int | None = 0
    ) -> None:
        """Under `vmap`, make one `call` on arguments whose first row dimension is the batch."""

        def run_batch(info: Any, batch_dims: Sequence[int | None], *values: Any) -> Any:
            batched = add_batch_dim(self.layout.fields, values, batch_dims, info.batch_size)
            outputs = self._bind_flat(call or self)(*batched)
            if isinstance(outputs, Tensor):
                return outputs, output_dim
            return outputs, tuple(None if x is None else output_dim for x in outputs)

        torch.library.register_vmap(self.op, run_batch, lib=_LIBRARY)

    def __call__(self, arguments: Arguments) -> Outputs:
        outputs = self.dispatch(self.layout.flatten(arguments))
        return outputs if self.output_layout is None else self.output_layout.unflatten(outputs)

    def call_kernel(self, arguments: Arguments) -> Outputs:
        """Call the kernel without recording it for autograd."""
        outputs = self.call_flat_kernel(self.layout.flatten(arguments))
        return outputs if self.output_layout is None else self.output_layout.unflatten(outputs)

    def dispatch(self, values: Values, can_trace: bool = True) -> Any:
        """The same as a call, from flat arguments to flat outputs."""
        if is_transform_active():
            if self._decompose is not None:
                return self._decompose(*values)
            values = _detach_all(values)
        if can_trace and is_compiling():
            return self.op(*(values if self._apply is not None else _detach_all(values)))
        if is_grad_enabled():
            for index in self.layout.tensor_indices:
                if (tensor := values[index]) is not None and tensor.requires_grad:
                    if self._apply is not None:
                        return self._apply(*values)
                    # Autograd would record the ATen calls of a directly called kernel.
                    return self.call_flat_kernel(_detach_all(values))
        return self.call_flat_kernel(values)

    @trace_as(lambda self, values: self.op(*values))  # Compiled autograd traces backward passes.
    def call_flat_kernel(self, values: Values) -> Any:
        direct_call = self.direct_calls[getattr(values[0], "is_cuda", 0)]
        if direct_call is not None and not is_dispatcher_observed():
            outputs = direct_call(values)
            if outputs is not NotImplemented:
                return outputs
        try:
            return call_skipping_autograd(self.op, values)
        except RuntimeError as error:
            check_not_nested(*values)
            check_out_of_memory(error, values[0])
            type_name, _, description = str(error).partition(": ")
            if type_name not in _EXCEPTION_TYPES:
                raise
        if description.startswith("failed precondition"):
            self._infer_outputs(*values)  # Its checks raise the detailed error.
        raise _EXCEPTION_TYPES[type_name](description)

    def _bind_flat(self, function: Callable[[Arguments], Outputs]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            outputs = function(self.layout.unflatten(values))
            return (
                outputs if self.output_layout is None else (*self.output_layout.flatten(outputs),)
            )

        return call

    def _run_autograd_kernel(self, *values: Any) -> Any:
        """Serves graphs. Unlike a fallthrough, it restores the types of exceptions there too."""
        if self._decompose is None:
            outputs = self.call_flat_kernel(values)
            increment_version([values[self.layout.indices[name]] for name in self._mutated_names])
            return outputs
        if is_traced_for_onnx(values[0]):
            return self._decompose(*values)
        return self.dispatch(values, can_trace=False)

    def _raise_missing_kernel(self, *values: Any) -> NoReturn:
        tensors = [x for x in values if isinstance(x, Tensor)]
        if any(x.is_cuda for x in tensors):
            raise NotImplementedError(
                "torchext was built without CUDA. With nvcc on PATH, rebuild it from its source "
                'directory: TORCH_CUDA_ARCH_LIST="9.0" pip install --force-reinstall --no-deps . '
                "(replace 9.0 with your GPU's compute capability)"
            )
        found = ", ".join(sorted({f"{x.layout} on {x.device}" for x in tensors}))
        raise NotImplementedError(
            f"torchext has kernels for dense CPU and CUDA tensors, but none of {self.name} "
            f"for {found}"
        )


def _detach_all(values: Values) -> Values:
    return tuple([x.detach() if isinstance(x, Tensor) else x for x in values])
