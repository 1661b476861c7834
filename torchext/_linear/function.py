"""The operators and the gradient of a loss through a fused head."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.flop_counter import register_flop_formula

from torchext._autograd import (
    Gradients,
    arrange_gradients,
    check_first_order,
    get_output_mask,
    load_arguments,
    save_arguments,
)
from torchext._linear.arguments import (
    PER_ROW_GRADIENT,
    UNIFORM_GRADIENT,
    HeadArguments,
    LinearArguments,
)
from torchext._linear.chunks import ChunkPlan
from torchext._linear.driver import (
    ForwardResults,
    LinearGradients,
    allocate_kernel_gradients,
    allocate_outputs,
    compute_backward,
    compute_forward,
    has_safe_loss_scale,
    precompute_gradients,
)
from torchext._linear.head import Head, Names
from torchext._linear.kernel import GradOutputs
from torchext._linear.shard_kernel import ShardKernel
from torchext._linear.unfused import is_small
from torchext._operator import Operator, check_out_of_memory
from torchext._ops.scale_rows import decompose_scale_gradient, scale_gradient
from torchext._records import OutputMask, RecordLayout, Values
from torchext._row_statistics import RowOutputs
from torchext._sharding.collectives import VocabShard
from torchext._torch_compat import (
    are_saved_tensor_hooks_active,
    get_fast_apply,
    has_saved_tensor_hooks,
    is_graph_retained,
    is_legacy_batched,
    is_real_tensor,
    is_recorded,
)
from torchext._validation import NONE

_GRADIENTS = RecordLayout(LinearGradients)
_GRADIENT_NAMES = [field.name for field in _GRADIENTS.fields]
_SUMMED_NAMES = "linear_weight", "linear_bias"  # Their gradients are sums over the rows.
_RESULTS = RecordLayout(ForwardResults)


class GradientMode(Enum):
    KEEP_LOGITS = auto()  # The backward pass overwrites the one chunk's logits: 3 matmuls.
    PRECOMPUTE = auto()  # The forward pass computes the gradients, which are then scaled: 3.
    RECOMPUTE = auto()  # The backward pass computes the logits again: 4.


class _ForwardArguments[Params](NamedTuple):
    call: LinearArguments[Params]
    output_mask: OutputMask = (False,) * len(_GRADIENT_NAMES)  # It selects gradients to precompute.


class _BackwardArguments[Params](NamedTuple):
    call: LinearArguments[Params]
    saved_statistics: Tensor | None
    grad_outputs: GradOutputs
    output_mask: OutputMask


def select_gradient_mode(plan: ChunkPlan, needs_grad: Names, guess: int) -> GradientMode:
    # A compiler would copy kept logits, and a checkpoint would not free them.
    kernel = plan.kernel
    is_eager = is_real_tensor(kernel.layout.input) and not is_recorded()
    if is_eager and not are_saved_tensor_hooks_active() and plan.should_keep_logits(needs_grad):
        return GradientMode.KEEP_LOGITS
    can_precompute = bool(needs_grad) and has_safe_loss_scale(plan)
    if kernel.reduction == NONE:
        # A row's gradients take its one upstream value later. The others need one for all rows.
        value_shape = kernel.row_outputs["values"].shape[len(kernel.layout.row_shape) :]
        is_frozen = not any(name in needs_grad for name in _SUMMED_NAMES)
        can_scale = guess == UNIFORM_GRADIENT or (is_frozen and guess == PER_ROW_GRADIENT)
        can_precompute = can_precompute and can_scale and all(x == 1 for x in value_shape)
    return GradientMode.PRECOMPUTE if can_precompute else GradientMode.RECOMPUTE


def is_uniform(tensor: Tensor) -> bool:
    """This waits for the device."""
    flat = tensor.flatten()
    return bool((flat == flat[:1]).all())


def _to_names(output_mask: OutputMask) -> Names:
    return [name for name, is_needed in zip(_GRADIENT_NAMES, output_mask, strict=True) if is_needed]


class LinearOperator[Params]:
    """The forward and the backward operator of one loss.

    Args:
        make_kernel: Takes a `Head`, a record of `params_type` and a `VocabShard`.
        compute_unfused: Takes a small head and that record. It may decline with None.
    """

    def __init__(
        self,
        name: str,
        params_type: type[Params],
        make_kernel: Callable[..., Any],
        compute_unfused: Callable[[HeadArguments, Params], RowOutputs | None],
    ) -> None:
        self.name, self._make_kernel, self._compute_unfused = name, make_kernel, compute_unfused
        self.layout = RecordLayout(LinearArguments[params_type])  # type: ignore[valid-type]
        self.forward = Operator(
            name,
            _ForwardArguments[params_type],  # type: ignore[valid-type]
            ForwardResults,
            self._infer_forward,
            self._compute_forward,
        )
        self.backward = Operator(
            f"{name}_backward",
            _BackwardArguments[params_type],  # type: ignore[valid-type]
            LinearGradients,
            self._infer_backward,
            self._compute_backward,
            is_backward=True,
        )
        apply = get_fast_apply(FusedLinearFunction)
        self.forward.register_gradient(lambda *values: apply(*values, self), self._decompose)
        for operator in self.forward, self.backward:
            register_flop_formula(operator.op.overloadpacket, get_raw=True)(
                partial(self._count_flops, operator.layout)
            )

    def __call__(
        self, arguments: LinearArguments[Params], shard: VocabShard | None = None
    ) -> RowOutputs:
        arguments = arguments if shard is None else arguments._replace(shard=shard)
        outputs = None
        if not (arguments.chunk_size or arguments.shard.group_names) and is_small(arguments.head):
            try:
                outputs = self._compute_unfused(arguments.head, arguments.params)
            except ValueError:
                self.make_plan(arguments)  # Its errors have the names of this function's arguments.
                raise
        return outputs or self.call_fused(arguments)

    def call_fused(self, arguments: LinearArguments[Params]) -> RowOutputs:
        return self.forward(_ForwardArguments(arguments)).outputs

    def make_plan(
        self, call: LinearArguments[Params], saved_statistics: Tensor | None = None
    ) -> ChunkPlan:
        head = Head(call.head)
        kernel = self._make_kernel(head, call.params, call.shard)
        if call.shard.group_names:
            kernel = ShardKernel(kernel, call, saved_statistics)
        return ChunkPlan(head, kernel, call.skip_ignored_rows, call.chunk_size, call.shard)

    def _compute_forward(self, arguments: _ForwardArguments[Params]) -> ForwardResults:
        plan, needs_grad = self.make_plan(arguments.call), _to_names(arguments.output_mask)
        return precompute_gradients(plan, needs_grad) if needs_grad else compute_forward(plan)

    def _compute_backward(self, arguments: _BackwardArguments[Params]) -> LinearGradients:
        plan = self.make_plan(arguments.call, arguments.saved_statistics)
        return compute_backward(plan, arguments.grad_outputs, _to_names(arguments.output_mask))

    def _infer_forward(self, arguments: _ForwardArguments[Params]) -> ForwardResults:
        head, kernel, *_ = self.make_plan(arguments.call)
        needs_grad = _to_names(arguments.output_mask)
        new_scalar = partial(kernel.layout.input.new_empty, (), dtype=kernel.compute_dtype)
        outputs = allocate_outputs(kernel)
        return ForwardResults(
            outputs if kernel.reduction == NONE else outputs._replace(values=new_scalar()),
            new_scalar() if needs_grad else None,
            LinearGradients(
                head.allocate_gradients(needs_grad, is_rounded=False),
                allocate_kernel_gradients(kernel, needs_grad),
            ),
        )

    def _infer_backward(self, arguments: _BackwardArguments[Params]) -> LinearGradients:
        head, kernel, *_ = self.make_plan(arguments.call)
        needs_grad = _to_names(arguments.output_mask)
        return LinearGradients(
            head.allocate_gradients(needs_grad, is_rounded=True),
            allocate_kernel_gradients(kernel, needs_grad),
        )

    def _decompose(self, arguments: _ForwardArguments[Params]) -> ForwardResults:
        head, kernel, *_ = self.make_plan(arguments.call)
        return ForwardResults(kernel.decompose(head.decompose()))

    def _count_flops(self, layout: RecordLayout[Any], *values: Any, out_val: Any = None) -> int:
        arguments = layout.unflatten(values)
        plan = self.make_plan(arguments.call)
        grad_outputs = getattr(arguments, "grad_outputs", None)
        logits = plan.kernel.layout
        rows = plan.select_rows(grad_outputs) if is_real_tensor(logits.input) else None
        return plan.count_flops(
            logits.row_count if rows is None else len(rows), _to_names(arguments.output_mask)
        )


class FusedLinearFunction(torch.autograd.Function):
    """Its inputs are a forward operator's flat arguments, and then the `LinearOperator`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Values:
        *values, operator = inputs
        ctx.operator, ctx.layout = operator, operator.forward.layout
        call, output_mask = ctx.layout.unflatten(values).call, get_output_mask(ctx, _GRADIENT_NAMES)
        plan = operator.make_plan(call)
        ctx.mode = select_gradient_mode(plan, _to_names(output_mask), call.gradient_guess)
        if ctx.mode is GradientMode.KEEP_LOGITS:
            call = call._replace(chunk_size=max(plan.kernel.layout.row_count, 1))
            ctx.kept_chunks = []
            results = _run_driver(
                compute_forward, plan._replace(chunk_size=call.chunk_size), ctx.kept_chunks
            )
        elif ctx.mode is GradientMode.PRECOMPUTE:
            results = operator.forward.call_kernel(_ForwardArguments(call, output_mask))
        else:
            results = operator.forward.call_kernel(_ForwardArguments(call))
        outputs = results.outputs
        saved = (
            outputs.saved_statistics,
            results.gradient_scale,
            *_GRADIENTS.flatten(results.gradients),
        )
        save_arguments(ctx, ctx.layout, ctx.layout.flatten(_ForwardArguments(call)), *saved)
        ctx.set_materialize_grads(False)
        constants = [name for name, x in plan.kernel.row_outputs.items() if not x.is_differentiable]
        ctx.mark_non_differentiable(*(getattr(outputs, name) for name in constants))
        return _RESULTS.flatten(ForwardResults(outputs))

    @staticmethod
    def backward(ctx: Any, grad_values: Any, grad_entropy: Any, *_: Any) -> Gradients:
        operator, grad_outputs = ctx.operator, GradOutputs(grad_values, grad_entropy)
        present = [x for x in grad_outputs if x is not None]
        if not present:
            return arrange_gradients(ctx, {})
        check_first_order(operator.name)
        arguments, saved_statistics, gradient_scale, *precomputed = load_arguments(ctx)
        call, output_mask = arguments.call, get_output_mask(ctx, _GRADIENT_NAMES)
        values = operator.layout.to_dict(call)
        can_overwrite = not (is_compiling() or any(map(is_legacy_batched, present)))
        # Only the first backward pass through a retained graph finds the kept logits.
        kept_chunks = None if is_compiling() else vars(ctx).pop("kept_chunks", None)
        gradients: dict[str, Any] = {}
        if ctx.mode is GradientMode.PRECOMPUTE and grad_entropy is None:
            gradients = dict(zip(_GRADIENT_NAMES, precomputed, strict=True))
            gradients = _scale_gradients(
                ctx, gradients, gradient_scale * grad_values, values, can_overwrite
            )
        missing_mask = [
            is_needed and name not in gradients
            for name, is_needed in zip(_GRADIENT_NAMES, output_mask, strict=True)
        ]
        if can_overwrite and kept_chunks:
            plan = operator.make_plan(call, saved_statistics)
            gradients = _GRADIENTS.to_dict(
                _run_driver(
                    compute_backward, plan, grad_outputs, _to_names(output_mask), kept_chunks
                )
            )
        elif any(missing_mask):
            arguments = _BackwardArguments(call, saved_statistics, grad_outputs, missing_mask)
            gradients = _GRADIENTS.to_dict(operator.backward.call_kernel(arguments)) | gradients
        return arrange_gradients(ctx, gradients, values["temperature_tensor"])


