"""TRL's two per-token functions, with their parameters and results, on the fused head."""

from typing import Any

import torch
from torch import Tensor

from torchext._linear.arguments import (
    ENTROPY_GRADIENT,
    PER_ROW_GRADIENT,
    UNIFORM_GRADIENT,
    HeadArguments,
    LinearArguments,
    get_autocast_dtype,
    parse_head,
)
from torchext._linear.function import is_uniform
from torchext._ops.divergence import parse_divergence
from torchext._ops.linear_divergence import LINEAR_DIVERGENCE, make_divergence_params
from torchext._ops.linear_log_prob import (
    LINEAR_LOG_PROB,
    LinearLogProbParams,
    compute_log_prob_over_support,
)
from torchext._ops.log_prob import parse_log_prob
from torchext._row_statistics import RowOutputs
from torchext._sharding.collectives import UNSHARDED
from torchext._torch_compat import are_saved_tensor_hooks_active

_OPTIONAL_OUTPUTS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_SFT_OUTPUTS = "log_probs", "entropy", "is_top1"


class _GradientHistory:
    """Guesses that a backward pass resembles the last one. A wrong guess costs only time."""

    def __init__(self, can_be_uniform: bool) -> None:
        self._can_be_uniform = can_be_uniform
        self.guess = UNIFORM_GRADIENT if can_be_uniform else PER_ROW_GRADIENT

    def observe(self, outputs: RowOutputs) -> None:
        if outputs.values is not None and outputs.values.grad_fn is not None:
            outputs.values.grad_fn.register_prehook(self._update_guess)

    def _update_guess(self, grad_outputs: tuple[Tensor | None, ...]) -> None:
        grad_values, grad_entropy, *_ = grad_outputs
        if grad_values is None or grad_entropy is not None:
            self.guess = ENTROPY_GRADIENT
        elif self._can_be_uniform and is_uniform(grad_values):
            self.guess = UNIFORM_GRADIENT
        else:
            self.guess = PER_ROW_GRADIENT


class _Head:
    """Stands in for one of TRL's `autograd.Function`s."""

    compute: Any

    def __init__(self, original: Any) -> None:
        self._original = original
        self._histories: dict[Any, _GradientHistory] = {}

    @torch.compiler.disable  # The number of tokens and the guess change between calls.
    def apply(self, *arguments: Any) -> Any:
        # DeepSpeed's ZeRO-3 frees a weight between the passes, and only TRL gathers it again.
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        is_supported = all((x.is_cpu or x.is_cuda) and not hasattr(x, "ds_id") for x in tensors)
        return (self.compute if is_supported else self._original.apply)(*arguments)

    def _run(
        self, operator: Any, head: HeadArguments, params: Any, history: _GradientHistory
    ) -> Any:
        skip_ignored_rows, chunk_size = False, 0  # TRL has selected the rows.
        # A checkpoint repeats this call after the history has changed, and needs the same mode.
        guess = PER_ROW_GRADIENT if are_saved_tensor_hooks_active() else history.guess
        outputs = operator.call_fused(
            LinearArguments(head, params, skip_ignored_rows, chunk_size, UNSHARDED, guess)
        )
        history.observe(outputs)
        return outputs


def _parse_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    vocab_size: int | None,
    has_float32_logits: bool = False,
) -> HeadArguments:
    """TRL multiplies in the dtype of autocast or else of `hidden`, whichever the weight has."""
    dtype = get_autocast_dtype(hidden)

    def convert(parameter: Any) -> Any:
        if parameter is not None and vocab_size is not None and vocab_size < len(parameter):
            parameter = parameter[:vocab_size]
        is_converted = parameter is None or get_autocast_dtype(parameter) == dtype
        return parameter if is_converted else parameter.to(dtype)

    if logit_scale == 0:  # The fused head rejects it.
        hidden, bias, logit_scale = hidden * 0, None if bias is None else bias * 0, 1.0
    logit_dtype = torch.float32 if has_float32_logits and dtype.itemsize == 2 else None
    return parse_head(hidden, convert(weight), convert(bias), logit_dtype, logit_scale)


class LogProbHead(_Head):
    def compute(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = _OPTIONAL_OUTPUTS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Return the targets' log-probabilities, the optional outputs, and those of `score_ids`.

        `chunk_size` counts classes, which the fused head does not divide, so it is unused.
        """
        head, index = _parse_head(hidden, weight, bias, logit_scale, vocab_size), targets[:, None]
        if score_ids is not None:
            index = torch.cat([index, score_ids.clamp_min(-1)], 1)
        params = parse_log_prob(
            hidden,
            index,
            dim=-1,
            temperature=temperature,
            softcap=final_logit_softcapping,
            ignore_index=-1,
            return_entropy="entropy" in outputs,
        )
        dense_params = LinearLogProbParams(
            params,
            return_argmax="is_top1" in outputs,
            return_mean_logit="mean_logits" in outputs,
            return_log_sum_squares="log_sum_sq_probs" in outputs,
        )
        results: Any = RowOutputs()
        if support_ids is None:
            # Each trainer requests its own outputs, and only SFT weights all tokens equally.
            key = tuple(outputs)
            history = self._histories.setdefault(key, _GradientHistory(key == _SFT_OUTPUTS))
            results = self._run(LINEAR_LOG_PROB, head, dense_params, history)
            log_probs = results.values
        else:
            if any(name in outputs for name in _OPTIONAL_OUTPUTS):  # They cover all classes.
                history = _GradientHistory(can_be_uniform=False)
                history.guess = ENTROPY_GRADIENT
                results = self._run(LINEAR_LOG_PROB, head, dense_params, history)
            # TRL counts a target as part of its support.
            support = torch.cat([targets[:, None], support_ids], 1)
            params = params._replace(return_entropy=False)
            log_probs = compute_log_prob_over_support(head, params, support, skip_padding=True)
        return (
            log_probs[:, 0],
            results.entropy,
            results.log_sum_squares,
            results.mean_logit,
            None if results.argmax is None else results.argmax == targets,
            None if score_ids is None else log_probs[:, 1:],
        )


class DivergenceHead(_Head):
    def compute(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float = 1.0,
        student_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_final_logit_softcapping: float | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return each token's divergence, and the student's entropy without a gradient."""
        student, teacher = (
            _parse_head(*layer, vocab_size, has_float32_logits=True)
            for layer in (
                (student_hidden, student_weight, student_bias, student_logit_scale),
                (teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale),
            )
        )
        divergence, is_reversed = parse_divergence(
            student_hidden,
            temperature,
            student_final_logit_softcapping,
            teacher_final_logit_softcapping,
            row_mask=None,
            reduction="none",
            beta=beta,
        )
        params = make_divergence_params(teacher, divergence, is_reversed, return_entropy=True)
        history = self._histories.setdefault(None, _GradientHistory(can_be_uniform=True))
        results = self._run(LINEAR_DIVERGENCE, student, params, history)
        return results.values, results.entropy
