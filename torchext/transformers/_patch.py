"""Wraps a model's `forward`, which then runs with a `FusedHead` to compute a training loss."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from torchext._validation import check_non_negative, check_unit_interval
from torchext.transformers._deferred_logits import DeferredLogits
from torchext.transformers._fused_head import FusedHead, HeadOptions, check_head, override_attribute

_PATCH_ATTRIBUTE = "_torchext_patch"
_TRL_KEYWORD = "fused_lm_head"  # With it, TRL's wrapper replaces the model's forward by its own.
_OUTPUT_TYPES: dict[type, type] = {}


def _convert_to_tuple(output: Any) -> tuple[Any, ...]:
    """Omitting `logits` like any other None would move the later fields to its index."""
    values = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return tuple(x for name, x in values.items() if x is not None or name == "logits")


@torch.compiler.assume_constant_result  # Dynamo cannot trace the creation of a class.
def _register_output_type(base: type) -> None:
    """DDP and accelerate rebuild an output from its fields, so `token_accuracy` must be one."""
    if base not in _OUTPUT_TYPES:
        fields = [("token_accuracy", Tensor | None, None)]
        _OUTPUT_TYPES[base] = dataclasses.make_dataclass(
            base.__name__, fields, bases=(base,), namespace={"to_tuple": _convert_to_tuple}
        )


def _convert_output(output: Any, token_accuracy: Tensor) -> Any:
    if isinstance(output, tuple):
        return *(None if isinstance(x, DeferredLogits) else x for x in output), token_accuracy
    fields = {name: x for name, x in output.items() if not isinstance(x, DeferredLogits)}
    _register_output_type(type(output))
    return _OUTPUT_TYPES[type(output)](**fields, token_accuracy=token_accuracy)


class _PatchedForward:
    """A model's `forward` attribute. Unlike a bound method, it is pickled with its state."""

    def __init__(self, model: Any, head_name: str) -> None:
        self._model, self._head_name = model, head_name
        self._inner_forward = vars(model).get("forward")  # Another library's wrapper, if any.
        self._labels_index = list(self.__signature__.parameters).index("labels")
        self._options: HeadOptions | None = None
        self._hook_handles: list[RemovableHandle] = []
        self._is_running = False

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` select their arguments by it."""
        return inspect.signature(self._get_inner_forward())

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this and binds it again, so that `deepcopy` can bind it to the copy."""

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(model, _PATCH_ATTRIBUTE)(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self._model).forward)
        return forward

    def enable(self, options: HeadOptions) -> None:
        self._options, model = options, self._model
        self._hook_handles = [model.register_forward_pre_hook(self._check_call, with_kwargs=True)]
        if options.changes_loss and model.base_model is not model:
            handle = model.base_model.register_forward_pre_hook(self._check_decoder_call)
            self._hook_handles.append(handle)

    def disable(self) -> None:
        """If another library has wrapped this object, it remains, and forwards every call."""
        self._options = None
        for handle in self._hook_handles:
            handle.remove()
        if vars(self._model).get("forward") is self:
            del self._model.forward, vars(self._model)[_PATCH_ATTRIBUTE]
            if self._inner_forward is not None:
                self._model.forward = self._inner_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._options is None or not self._model.training or kwargs.get(_TRL_KEYWORD):
            return self._get_inner_forward()(*args, **kwargs)
        self._is_running = True
        try:
            return self._run_training_forward(self._options, args, kwargs)
        finally:
            self._is_running = False

    def _get_inner_forward(self) -> Callable[..., Any]:
        if self._inner_forward is None:
            return functools.partial(type(self._model).forward, self._model)
        return self._inner_forward

    def _run_training_forward(self, options: HeadOptions, args: Any, kwargs: dict[str, Any]) -> Any:
        forward, index = self._get_inner_forward(), self._labels_index
        labels = args[index] if len(args) > index else kwargs.get("labels")
        if labels is None and kwargs.get("shift_labels") is not None:
            # A model computes no loss without `labels`. Empty ones raise if its loss reads them.
            labels = kwargs["labels"] = kwargs["shift_labels"][:0]
        if labels is None:
            if options.changes_loss and torch.is_grad_enabled():
                warnings.warn(
                    "z_loss and label_smoothing of patch_causal_lm do not apply to a call without "
                    "labels, which Trainer makes under label_smoothing_factor or compute_loss_func",
                    stacklevel=2,
                )
            return forward(*args, **kwargs)

        parent_name, _, attribute = self._head_name.rpartition(".")
        parent = self._model.get_submodule(parent_name)
        head = FusedHead(getattr(parent, attribute), options)
        with override_attribute(parent, attribute, head):
            output = forward(*args, **kwargs)
        if head.token_accuracy is None:
            raise ValueError(
                f"patch_causal_lm cannot fuse the loss of {type(self._model).__name__}, whose "
                f"forward did not pass the output of {self._head_name} to cross_entropy"
            )
        return _convert_output(output, head.token_accuracy)

    def _check_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if module is not self._model:
            raise ValueError(
                "patch_causal_lm does not support shallow copies of a model, which DataParallel "
                "makes; use DistributedDataParallel, for example through torchrun"
            )
        if kwargs.get(_TRL_KEYWORD) and module.training:
            warnings.warn(
                "TRL computes this loss with its own fused head, not with patch_causal_lm's; to "
                "change that, subclass SFTTrainer with compute_loss = Trainer.compute_loss",
                stacklevel=2,
            )

    def _check_decoder_call(self, module: nn.Module, args: Any) -> None:
        if module.training and torch.is_grad_enabled() and not self._is_running:
            raise ValueError(
                "z_loss and label_smoothing of patch_causal_lm would be omitted, because the "
                "decoder was called without the patched forward, as TRL and Liger call it"
            )


def _find_pretrained_model(model: object) -> Any:
    """Look inside wrappers such as PEFT's, DDP and `torch.compile`."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be or contain a PreTrainedModel, got {type(model).__name__}")


def patch_causal_lm[Model: nn.Module](
    model: Model,
    *,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
) -> Model:
    """Make a transformers model compute its training loss with `linear_cross_entropy`, in place.

    In training mode, a call with `labels` or `shift_labels` then gives the same loss and gradients
    without the logits: the output has `logits=None` and a `token_accuracy`. Other calls do not
    change. If the loss cannot be fused, this function or that call raises `ValueError`. The
    options are those of `linear_cross_entropy`, and patching again replaces them.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> tokens = torch.tensor([[5, 6, 7]])
    >>> output = torchext.transformers.patch_causal_lm(model)(tokens, labels=tokens)
    >>> output.loss.requires_grad, output.logits
    (True, None)
    """
    options = HeadOptions(
        check_non_negative("z_loss", z_loss),
        check_unit_interval("label_smoothing", label_smoothing),
        chunk_size,
    )
    pretrained = _find_pretrained_model(model)
    head = pretrained.get_output_embeddings()
    if head is None or "labels" not in inspect.signature(pretrained.forward).parameters:
        raise ValueError(
            "model must have a language-model head and take labels, got "
            f"{type(pretrained).__name__}"
        )
    check_head(head)
    unpatch_causal_lm(pretrained)
    if not hasattr(pretrained, _PATCH_ATTRIBUTE):
        # PEFT and `resize_token_embeddings` replace the head, and keep its name.
        head_name = next(name for name, x in pretrained.named_modules() if x is head)
        pretrained.forward = _PatchedForward(pretrained, head_name)
        setattr(pretrained, _PATCH_ATTRIBUTE, pretrained.forward)
    getattr(pretrained, _PATCH_ATTRIBUTE).enable(options)
    return model


def unpatch_causal_lm[Model: nn.Module](model: Model) -> Model:
    """Undo `patch_causal_lm`, in place. A model that is not patched does not change.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> model = torchext.transformers.patch_causal_lm(model)
    >>> tokens = torch.tensor([[5, 6, 7]])
    >>> torchext.transformers.unpatch_causal_lm(model)(tokens, labels=tokens).logits.shape
    torch.Size([1, 3, 50257])
    """
    patch = getattr(_find_pretrained_model(model), _PATCH_ATTRIBUTE, None)
    if patch is not None:
        patch.disable()
    return model
