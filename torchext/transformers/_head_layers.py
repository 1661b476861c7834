"""Reduces a head, with PEFT's wrappers and adapters, to the operands of one `F.linear`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchext.transformers._deferred_logits import get_execution_mode
from torchext.transformers._module_calls import (
    call_with_forward,
    get_checked_module,
    get_class_name,
    get_forward_function,
)

_RANK_ALIGNMENT = 8  # A 16-bit CUDA matmul needs rows of a multiple of 16 bytes for its fast path.


class LinearOperands(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None


type Callback = Callable[[LinearOperands], Tensor]


def add_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _check_weight(weight: Tensor) -> Tensor:
    if type(weight) not in (Tensor, nn.Parameter):  # A subclass can override `F.linear`.
        raise ValueError(
            f"patch_causal_lm needs a plain tensor as the head's weight, got {type(weight)}"
        )
    return weight


class HeadLayer:
    """A checked module of the head, which passes its input to `inner` unless a subclass differs."""

    def __init__(self, module: Any, inner: "HeadLayer") -> None:
        self.module, self._inner = module, inner
        self.class_count: int = inner.class_count

    def draw_dropout_masks(self, hidden: Tensor) -> list[Tensor]:
        """Return the masks that the stock head would draw for `hidden`, in its order."""
        return self._inner.draw_dropout_masks(hidden)

    def call(self, input: Tensor, masks: Iterator[Tensor], callback: Callback) -> Tensor:
        """Return `callback(operands)`, which runs inside a call of each module that has one."""
        return call_with_forward(self.module, input, lambda x: self._forward(x, masks, callback))

    def _forward(self, input: Tensor, masks: Iterator[Tensor], callback: Callback) -> Tensor:
        return self._inner.call(input, masks, callback)


class _LinearLayer(HeadLayer):
    def __init__(self, module: Any) -> None:
        # PEFT's tied copy of a head has a wrong `out_features`, and FSDP1 flattens a weight.
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        is_matrix = weight is not None and weight.dim() == 2
        self.module = module
        self.class_count = module.weight.shape[0] if is_matrix else module.out_features

    def draw_dropout_masks(self, hidden: Tensor) -> list[Tensor]:
        return []

    def _forward(self, input: Tensor, masks: Iterator[Tensor], callback: Callback) -> Tensor:
        return callback(LinearOperands(input, _check_weight(self.module.weight), self.module.bias))


class _DisabledAdapterLayer(HeadLayer):
    def _forward(self, input: Tensor, masks: Iterator[Tensor], callback: Callback) -> Tensor:
        if self.module.merged:
            self.module.unmerge()  # PEFT's forward has this side effect too.
        return super()._forward(input, masks, callback)


class _TrainableTokensLayer(HeadLayer):
    """It replaces rows of the weight, and does not call its base layer."""

    def _forward(self, input: Tensor, masks: Iterator[Tensor], callback: Callback) -> Tensor:
        module = self.module
        names = [x for x in module.active_adapters if x in module.trainable_tokens_delta]
        module._check_overlapping_tokens(names)  # noqa: SLF001
        _check_weight(module.base_layer.weight)
        weight = module.get_merged_weights(names)
        return callback(LinearOperands(input, weight, module.base_layer.bias))


class _LoraAdapter:
    def __init__(self, module: Any, name: str) -> None:
        if name in module.lora_variant:
            raise ValueError(
                "patch_causal_lm supports only plain LoRA on the head, got "
                f"{type(module.lora_variant[name]).__name__} for the adapter {name!r}"
            )
        dropout = get_checked_module(module.lora_dropout[name])
        if get_forward_function(dropout) not in (nn.Dropout.forward, nn.Identity.forward):
            raise ValueError(
                "patch_causal_lm needs torch.nn.Dropout as the head's lora_dropout, got "
                f"{get_class_name(dropout)}"
            )
        self.drop_probability = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        self.down_projection, self.scaling = module.lora_A[name], module.scaling[name]
        self.up_projection = parse_head_layer(module.lora_B[name])

    def draw_dropout_mask(self, hidden: Tensor) -> Tensor:
        ones = torch.ones_like(hidden, dtype=self.down_projection.weight.dtype)
        return nn.functional.dropout(ones, self.drop_probability) != 0

    def call(self, input: Tensor, masks: Iterator[Tensor], callback: Callback) -> Tensor:
        input = input.to(self.down_projection.weight.dtype)
        if self.drop_probability:
            input = input * next(masks).to(input.device)
            if self.drop_probability < 1:
                input = input / (1 - self.drop_probability)

        def apply_scaling(term: LinearOperands) -> Tensor:
            bias = None if term.bias is None else term.bias * self.scaling
            return callback(LinearOperands(term.input * self.scaling, term.weight, bias))

        return self.up_projection.call(self.down_projection(input), masks, apply_scaling)


class _LoraLayer(HeadLayer):
    """`x @ W.T + z @ B.T` equals `[x, z] @ [W, B].T`, where `z` is the low-rank activation.

    Unlike `W + B @ A`, this allows dropout, and a 16-bit `W` does not absorb a small update.
    """

    def __init__(self, module: Any, inner: HeadLayer, names: Sequence[str]) -> None:
        super().__init__(module, inner)
        self._adapters = [_LoraAdapter(module, name) for name in names]

    def draw_dropout_masks(self, hidden: Tensor) -> list[Tensor]:
        masks = super().draw_dropout_masks(hidden)
        return masks + [x.draw_dropout_mask(hidden) for x in self._adapters if x.drop_probability]

    def _forward(self, input: Tensor, masks: Iterator[Tensor], callback: Callback) -> Tensor:
        def collect_terms(*terms: LinearOperands) -> Tensor:
            if len(terms) > len(self._adapters):
                return callback(_concatenate_terms(terms))
            adapter = self._adapters[len(terms) - 1]
            return adapter.call(input, masks, lambda term: collect_terms(*terms, term))

        return self._inner.call(input, masks, collect_terms)


def _concatenate_terms(terms: Sequence[LinearOperands]) -> LinearOperands:
    """Return the operands of the sum of `terms`, in the dtype of the first term's matmul."""
    weight = terms[0].weight
    _, autocast_dtype = get_execution_mode(weight.device)
    is_autocast = autocast_dtype is not None and weight.dtype != torch.float64
    dtype = autocast_dtype if is_autocast else weight.dtype

    def concatenate(matrices: list[Tensor]) -> Tensor:
        matrices = [x.to(weight.device, dtype) for x in matrices]
        padding_size = -sum(x.shape[1] for x in matrices) % _RANK_ALIGNMENT
        return torch.cat([*matrices, matrices[0].new_zeros(len(matrices[0]), padding_size)], 1)

    bias = None
    for term in terms:
        bias = add_biases(bias, term.bias)
    return LinearOperands(
        concatenate([x.input for x in terms]), concatenate([x.weight for x in terms]), bias
    )


