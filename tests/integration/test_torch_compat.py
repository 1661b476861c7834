"""Each wrapper of a private PyTorch name, so that a new torch version fails here first."""

import inspect
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from torchext import _torch_compat as compat


def evaluate_in_backward(function, **options):
    """Return `function(grad)` from inside a backward pass."""
    x, results = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda grad: results.append(function(grad)))
    grad_output = torch.eye(2) if options.get("is_grads_batched") else torch.ones(2)
    torch.autograd.grad(y, x, grad_output, **options)
    return results[0]


def test_every_wrapper_is_called_here():
    source = Path(__file__).read_text()
    for name, function in inspect.getmembers(compat, inspect.isfunction):
        if function.__module__ == compat.__name__:
            assert f"compat.{name}(" in source


@pytest.mark.parametrize("use_fallback", [False, True])
def test_call_skipping_autograd(monkeypatch, use_fallback):
    assert compat._call_boxed is not None
    if use_fallback:
        monkeypatch.setattr(compat, "_call_boxed", None)
    x = torch.ones((), requires_grad=True)
    y = compat.call_skipping_autograd(torch.ops.aten.neg.default, (x,))
    assert (y.item(), y.requires_grad) == (-1, False)


def test_tracing_is_detected():
    def multiply(x):
        return x * compat.is_recorded() * compat.is_real_tensor(x)

    assert multiply(torch.ones(())) == 0
    assert make_fx(multiply)(torch.ones(()))(torch.ones(())) == 1
    assert make_fx(multiply, tracing_mode="fake")(torch.ones(()))(torch.ones(())) == 0


def test_is_dispatcher_observed():
    assert not compat.is_dispatcher_observed()
    for context in torch.device("cpu"), FlopCounterMode(display=False), torch.profiler.profile():
        with context:
            assert compat.is_dispatcher_observed()
    assert torch.func.vmap(lambda x: x * compat.is_dispatcher_observed())(torch.ones(1)) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_has_fast_cpu_matmul(dtype):
    assert compat.has_fast_cpu_matmul(torch.float32)
    assert type(compat.has_fast_cpu_matmul(dtype)) is bool


def test_get_fast_apply():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(compat.get_fast_apply(Double)(x), x)[0] == 2


def test_is_transform_active():
    assert not compat.is_transform_active()
    assert torch.func.vmap(lambda x: x * compat.is_transform_active())(torch.ones(1)) == 1
    with forward_ad.dual_level():
        assert compat.is_transform_active()


@pytest.mark.parametrize("flag", [False, True])
def test_state_of_the_backward_pass(flag):
    assert compat.get_backward_pass_id() == -1
    first, second = (evaluate_in_backward(lambda _: compat.get_backward_pass_id()) for _ in "12")
    assert 0 <= first < second
    assert evaluate_in_backward(lambda _: compat.is_graph_retained(), retain_graph=flag) == flag
    assert (
        evaluate_in_backward(lambda x: compat.is_legacy_batched(x), is_grads_batched=flag) == flag
    )


def test_saved_tensor_hooks():
    x = torch.ones((), requires_grad=True)
    assert not compat.are_saved_tensor_hooks_active()
    assert not compat.has_saved_tensor_hooks(x.exp().grad_fn)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert compat.are_saved_tensor_hooks_active()
        assert compat.has_saved_tensor_hooks(x.exp().grad_fn)


def test_sequence_numbers():
    expected = compat.get_next_sequence_number()
    assert compat.get_sequence_number(torch.ones((), requires_grad=True).exp().grad_fn) == expected
    assert compat.get_next_sequence_number() == expected + 1


def test_references():
    x = torch.ones(2)
    assert compat.get_reference_count(x) == 1
    storage_count = compat.get_storage_reference_count(x)
    view = x[:1]
    assert compat.get_storage_reference_count(x) == storage_count + 1
    assert compat.get_version(view.zero_()) == compat.get_version(x) == 1
    assert compat.get_reference_count(x) == 2
    assert compat.get_view_base(view) is compat.get_view_base(x) is x


def test_get_activation_memory_budget():
    with torch._functorch.config.patch(activation_memory_budget=0.25):
        assert compat.get_activation_memory_budget({}) == 0.25


def test_assert_on_device():
    compat.assert_on_device(torch.tensor(True), "message")
    with pytest.raises(RuntimeError, match="message"):
        compat.assert_on_device(torch.tensor(False), "message")


def test_process_groups(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = compat.get_default_process_group()
        assert compat.find_process_group(group.group_name) is group is dist.group.WORLD
        assert compat.all_reduce_sum(torch.ones(2), group.group_name).tolist() == [1, 1]
    finally:
        dist.destroy_process_group()


def test_trace_as():
    function = compat.trace_as(lambda x: x + 1)(lambda x: x - 1)
    compiled = torch.compile(lambda x: function(x) * 2, fullgraph=True, backend="eager")
    assert (function(torch.zeros(())), compiled(torch.zeros(()))) == (-1, 2)


def test_get_output_hooks():
    module = torch.nn.Identity()
    module.register_forward_pre_hook(repr)
    module.register_forward_hook(print)
    assert compat.get_output_hooks(module) == [print]
    assert compat.get_global_output_hooks() == []
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert compat.get_global_output_hooks() == [print]


def test_jagged_tensors():
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    x = x.transpose(1, 2)
    assert (compat.get_ragged_dim(x), compat.get_max_length(x)) == (2, 4)
    assert compat.wrap_jagged_like(x.values() * 2, x).shape == x.shape
