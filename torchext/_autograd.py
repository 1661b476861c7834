"""What the operators' `autograd.Function`s share. Their inputs are a record's flat values.

They define `forward(ctx, ...)`, because `setup_context` and `register_autograd` cost several times
more for each call.
"""

from collections.abc import Callable, Iterable, Sequence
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
    ctx.save_for_backward(*[values[i] for i in layout.tensor_indices], *other_tensors)
    ctx.layout, ctx.scalars = layout, [values[i] for i in layout.scalar_indices]


def load_arguments(ctx: Any, saved_tensors: Sequence[Any] | None = None) -> tuple[Any, ...]:
    """Return the record, and then the other tensors that `save_arguments` was given."""
    layout, saved = ctx.layout, ctx.saved_tensors if saved_tensors is None else saved_tensors
    indices = layout.scalar_indices + layout.tensor_indices
    values = dict(zip(indices, (*ctx.scalars, *saved), strict=False))
    arguments = layout.unflatten([values[i] for i in range(len(indices))])
    return arguments, *saved[len(layout.tensor_indices) :]


def run_and_save(ctx: Any, operator: Operator[Any, Any], values: Values) -> Values:
    """A forward pass for an operator whose last output, `saved_statistics`, is only saved."""
    *outputs, saved_statistics = operator.call_flat_kernel(values)
    save_arguments(ctx, operator.layout, values, saved_statistics)
    return *outputs, None


class BackwardCall:
    """Calls a backward operator on what a forward pass saved. Fields are matched by name.

    Args:
        saved_name: That of the one other tensor that `save_arguments` was given.
    """

    def __init__(
        self,
        forward: Operator[Any, Any],
        backward: Operator[Any, Any],
        saved_name: str = "saved_statistics",
    ) -> None:
        layout, self._backward = forward.layout, backward
        names = [layout.fields[i].name for i in layout.scalar_indices + layout.tensor_indices]
        names.append(saved_name)
        self._keywords = [x.name for x in backward.layout.fields if x.name not in names]
        self._sources = {name: i for i, name in enumerate(names + self._keywords)}
        self._argument_sources = [self._sources[x.name] for x in backward.layout.fields]
        gradient_fields = backward.output_layout.fields if backward.output_layout else []
        self._gradient_indices = [layout.indices[x.name] for x in gradient_fields]

    def run(self, ctx: Any, saved_tensors: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Return the flat outputs. `keywords` has the other arguments, which default to None."""
        sources = *ctx.scalars, *saved_tensors, *map(keywords.get, self._keywords)
        return self._backward.call_flat_kernel(tuple([sources[i] for i in self._argument_sources]))

    def compute_gradients(self, ctx: Any, **keywords: Any) -> Gradients:
        """Return a backward pass's result, for an operator with an `output_mask`."""
        needs_grad, saved = ctx.needs_input_grad, ctx.saved_tensors
        keywords["output_mask"] = [needs_grad[i] for i in self._gradient_indices]
        gradients: list[Tensor | None] = [None] * len(needs_grad)
        for index, gradient in zip(self._gradient_indices, self.run(ctx, saved, keywords)):  # noqa: B905
            gradients[index] = gradient
        index = ctx.layout.indices.get("temperature_tensor")
        if index is not None and needs_grad[index]:  # Its gradient has a value for each row.
            sources = *ctx.scalars, *saved
            temperature, dim = (sources[self._sources[x]] for x in ("temperature_tensor", "dim"))
            gradients[index] = reduce_grad_temperature(gradients[index], temperature, dim)
        return tuple(gradients)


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
