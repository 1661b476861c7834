"""Defines the operators, the gradient and the FLOP count of a `ChunkedLoss`.

Each call takes one of three routes to its gradients:

| When | Forward pass | Backward pass | Matmuls |
| --- | --- | --- | --- |
| one chunk, in eager mode | keeps the logits | overwrites them with their gradient | 3 |
| `can_precompute_gradients` | computes the gradients while it has each chunk | scales them | 3 |
| otherwise | saves nothing | computes the logits again | 4 |
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.flop_counter import register_flop_formula

from torchext._autograd import (
    Gradients,
    call_below_autograd,
    check_first_order,
    register_differentiable,
)
from torchext._library import define_op, make_parameter_schema, split_options
from torchext._linear.arguments import LinearOptions
from torchext._linear.chunked_loss import DIFFERENTIABLE_COUNT, ChunkedLoss, Outputs
from torchext._ops.scale_rows import decompose_scale_gradient, scale_gradient
from torchext._row_layout import reduce_grad_temperature
from torchext._torch_compat import (
    are_saved_tensor_hooks_active,
    has_saved_tensor_hooks,
    is_graph_retained,
    is_legacy_batched,
)
from torchext._validation import NONE

_LAYER_SCHEMA = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor? temperature_tensor"
)
_NO_GRADIENTS = (None,) * DIFFERENTIABLE_COUNT


def _has_data(tensor: Tensor) -> bool:
    """False for the tensors with which a graph is traced."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def _allocate_gradients(
    loss: ChunkedLoss, output_mask: Sequence[bool], is_rounded: bool
) -> Gradients:
    shapes = [None if x is None else x.shape for x in loss.get_differentiable_tensors()]
    shapes[3] = torch.Size(loss.layout.row_shape)  # Each row's part of the temperature's gradient.
    return tuple(
        None if shape is None or dtype is None else loss.layout.input.new_empty(shape, dtype=dtype)
        for shape, dtype in zip(
            shapes, loss.get_gradient_dtypes(output_mask, is_rounded), strict=True
        )
    )


