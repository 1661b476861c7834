"""Selects each call's dispatch path. Python overhead decides the time of small calls.

| When | What runs |
| --- | --- |
| under `torch.func`, forward-mode AD or ONNX export | the decomposition, in ATen calls |
| under `torch.compile` | the operator, which is traced |
| an argument requires a gradient | the operator's `autograd.Function` |
| otherwise | the kernel alone |

The Functions define `forward(ctx, ...)`, because `setup_context` and `register_autograd` cost
several times more for each call. Like the decompositions, they omit an operator's last outputs if
only the backward pass needs them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from torchext._library import FAKE_KERNELS, LIBRARY, split_options
from torchext._torch_compat import (
    OpOverload,
    call_skipping_autograd,
    get_fast_apply,
    get_output_count,
    is_dispatcher_observed,
    is_transform_active,
    trace_as,
)
from torchext._validation import check_not_nested

type Gradients = tuple[Tensor | None, ...]

# The stable ABI carries only an exception's message, so the C++ prefixes it with the type.
_EXCEPTION_TYPES = {"ValueError": ValueError, "IndexError": IndexError}


# Compiled autograd traces the backward passes, which call this.
@trace_as(lambda op, arguments: op(*arguments))
def call_below_autograd(op: OpOverload, arguments: tuple[Any, ...]) -> Any:
    """Call a kernel without recording it for autograd, and restore the type of its exception."""
    direct_call = op.direct_calls[getattr(arguments[0], "is_cuda", 0)]  # type: ignore[attr-defined]
    if direct_call is not None and not is_dispatcher_observed():
        outputs = direct_call(arguments)
        if outputs is not NotImplemented:
            return outputs
    try:
        return call_skipping_autograd(op, arguments)
    except RuntimeError as error:
        message = str(error)
        type_name, _, description = message.partition(": ")
        check_not_nested(*arguments)
        # The second message is that of an operator in Python, which allocates through PyTorch.
        if message.startswith("out of memory") or "DefaultCPUAllocator" in message:
            if arguments[0].is_cuda and not torch.cuda.is_current_stream_capturing():
                # Before torch 2.13, an earlier kernel's failure looks the same. This raises it.
                torch.cuda.synchronize(arguments[0].device)
            raise torch.OutOfMemoryError(message) from None
        if type_name not in _EXCEPTION_TYPES:
            raise
    if description.startswith("failed precondition"):
        FAKE_KERNELS[op](*arguments)  # Its checks raise the detailed error.
    raise _EXCEPTION_TYPES[type_name](description)


def is_traced_for_onnx(tensor: Tensor) -> bool:
    """The exporter traces a program's operators again, to decompose them."""
    return type(tensor) is not Tensor and torch.onnx.is_in_onnx_export()


def register_differentiable[*Arguments, Options: tuple[Any, ...], Outputs](
    op: OpOverload,
    options_type: type[Options],
    function: type[torch.autograd.Function],
    decompose: Callable[[*Arguments, Options], Outputs],
) -> Callable[[tuple[*Arguments], Options], Outputs]:
    """Give `op` its gradient, and return the function that selects its dispatch path."""
    apply = get_fast_apply(function)

    def dispatch(arguments: tuple[*Arguments], options: Options, can_trace: bool = True) -> Outputs:
        if is_transform_active():
            return decompose(*arguments, options)
        if can_trace and is_compiling():
            return op(*arguments, *options)
        if is_grad_enabled():
            for argument in arguments:
                if argument is not None and getattr(argument, "requires_grad", False):
                    return apply(*arguments, options)
        return call_below_autograd(op, arguments + options)

    def run_autograd_kernel(*arguments: Any) -> Any:
        """Serves direct calls of `op`. Those of a compiled graph need no options tuple."""
        is_decomposed = is_traced_for_onnx(arguments[0])
        if not (is_decomposed or is_grad_enabled() or is_transform_active()):
            return call_below_autograd(op, arguments)
        leading, options = split_options(arguments, options_type)
        outputs = (
            decompose(*leading, options)
            if is_decomposed
            else dispatch(leading, options, can_trace=False)
        )
        if isinstance(outputs, tuple):
            return outputs + (None,) * (get_output_count(op) - len(outputs))
        return outputs

    LIBRARY.impl(op, run_autograd_kernel, "Autograd")
    return dispatch


def register_non_differentiable(op: OpOverload) -> Callable[..., Any]:
    """Return the function through which an operator without a gradient is called."""
    # Unlike a fallthrough, this restores exception types in a compiled graph too.
    LIBRARY.impl(op, lambda *arguments: call_below_autograd(op, arguments), "Autograd")

    def dispatch(*arguments: Any) -> Any:
        return op(*arguments) if is_compiling() else call_below_autograd(op, arguments)

    return dispatch


def is_backward_differentiated() -> bool:
    """Whether the running backward pass needs a derivative itself, which no kernel has."""
    return is_grad_enabled() or is_transform_active()


def check_first_order(name: str) -> None:
    if is_backward_differentiated():
        raise RuntimeError(
            f"{name} is first-order only: its backward pass cannot be differentiated, so call it "
            "without create_graph=True"
        )


def compute_vjp(
    ctx: Any,
    decompose: Callable[..., Any],
    arguments: Sequence[Any],
    grad_outputs: Sequence[Tensor | None],
) -> Gradients:
    """Differentiate a decomposition, so that the gradients have a graph of their own."""
    create_graph = is_grad_enabled()
    with torch.enable_grad():
        # Views separate two arguments that are the same tensor.
        inputs = {i: x.view_as(x) for i, x in enumerate(arguments) if ctx.needs_input_grad[i]}
        outputs = decompose(*(inputs.get(i, x) for i, x in enumerate(arguments)))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # An output need not depend on any of the inputs that require a gradient.
    used = [
        (y, g)
        for y, g in zip(outputs, grad_outputs, strict=False)
        if g is not None and y.requires_grad
    ]
    if used:
        used_outputs, used_grads = zip(*used, strict=True)
        gradients = torch.autograd.grad(
            used_outputs,
            [*inputs.values()],
            used_grads,
            create_graph=create_graph,
            materialize_grads=True,
        )
    else:
        gradients = tuple(map(torch.zeros_like, inputs.values()))
    return tuple(map(dict(zip(inputs, gradients, strict=True)).get, range(len(arguments))))
