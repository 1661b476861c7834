"""Wraps every private PyTorch name that torchext calls, since any torch version may change them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

type OpOverload = torch._ops.OpOverload[..., Any]

_call_boxed = getattr(torch._C, "_dispatch_call_boxed", None)


def call_skipping_autograd(op: OpOverload, arguments: tuple[Any, ...]) -> Any:
    with _AutoDispatchBelowAutograd():
        if _call_boxed is None or has_torch_function(arguments):
            return op(*arguments)
        # The public call repeats that test, slowly, for each argument.
        return _call_boxed(op._handle, *arguments)


def trace_as[F: Callable[..., Any]](substitute: Callable[..., Any]) -> Callable[[F], F]:
    """Make Dynamo trace `substitute` in place of a function, at no cost to eager calls."""

    def decorate(function: F) -> F:
        vars(function)["_torchdynamo_inline"] = substitute
        return function

    return decorate


def is_dispatcher_observed() -> bool:
    """Whether a mode, the profiler, a tracer or a transform must see each operator call."""
    return (
        _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or profiler._is_profiler_enabled
        or _are_functorch_transforms_active()
    )


def is_real_tensor(tensor: Tensor) -> bool:
    """False for the tensors with which a compiler traces a graph."""
    return type(tensor) is Tensor and not tensor.is_meta


def is_recorded() -> bool:
    """Whether a tracer of real tensors is active, which would record one batch's branches."""
    if not is_dispatcher_observed():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # Its import takes a second.

    return torch.jit.is_tracing() or get_proxy_mode() is not None  # type: ignore[attr-defined]


def get_fast_apply(function: Any) -> Callable[..., Any]:
    """Return `function.apply` without its microseconds of preparation for torch.func.

    The engine also calls `backward` directly, instead of looking it up in each backward pass.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def is_transform_active() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether `autograd.grad(is_grads_batched=True)` has batched `tensor`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def get_backward_pass_id() -> int:
    """Return -1 outside a backward pass."""
    return torch._C._current_graph_task_id()


def is_graph_retained() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def are_saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@functools.cache
def _get_saved_attribute_names(node_type: Any) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def has_saved_tensor_hooks(node: Any) -> bool:
    """Whether any tensor that an autograd node has saved went through hooks."""
    for name in _get_saved_attribute_names(node.__class__):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # An earlier backward pass has released the node's tensors.
            continue
        for tensor in saved if isinstance(saved, tuple) else (saved,):
            if tensor is not None and tensor.unpack_hook is not None:
                return True
    return False


def get_sequence_number(node: Any) -> int:
    """Each thread numbers its autograd nodes in the order of their creation."""
    return node._sequence_nr()


def get_next_sequence_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def get_reference_count(tensor: Tensor) -> int:
    """Count the C++ references, of which all Python references together are one."""
    return tensor._use_count()


def get_storage_reference_count(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def get_version(tensor: Tensor) -> int:
    return tensor._version


def get_view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or else `tensor`."""
    return tensor if tensor._base is None else tensor._base


def get_activation_memory_budget(node_metadata: dict[str, Any]) -> float:
    return node_metadata.get("custom", {}).get(
        "_region_activation_memory_budget", torch._functorch.config.activation_memory_budget
    )


@functools.cache
def has_onednn_matmul(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies this 16-bit dtype on this processor."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


@functools.cache
def has_fast_cpu_matmul(dtype: torch.dtype) -> bool:
    """Without instructions for it, a 16-bit matmul takes 3 to 90 times as long as in float32."""
    if dtype.itemsize > 2:
        return True
    features = torch.cpu.get_capabilities()
    # oneDNN emulates bfloat16 on the first processors with AVX-512.
    is_emulated = features.get("avx512_f") and not features.get("avx512_bf16")
    return has_onednn_matmul(dtype) and not is_emulated


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert without synchronizing with the device."""
    torch._assert_async(condition, message)


def get_default_process_group() -> "torch.distributed.ProcessGroup":
    return torch.distributed.distributed_c10d._get_default_group()


def find_process_group(group_name: Any) -> "torch.distributed.ProcessGroup":
    return torch._C._distributed_c10d._resolve_process_group(group_name)


def all_reduce_sum(tensor: Tensor, group_name: str) -> Tensor:
    """Unlike `dist.all_reduce`, this can be traced in a backward pass."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group_name))


def get_output_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that receive the module's output or the gradient of that output."""
    registries = module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for registry in registries for hook in registry.values()]


def get_global_output_hooks() -> list[Callable[..., Any]]:
    """The same, for the hooks that apply to every module."""
    module = torch.nn.modules.module
    registries = (
        module._global_forward_hooks,
        module._global_backward_pre_hooks,
        module._global_backward_hooks,
    )
    return [hook for registry in registries for hook in registry.values()]


def get_ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def get_max_length(jagged: Any) -> int:
    """This waits for the device, unless the tensor has cached the length."""
    return jagged._get_max_seqlen()


def wrap_jagged_like(values: Tensor, like: Any) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values,
        like.offsets(),
        like.lengths(),
        like._ragged_idx,
        like._maybe_min_seqlen,
        like._maybe_max_seqlen,
    )