def _parse_modules_to_save(module: Any) -> HeadLayer:
    names, copies = module.active_adapters, module.modules_to_save
    is_active = not module.disable_adapters and names and all(x in copies for x in names)
    inner = copies[names[0]] if is_active else module.original_module
    return HeadLayer(module, parse_head_layer(inner))


def _parse_lora(module: Any) -> HeadLayer:
    inner = parse_head_layer(module.base_layer)
    names = [x for x in module.active_adapters if x in module.lora_A]
    if module.disable_adapters:
        return _DisabledAdapterLayer(module, inner)
    if module.merged or not names:
        return HeadLayer(module, inner)
    return _LoraLayer(module, inner, names)


def _parse_trainable_tokens(module: Any) -> HeadLayer:
    inner = parse_head_layer(module.base_layer)
    if not isinstance(inner, _LinearLayer):
        raise ValueError(
            "patch_causal_lm needs torch.nn.Linear as the base layer of trainable tokens, got "
            f"{get_class_name(inner.module)}"
        )
    has_tokens = any(x in module.trainable_tokens_delta for x in module.active_adapters)
    if module.disable_adapters or not has_tokens:
        return _DisabledAdapterLayer(module, inner)
    return HeadLayer(module, inner) if module.merged else _TrainableTokensLayer(module, inner)


# The keys are names because PEFT is optional, and because a subclass may compute something else.
_PEFT_PARSERS: dict[str, Callable[[Any], HeadLayer]] = {
    "peft.tuners.lora.layer.Linear": _parse_lora,
    "peft.tuners.trainable_tokens.layer.TrainableTokensLayer": _parse_trainable_tokens,
    "peft.utils.other.ModulesToSaveWrapper": _parse_modules_to_save,
    "peft.utils.other.TrainableTokensWrapper": lambda module: HeadLayer(
        module, parse_head_layer(module.token_adapter)
    ),
}


def parse_head_layer(module: nn.Module) -> HeadLayer:
    """Raise unless a call of `module`, with its current adapters, equals one `F.linear`."""
    module = get_checked_module(module)
    forward = get_forward_function(module)
    if forward is nn.Linear.forward:
        return _LinearLayer(module)
    class_name = get_class_name(module)
    if class_name in _PEFT_PARSERS and forward is type(module).forward:
        return _PEFT_PARSERS[class_name](module)
    raise ValueError(
        "patch_causal_lm needs a head with the forward of torch.nn.Linear, or of PEFT's LoRA, "
        f"modules_to_save or trainable tokens around one, got another forward in {class_name}"
    )