def _run_driver[Result](
    function: Callable[..., Result], plan: ChunkPlan, *arguments: Any
) -> Result:
    """Kept logits never occur in a graph, so they need no operator, but only its error types."""
    try:
        return function(plan, *arguments)
    except RuntimeError as error:
        check_out_of_memory(error, plan.kernel.layout.input)
        raise


def _scale_gradients(
    ctx: Any, gradients: dict[str, Any], scale: Tensor, values: dict[str, Any], can_overwrite: bool
) -> dict[str, Any]:
    """Multiply the precomputed `gradients`, and round each to its dtype in `values`.

    `scale` is a scalar or has a value for each row. If those differ, sums over rows are omitted.
    """
    is_eager = can_overwrite and is_real_tensor(scale)
    # A later backward pass or a saved-tensor hook may read the saved gradients again.
    is_reusable = is_eager and not (is_graph_retained() or has_saved_tensor_hooks(ctx))
    row_scale = common_scale = scale
    if scale.dim():
        row_scale = scale.reshape(values["input"].shape[:-1])
        is_guessed = is_eager and values["gradient_guess"] == UNIFORM_GRADIENT
        common_scale = scale.flatten()[:1].sum() if is_guessed and is_uniform(scale) else None  # type: ignore[assignment]

    def multiply(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        if is_eager:
            return scale_gradient(gradient, factor, dtype, is_reusable)
        return decompose_scale_gradient(gradient, factor)

    scaled = {}
    for name, x in gradients.items():
        factor = common_scale if name in _SUMMED_NAMES else row_scale
        if x is None or factor is None:
            continue
        if name == "temperature_tensor":  # It is rounded only after its sum over rows.
            scaled[name] = multiply(x.unsqueeze(-1), factor, x.dtype).squeeze(-1)
        else:
            scaled[name] = multiply(x, factor, values[name].dtype)
    return scaled