def _replace_none_outputs(kernel: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """PyTorch cannot functionalize a mutating operator that returns None."""
    return lambda loss, *others: tuple(
        loss.layout.input.new_empty(0) if x is None else x for x in kernel(loss, *others)
    )


def _count_flops(
    loss: ChunkedLoss,
    output_mask: Sequence[bool],
    computes_logits: bool,
    grad_outputs: Outputs = (),
) -> int:
    rows = loss.select_rows(grad_outputs) if _has_data(loss.layout.input) else None
    flops_per_row = sum(output_mask[:2]) * 2 * loss.layers[0].weight.numel()
    if computes_logits:
        flops_per_row += sum(2 * layer.weight.numel() for layer in loss.layers)
    return flops_per_row * (loss.layout.row_count if rows is None else len(rows))


class LinearOperator:
    """Every schema starts with the loss's tensors, and ends with the linear options and its own."""

    def __init__(self, loss_type: type[ChunkedLoss]) -> None:
        self._loss_type, name = loss_type, loss_type.name
        tensors = f"{_LAYER_SCHEMA}, {loss_type.tensor_schema}"
        self._tensor_count = tensors.count(",") + 1
        grad_outputs = _repeat("Tensor? grad_output{}", loss_type.differentiable_output_count)
        kept_logits = _repeat("Tensor(a{0}!) logits{0}", loss_type.layer_count)
        gradients = _repeat("Tensor?", DIFFERENTIABLE_COUNT)

        # After the outputs: the kept logits, a factor, and the gradients divided by that factor.
        optional_outputs = _repeat("Tensor?", loss_type.output_count + loss_type.layer_count)
        self._forward = self._define_op(
            f"{name}({tensors}, bool[] output_mask, bool keep_logits, ...) "
            f"-> (Tensor, {optional_outputs}, {gradients})",
            self._infer_forward,
            self._compute_forward,
            lambda loss, output_mask, _keep_logits: _count_flops(loss, output_mask, True),
        )
        self._backward = self._define_op(
            f"{name}_backward({tensors}, {grad_outputs}, bool[] output_mask, ...) -> ({gradients})",
            self._infer_backward,
            self._compute_backward,
            self._count_backward_flops,
        )
        self._backward_inplace = self._define_op(
            f"{name}_backward_from_logits({tensors}, {grad_outputs}, {kept_logits}, "
            f"bool[] output_mask, ...) -> ({gradients.replace('?', '')})",
            _replace_none_outputs(self._infer_backward),
            _replace_none_outputs(self._compute_backward),
            self._count_backward_flops,
        )
        function = type(
            f"{loss_type.__name__}Function",
            (torch.autograd.Function,),
            {
                "forward": staticmethod(self._run_forward),
                # Compiled autograd traces a function, but not a bound method.
                "backward": staticmethod(lambda ctx, *grads: self._run_backward(ctx, *grads)),
            },
        )
        self._dispatch: Any = register_differentiable(
            self._forward,
            loss_type.options_type,
            function,
            self._bind_loss(lambda loss, *_: loss.decompose()),
        )

    def __call__(
        self, tensors: tuple[Any, ...], linear_options: LinearOptions, options: Any
    ) -> Sequence[Any]:
        output_mask, keep_logits = [False] * DIFFERENTIABLE_COUNT, False
        return self._dispatch((*tensors, output_mask, keep_logits, *linear_options), options)

    def _parse_arguments(self, arguments: tuple[Any, ...]) -> tuple[ChunkedLoss, tuple[Any, ...]]:
        """Return the loss, and the arguments between its tensors and its options."""
        leading, linear_options = split_options(arguments[:-1], LinearOptions)
        loss = self._loss_type(leading[: self._tensor_count], linear_options, arguments[-1])
        return loss, leading[self._tensor_count :]

    def _bind_loss(self, function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            loss, others = self._parse_arguments(arguments)
            return function(loss, *others)

        return call

    def _define_op(self, schema: str, fake_kernel: Any, kernel: Any, count_flops: Any) -> Any:
        schema = schema.replace("...", f"{make_parameter_schema(LinearOptions)}, ...")
        options_type = self._loss_type.options_type
        op = define_op(schema, options_type, self._bind_loss(fake_kernel), self._bind_loss(kernel))

        @register_flop_formula(op.overloadpacket, get_raw=True)
        def count_op_flops(*arguments: Any, out_val: Any = None) -> int:
            leading, options = split_options(arguments, options_type)
            return self._bind_loss(count_flops)(*leading, options)

        return op

    def _infer_forward(
        self, loss: ChunkedLoss, output_mask: Sequence[bool], keep_logits: bool
    ) -> Outputs:
        losses, *others = loss.allocate_row_outputs()
        new_scalar = partial(loss.layout.input.new_empty, (), dtype=loss.compute_dtype)
        row_count = loss.layout.row_count
        if keep_logits and loss.linear_options.skip_ignored_rows:
            row_count = torch.library.get_ctx().new_dynamic_size()  # type: ignore[assignment]
        return (
            losses if loss.reduction == NONE else new_scalar(),
            *others,
            *(layer.allocate_logits(row_count) if keep_logits else None for layer in loss.layers),
            new_scalar() if any(output_mask) else None,
            *_allocate_gradients(loss, output_mask, is_rounded=False),
        )

    def _compute_forward(
        self, loss: ChunkedLoss, output_mask: Sequence[bool], keep_logits: bool
    ) -> Outputs:
        no_logits = (None,) * loss.layer_count
        if any(output_mask):
            outputs, factor, gradients = loss.precompute_gradients(output_mask)
            return *outputs, *no_logits, factor, *gradients
        outputs, logits = loss.compute_forward()
        return *outputs, *(logits if keep_logits else no_logits), None, *_NO_GRADIENTS

    def _infer_backward(self, loss: ChunkedLoss, *others: Any) -> Gradients:
        return _allocate_gradients(loss, others[-1], is_rounded=True)

    def _compute_backward(self, loss: ChunkedLoss, *others: Any) -> Gradients:
        count = loss.differentiable_output_count
        return loss.compute_backward(others[:count], others[-1], others[count:-1])

    def _count_backward_flops(self, loss: ChunkedLoss, *others: Any) -> int:
        count = loss.differentiable_output_count
        has_logits = bool(others[count:-1])
        return _count_flops(loss, others[-1], not has_logits, () if has_logits else others[:count])

    def _run_forward(self, ctx: Any, *arguments: Any) -> Outputs:
        loss, _ = self._parse_arguments(arguments)
        tensors = arguments[: self._tensor_count]
        output_mask = list(ctx.needs_input_grad[:DIFFERENTIABLE_COUNT])
        # A compiler would copy the logits, and a checkpoint would not free them.
        keep_logits = (
            _has_data(tensors[0])
            and not are_saved_tensor_hooks_active()
            and loss.should_keep_logits(output_mask)
        )
        linear_options = loss.linear_options
        if keep_logits:
            linear_options = linear_options._replace(chunk_size=max(loss.layout.row_count, 1))
        ctx.scalars = *linear_options, *arguments[-1]
        if keep_logits or not loss.can_precompute_gradients():
            output_mask = [False] * DIFFERENTIABLE_COUNT
        results = call_below_autograd(
            self._forward, (*tensors, output_mask, keep_logits, *ctx.scalars)
        )
        outputs, saved = results[: loss.output_count], results[loss.output_count :]
        ctx.logits = saved[: loss.layer_count] if keep_logits else ()
        if loss.saves_last_output:
            tensors = *tensors[:-1], outputs[-1]
        ctx.save_for_backward(*tensors, *saved[loss.layer_count :])
        ctx.set_materialize_grads(False)
        constants = outputs[loss.differentiable_output_count :]
        ctx.mark_non_differentiable(*(x for x in constants if x is not None))
        return tuple(outputs)

    def _run_backward(self, ctx: Any, *grad_outputs: Any) -> Gradients:
        grad_outputs = grad_outputs[: self._loss_type.differentiable_output_count]
        present = [x for x in grad_outputs if x is not None]
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        check_first_order(self._loss_type.name)
        saved = ctx.saved_tensors
        can_overwrite = not (is_compiling() or any(map(is_legacy_batched, present)))
        tensors, (factor, *gradients) = saved[: self._tensor_count], saved[self._tensor_count :]
        if factor is None:
            # Only the first backward pass through a retained graph finds the logits.
            logits = vars(ctx).pop("logits", ()) if can_overwrite else ()
            output_mask = ctx.needs_input_grad[:DIFFERENTIABLE_COUNT]
            gradients = call_below_autograd(
                self._backward_inplace if logits else self._backward,
                (*tensors, *grad_outputs, *logits, output_mask, *ctx.scalars),
            )
            gradients = [x if y else None for x, y in zip(gradients, output_mask, strict=True)]
        else:
            scale = factor * present[0]
            if can_overwrite and _has_data(factor):
                # A later backward pass or a saved-tensor hook may read the saved gradients again.
                is_reusable = not (is_graph_retained() or has_saved_tensor_hooks(ctx))
                gradients = [
                    x if x is None else scale_gradient(x, scale, tensor.dtype, is_reusable)
                    for x, tensor in zip(gradients, [*tensors[:3], factor, tensors[4]], strict=True)
                ]
            else:
                gradients = [
                    x if x is None else decompose_scale_gradient(x, scale) for x in gradients
                ]
        *layer_gradients, per_row, grad_target = gradients
        grad_temperature = reduce_grad_temperature(per_row, tensors[3], -1)
        other_count = len(ctx.needs_input_grad) - DIFFERENTIABLE_COUNT
        return *layer_gradients, grad_temperature, grad_target, *[None] * other_count


def _repeat(template: str, count: int) -> str:
    return ", ".join(template.format(i) for i in range(count))
