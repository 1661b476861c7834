"""What the operators' `autograd.Function`s share. Their inputs are a record's flat values.

They define `forward(ctx, ...)`, because `setup_context` and `register_autograd` cost several times
more for each call.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from torchext._operator import Operator
from torchext._records import RecordLayout, Values
from torchext._row_layout import reduce_grad_temperature
from torchext._torch_compat import is_transform_active

type Gradients = tuple[Tensor | None, ...]


def save_arguments(
    ctx: Any, layout: RecordLayout[Any], values: Values, *other_tensors: Tensor | None
) -> None:
    ctx.save_for_backward(*itemgetter(*layout.tensor_indices)(values) + other_tensors)
    ctx.layout, ctx.scalars = layout, itemgetter(*layout.scalar_indices)(values)


def load_arguments(ctx: Any, saved_tensors: Sequence[Any] | None = None) -> tuple[Any, ...]:
    """Return the record, and then the other tensors that `save_arguments` was given."""
    layout, saved = ctx.layout, ctx.saved_tensors if saved_tensors is None else saved_tensors
    indices = layout.scalar_indices + layout.tensor_indices
    values = dict(zip(indices, (*ctx.scalars, *saved), strict=False))
    arguments = layout.unflatten([values[i] for i in range(len(indices))])
    return arguments, *saved[len(layout.tensor_indices) :]


def run_and_save(ctx: Any, operator: Operator[Any, Any], values: Values) -> Values:
    """A forward pass for an operator whose last output, `saved_statistics`, is only saved."""
    outputs = operator.call_flat_kernel(values)
    save_arguments(ctx, operator.layout, values, outputs[-1])
    return outputs[:-1] + (None,)


class BackwardCall:
    """Calls a backward operator on what a forward pass saved. Fields are matched by name.

    Args:
        given_names: The parameters that each call passes. Any other that was not saved gets None.
        saved_names: Those of the other tensors that `save_arguments` was given.
    """

    def __init__(
        self,
        forward: Operator[Any, Any],
        backward: Operator[Any, Any],
        given_names: Sequence[str] = ("grad_output",),
        saved_names: Sequence[str] = ("saved_statistics",),
    ) -> None:
        layout, self._backward = forward.layout, backward
        names = [layout.fields[i].name for i in layout.scalar_indices + layout.tensor_indices]
        names += [*saved_names, *given_names, "output_mask"]
        sources = {name: i for i, name in enumerate(names)}
        self._argument_sources = [sources.get(x.name, -1) for x in backward.layout.fields]
        self._temperature_sources = sources.get("temperature_tensor", 0), sources["dim"]
        self._temperature_index = layout.indices.get("temperature_tensor")
        gradients = backward.output_layout.indices if backward.output_layout else {}
        self._gradient_indices = [layout.indices[name] for name in gradients]
        self._gradient_sources = [gradients.get(x.name, -1) for x in layout.fields]

    def compute_gradients(self, ctx: Any, saved_tensors: Values, *given: Any) -> Gradients:
        """Return a backward pass's result. Loops would show in the time of a small call."""
        needs_grad = ctx.needs_input_grad
        output_mask = itemgetter(*self._gradient_indices)(needs_grad)
        sources = ctx.scalars + saved_tensors + given + (output_mask, None)
        outputs = self._backward.call_flat_kernel(itemgetter(*self._argument_sources)(sources))
        gradients = itemgetter(*self._gradient_sources)(outputs + (None,))
        index = self._temperature_index
        if index is None or gradients[index] is None:
            return gradients
        temperature, dim = itemgetter(*self._temperature_sources)(sources)
        grad_temperature = reduce_grad_temperature(gradients[index], temperature, dim)
        return ctx.layout.replace(gradients, temperature_tensor=grad_temperature)


def get_output_mask(ctx: Any, names: Iterable[str]) -> list[bool]:
    """Return whether each named argument needs a gradient. One that does not exist needs none."""
    indices, needs_grad = ctx.layout.indices, ctx.needs_input_grad
    return [name in indices and needs_grad[indices[name]] for name in names]


def arrange_gradients(
    ctx: Any, gradients: dict[str, Any], temperature_tensor: Tensor | None = None, dim: int = -1
) -> Gradients:
    """Return a backward pass's result from the named arguments' gradients.

    With `temperature_tensor`, its gradient has a value for each row, and is summed to its shape.
    """
    indices, needs_grad = ctx.layout.indices, ctx.needs_input_grad
    arranged: list[Tensor | None] = [None] * len(needs_grad)
    for name, gradient in gradients.items():
        if name in indices and needs_grad[indices[name]]:
            if name == "temperature_tensor":
                gradient = reduce_grad_temperature(gradient, temperature_tensor, dim)
            arranged[indices[name]] = gradient
    return tuple(arranged)


def is_backward_differentiated() -> bool:
    """Whether the running backward pass needs a derivative itself, which no kernel has."""
    return is_grad_enabled() or is_transform_active()


def check_first_order(name: str) -> None:
    if is_backward_differentiated():
        raise RuntimeError(
            f"{name} is first-order only: its backward pass cannot be differentiated, so call it "
            "without create_graph=True"
        )


def compute_vjp[Arguments](
    ctx: Any,
    decompose: Callable[[Arguments], Any],
    grad_outputs: Sequence[Tensor | None],
    arguments: Arguments | None = None,
) -> Gradients:
    """Differentiate a decomposition, so that the gradients have a graph of their own.

    Pass `arguments` if they are loaded already, since a checkpoint unpacks its tensors only once.
    """
    if arguments is None:
        arguments, *_ = load_arguments(ctx)
    create_graph, values = is_grad_enabled(), ctx.layout.flatten(arguments)
    with torch.enable_grad():
        # Views separate two arguments that are the same tensor.
        inputs = {i: x.view_as(x) for i, x in enumerate(values) if ctx.needs_input_grad[i]}
        outputs = decompose(ctx.layout.unflatten([inputs.get(i, x) for i, x in enumerate(values)]))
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
    return tuple(map(dict(zip(inputs, gradients, strict=True)).get, range(len(values))))
