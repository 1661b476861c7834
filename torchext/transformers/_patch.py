"""Makes a model's call with labels run with a `FusedHead`.

The model's forward hooks begin and end such a call, because other libraries replace, unwrap and
copy `forward`, and all of them keep the hooks. A wrapper of `forward` does the same for callers
that skip the hooks, as PEFT does. Neither refers to the model strongly, so `del model` frees it.
"""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from torchext._validation import parse_non_negative, parse_unit_interval, to_bool
from torchext.transformers._fused_head import FusedHead, HeadOptions
from torchext.transformers._head_layers import parse_head_layer
from torchext.transformers._outputs import convert_output

_PATCH_ATTRIBUTE = "_torchext_patch"
_TRL_KEYWORD = "fused_lm_head"  # With it, TRL's wrapper replaces the model's forward by its own.

type _Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Patch:
    """One model's options and hooks, and the state of its running call."""

    def __init__(self, model: Any, options: HeadOptions, fuse_evaluation: bool) -> None:
        self._options, self._fuse_evaluation = options, fuse_evaluation
        # PEFT and `resize_token_embeddings` replace the head, and keep its name.
        head = model.get_output_embeddings()
        self._head_name = next(name for name, x in model.named_modules() if x is head)
        self._labels_index = list(inspect.signature(model.forward).parameters).index("labels")
        self.running_model: nn.Module | None = None  # It may be a shallow copy of `model`.
        self._head: FusedHead | None = None
        self._is_bypassed = False
        self.hook_handles = [
            model.register_forward_pre_hook(self.begin_call, with_kwargs=True),
            model.register_forward_hook(self.end_call, prepend=True, always_call=True),
        ]
        if options.changes_loss and model.base_model is not model:
            self.hook_handles.append(
                model.base_model.register_forward_pre_hook(self._check_decoder)
            )

    def begin_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        if getattr(model, "_is_replica", False):
            raise ValueError(
                "patch_causal_lm does not support DataParallel; use DistributedDataParallel, for "
                "example through torchrun"
            )
        self._restore_head()  # A KeyboardInterrupt skips `end_call`.
        self.running_model, self._is_bypassed = model, bool(kwargs.get(_TRL_KEYWORD))
        skip_logits = kwargs.get("skip_logits")
        kwargs = {name: x for name, x in kwargs.items() if name != "skip_logits"}
        if skip_logits is None:
            should_fuse = model.training or self._fuse_evaluation
        else:
            should_fuse = to_bool("skip_logits", skip_logits)
        if not should_fuse:
            self._warn_about_omitted_options(model, "with skip_logits=False")
            return args, kwargs
        if self._is_bypassed:
            warnings.warn(
                "TRL computes this loss without patch_causal_lm: use torchext.trl.patch_trainers()",
                stacklevel=2,
            )
            return args, kwargs
        labels = (
            args[self._labels_index] if len(args) > self._labels_index else kwargs.get("labels")
        )
        if labels is None and kwargs.get("shift_labels") is not None:
            # A model computes no loss without `labels`. Empty ones raise if its loss reads them.
            labels = kwargs["shift_labels"][:0]
            kwargs = kwargs | {"labels": labels}
        if labels is not None:
            # This shadows the submodule, so the module tree that FSDP and PEFT read is unchanged.
            parent, name = self._find_head(model)
            options = self._options
            if not model.training:  # An evaluation loss has the same value, fused or not.
                options = options._replace(z_loss=0.0, label_smoothing=0.0)
            self._head = parent.__dict__[name] = FusedHead(getattr(parent, name), options)
        elif skip_logits:
            raise ValueError("skip_logits=True needs labels or shift_labels, got neither")
        else:
            self._warn_about_omitted_options(
                model,
                "without labels, which Trainer makes under label_smoothing_factor or "
                "compute_loss_func",
            )
        return args, kwargs

    def end_call(self, model: nn.Module, args: Any, output: Any) -> Any:
        """`output` is None if the call has raised."""
        head = self._head
        self._restore_head()
        if head is None or output is None:
            return output
        if head.token_accuracy is None:
            raise ValueError(
                f"patch_causal_lm cannot fuse the loss of {type(model).__name__}, whose forward "
                f"did not pass the output of {self._head_name} to cross_entropy"
            )
        return convert_output(output, head.token_accuracy)

    def _warn_about_omitted_options(self, model: nn.Module, cause: str) -> None:
        if self._options.changes_loss and model.training and torch.is_grad_enabled():
            warnings.warn(
                f"z_loss and label_smoothing of patch_causal_lm do not apply to a call {cause}",
                stacklevel=3,
            )

    def _find_head(self, model: Any) -> tuple[nn.Module, str]:
        parent_name, _, name = self._head_name.rpartition(".")
        return model.get_submodule(parent_name), name

    def _restore_head(self) -> None:
        if self._head is not None:
            parent, name = self._find_head(self.running_model)
            del parent.__dict__[name]
        self._head = self.running_model = None

    def _check_decoder(self, decoder: nn.Module, args: Any) -> None:
        is_bypassed = self.running_model is None or self._is_bypassed
        if decoder.training and torch.is_grad_enabled() and is_bypassed:
            raise ValueError(
                "z_loss and label_smoothing of patch_causal_lm would be omitted, because the "
                "decoder was called without the patched forward, as TRL and Liger call it"
            )


