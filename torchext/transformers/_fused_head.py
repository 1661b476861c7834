"""Defers the call of a model's head until its loss, and then fuses the two."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchext._ops.linear_cross_entropy import linear_cross_entropy
from torchext.transformers._deferred_logits import DeferredLogits, get_execution_mode
from torchext.transformers._head_layers import LinearOperands, add_biases, parse_head_layer


class HeadOptions(NamedTuple):
    z_loss: float
    label_smoothing: float
    chunk_size: int | None

    @property
    def changes_loss(self) -> bool:
        return self.z_loss > 0 or self.label_smoothing > 0


class FusedHead:
    """Replaces the head during one call of the model."""

    def __init__(self, head: nn.Module, options: HeadOptions) -> None:
        self._layer, self._options = parse_head_layer(head), options
        self.token_accuracy: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer.module, name)

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(
            hidden,
            tuple(self._layer.draw_dropout_masks(hidden)),
            self._layer.class_count,
            self._compute_loss,
            get_execution_mode(hidden.device),
        )

    def _compute_loss(self, logits: DeferredLogits, target: Tensor, **keywords: Any) -> Tensor:
        """Compute the loss inside a call of the head, since FSDP gathers its weight only there."""
        if len(target) == 0 < len(logits.hidden):
            raise ValueError("labels are required, because this model's loss ignores shift_labels")
        if keywords["label_smoothing"] and self._options.label_smoothing:
            raise ValueError("label_smoothing must be 0 for a model whose own loss smooths labels")
        keywords["label_smoothing"] += self._options.label_smoothing
        losses = []

        def compute_output(operands: LinearOperands) -> Tensor:
            operands = self._transform_classes(operands, logits)
            losses.append(self._run_fused_loss(operands, target, **keywords))
            # FSDP hooks the output's gradient, but it may also round the output to 16 bits. So
            # the output is a zero that depends on the loss.
            return losses[0].flatten()[:0].sum()

        zero = self._layer.call(logits.hidden, iter(logits.dropout_masks), compute_output)
        return (losses[0] + zero).float()

    def _transform_classes(
        self, operands: LinearOperands, logits: DeferredLogits
    ) -> LinearOperands:
        """Apply the slice of the classes and the bias that `logits` has recorded."""
        input, weight, bias = operands
        if len(weight) != self._layer.class_count:
            raise ValueError(
                f"patch_causal_lm expected {self._layer.class_count} rows in the head's weight, "
                f"got {len(weight)}"
            )
        if logits.class_count < len(weight):  # The backward pass of a slice copies the gradient.
            classes = slice(logits.first_class_index, logits.first_class_index + logits.class_count)
            weight, bias = weight[classes], None if bias is None else bias[classes]
        bias = add_biases(bias, None if logits.bias is None else logits.bias.to(weight.device))
        return LinearOperands(input, weight, None if bias is None else bias.to(weight.dtype))

    def _run_fused_loss(self, operands: LinearOperands, target: Tensor, **keywords: Any) -> Tensor:
        target = target.to(operands.input.device)
        loss, statistics = linear_cross_entropy(
            operands.input,
            operands.weight,
            target,
            linear_bias=operands.bias,
            z_loss=self._options.z_loss,
            chunk_size=self._options.chunk_size,
            # Skipping synchronizes with a GPU, which a compiled CUDA graph does not allow.
            skip_ignored_rows=None if torch.compiler.is_compiling() else True,
            return_statistics=True,
            **keywords,
        )
        if self.token_accuracy is None:  # Any later loss is an auxiliary one.
            is_valid = target != keywords["ignore_index"]
            correct_count = (is_valid & (statistics.argmax == target)).sum()
            self.token_accuracy = correct_count / is_valid.sum().clamp_min(1)
        return loss