class _ForwardWrapper:
    """A model's `forward` attribute. It forwards every call if the model is no longer patched."""

    def __init__(self, model: nn.Module, inner_forward: Callable[..., Any] | None) -> None:
        self._get_model = weakref.ref(model)
        self.inner_forward = inner_forward  # Another library's wrapper, if any.

    def __getstate__(self) -> tuple[Any, ...]:
        return self._get_model(), self.inner_forward

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._get_model, self.inner_forward = weakref.ref(state[0]), state[1]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows it, and so does accelerate to remove its own wrapper."""
        return self._bind_inner_forward(self._get_model())

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this and binds it again, so that `deepcopy` can bind it to the copy."""

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._run(model, args, kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self._get_model()).forward)  # type: ignore[union-attr]
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._get_model()
        if model is None:
            raise ReferenceError("the model of this forward was deleted: keep a reference to it")
        return self._run(model, args, kwargs)

    def _run(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        patch = getattr(model, _PATCH_ATTRIBUTE, None)
        if patch is None or patch.running_model is not None:
            return self._bind_inner_forward(getattr(patch, "running_model", model))(*args, **kwargs)
        output = None
        try:
            args, kwargs = patch.begin_call(model, args, kwargs)
            output = self._bind_inner_forward(model)(*args, **kwargs)
        finally:
            output = patch.end_call(model, args, output)
        return output

    def _bind_inner_forward(self, model: Any) -> Callable[..., Any]:
        """`model` may be a copy of the one that `inner_forward` is bound to."""
        inner = self.inner_forward
        if inner is None:
            return functools.partial(type(model).forward, model)
        if model is self._get_model():
            return inner
        if isinstance(inner, MethodType):
            return MethodType(inner.__func__, model)
        if isinstance(inner, functools.partial) and inner.args == (self._get_model(),):
            return functools.partial(inner.func, model, **inner.keywords)
        return inner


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
    fuse_evaluation: bool = False,
) -> Model:
    """Make a transformers model compute its training loss with `linear_cross_entropy`, in place.

    In training mode, a call with `labels` or `shift_labels` then gives the same loss and gradients
    without the logits: the output has `logits=None` and a `token_accuracy`. With
    `fuse_evaluation=True`, so does one in evaluation mode, whose loss has neither `z_loss` nor
    `label_smoothing`. A call with `skip_logits=True` is fused in either mode, and one with
    `skip_logits=False` in neither. Other calls do not change. If the loss cannot be fused, this
    function or that call raises `ValueError`. The other options are those of
    `linear_cross_entropy`, and patching again replaces all of them.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> tokens = torch.tensor([[5, 6, 7]])
    >>> output = torchext.transformers.patch_causal_lm(model)(tokens, labels=tokens)
    >>> output.loss.requires_grad, output.logits
    (True, None)
    """
    options = HeadOptions(
        parse_non_negative("z_loss", z_loss),
        parse_unit_interval("label_smoothing", label_smoothing),
        chunk_size,
    )
    fuse_evaluation = to_bool("fuse_evaluation", fuse_evaluation)
    pretrained = _find_pretrained_model(model)
    head = pretrained.get_output_embeddings()
    if head is None or "labels" not in inspect.signature(pretrained.forward).parameters:
        raise ValueError(
            "model must have a language-model head and take labels, got "
            f"{type(pretrained).__name__}"
        )
    parse_head_layer(head)
    unpatch_causal_lm(pretrained)
    setattr(pretrained, _PATCH_ATTRIBUTE, _Patch(pretrained, options, fuse_evaluation))
    pretrained.forward = _ForwardWrapper(pretrained, vars(pretrained).get("forward"))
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
    attributes = vars(_find_pretrained_model(model))
    if patch := attributes.pop(_PATCH_ATTRIBUTE, None):
        for handle in patch.hook_handles:
            handle.remove()
    if isinstance(wrapper := attributes.get("forward"), _ForwardWrapper):
        del attributes["forward"]
        if wrapper.inner_forward is not None:
            attributes["forward"] = wrapper.inner_forward
    return model
