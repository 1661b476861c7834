"""Every case of helpers/op_cases.py under every PyTorch feature."""

import pytest
import torch
import torch.nn.functional as F
from helpers.op_cases import (
    LINEAR_OP_CASES,
    OP_CASES,
    OpRecorder,
    call_with_gradients,
    concatenate_outputs,
    make_grad_output,
    make_inputs,
    make_labels,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import torchext as te

# These tests run a backward pass repeatedly, which inplace_backward does not allow.
with_retained_graph = pytest.mark.parametrize(
    "call", [name for name in OP_CASES if name != "inplace_backward"], indirect=True
)


@pytest.fixture(params=OP_CASES)
def call(request, device):
    torch.compiler.reset()
    return OP_CASES[request.param]


def assert_same(function, call, arguments):
    torch.testing.assert_close(
        call_with_gradients(function, arguments), call_with_gradients(call, arguments)
    )


@with_retained_graph
def test_gradcheck(call):
    assert torch.autograd.gradcheck(call, make_inputs(), check_forward_ad=True)


@pytest.mark.parametrize("is_default_temperature", [False, True])
def test_single_backward_matches_finite_differences(call, is_default_temperature):
    """Unlike gradcheck, this frees the graph, which lets a backward pass write in place."""
    count = 2 if is_default_temperature else 3

    def function(x, y, t=1.0):
        return call(x, y, t)

    arguments, directions, step = make_inputs()[:count], make_inputs()[:count], 1e-6
    result, gradients = call_with_gradients(function, arguments)
    with torch.no_grad():
        upper, lower = (
            function(*(x + sign * step * v for x, v in zip(arguments, directions, strict=True)))
            for sign in (1, -1)
        )
        expected = ((upper - lower) * make_grad_output(result)).sum() / (2 * step)
        actual = sum((g * v).sum() for g, v in zip(gradients, directions, strict=True))
    torch.testing.assert_close(actual, expected)


def test_gradgradcheck(call):
    if call in LINEAR_OP_CASES.values():
        with pytest.raises(RuntimeError, match="first-order only"):
            torch.autograd.gradgradcheck(call, make_inputs())
    else:
        assert torch.autograd.gradgradcheck(call, make_inputs(), check_fwd_over_rev=True)


def test_jvp_is_the_transpose_of_backward(call):
    arguments, tangents = make_inputs(), tuple(x.detach() for x in make_inputs())
    _, gradients = call_with_gradients(call, arguments)
    expected = sum((g * v).sum() for g, v in zip(gradients, tangents, strict=True))
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(call(*map(forward_ad.make_dual, arguments, tangents))).tangent
    for tangent in dual, torch.func.jvp(call, arguments, tangents)[1]:
        torch.testing.assert_close((tangent * make_grad_output(tangent)).sum(), expected)


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_per_sample_gradients(call):
    def loss(*arguments):
        return call(*arguments).square().sum()

    samples = [make_inputs() for _ in range(3)]
    batched = torch.func.vmap(torch.func.grad(loss, (0, 1, 2)), randomness="different")
    actual = batched(*map(torch.stack, zip(*samples, strict=True)))
    expected = [torch.autograd.grad(loss(*x), x, materialize_grads=True) for x in samples]
    torch.testing.assert_close(actual, tuple(map(torch.stack, zip(*expected, strict=True))))


@with_retained_graph
def test_batched_grad_output(call):
    x, y, t = make_inputs()
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: call(x, y, t), x, vectorize=vectorize)
        for vectorize in (False, True)
    ]
    torch.testing.assert_close(*jacobians)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_once_for_all_shapes_and_temperatures(call):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for row_count, class_count, t in (3, 5, 0.8), (6, 9, 0.5), (7, 100, 2.5):
        x, y, _ = make_inputs(row_count, class_count)
        assert_same(lambda x, y, t=t: compiled(x, y, t), lambda x, y, t=t: call(x, y, t), (x, y))


@pytest.mark.slow
def test_inductor(device):
    def run_all_ops(*arguments):
        return concatenate_outputs([call(*arguments) for call in OP_CASES.values()])

    compiled = torch.compile(run_all_ops, fullgraph=True, dynamic=True)
    for shape in (3, 5), (6, 70):
        assert_same(compiled, run_all_ops, make_inputs(*shape))


@pytest.mark.parametrize("strict", [False, True])
def test_export(call, strict):
    class Module(torch.nn.Module):
        def forward(self, x, y, t):
            return call(x, y, t)

    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(
        Module(), make_inputs(), dynamic_shapes=(sizes, sizes, None), strict=strict
    )
    assert "torchext" in program.graph_module.code
    assert_same(program.module(), call, make_inputs(6, 9))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(call, reentrant):
    arguments = make_inputs()
    checkpoint(call, *arguments, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(
        arguments[0].grad, torch.autograd.grad(call(*arguments).sum(), arguments[0])[0]
    )


def test_inference_mode(call):
    arguments = make_inputs()
    with torch.inference_mode():
        result = call(*(x.clone() for x in arguments))
    assert torch.equal(result, call(*arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_meta_tensors(call, dtype):
    arguments = make_inputs(dtype=dtype)
    result = call(*(x.to("meta") for x in arguments))
    assert result.is_meta
    assert (result.shape, result.dtype) == (call(*arguments).shape, call(*arguments).dtype)


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_opcheck(call):
    # Under these hooks a fused head keeps no logits, and so calls the operators of a graph.
    with OpRecorder() as recorder, torch.autograd.graph.save_on_cpu():
        call_with_gradients(call, make_inputs())
    assert recorder.calls
    for op, arguments, outputs in recorder.calls:
        for output, schema in zip(tree_leaves([outputs]), op._schema.returns, strict=False):
            # AOTInductor rejects None for a `Tensor`.
            assert output is not None or isinstance(schema.type, torch.OptionalType)
        if "backward" not in op.name() and not op._schema.is_mutable:
            is_differentiable = op is not torch.ops.torchext.apply_penalties.default
            arguments = (arguments[0].detach().requires_grad_(is_differentiable), *arguments[1:])
        torch.library.opcheck(op, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_pytorchs_dtypes(device, dtype):
    x, y, _ = make_inputs(dtype=dtype)
    with torch.autocast(device, torch.bfloat16):
        for implementation, baseline in [
            (te.softmax(x, -1), F.softmax(x, -1)),
            (te.log_softmax(x, -1), F.log_softmax(x, -1)),
            (te.softmin(x, -1), F.softmin(x, -1)),
            (te.cross_entropy(x, make_labels(x)), F.cross_entropy(x, make_labels(x))),
            (
                te.linear_cross_entropy(x, y, make_labels(x) % 3),
                F.cross_entropy(x @ y.T, make_labels(x) % 3),
            ),
        ]:
            torch.testing.assert_close(implementation, baseline, rtol=0.02, atol=0.02)


def test_autocast(call, device):
    arguments = make_inputs(dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        actual = call_with_gradients(call, arguments)
    tolerance = 0.1 if call in LINEAR_OP_CASES.values() else 0
    torch.testing.assert_close(
        actual, call_with_gradients(call, arguments), rtol=tolerance, atol=tolerance
    )


def test_changing_scalars_do_not_recompile(device):
    def step(x, temperature, top_p, offset):
        tokens = te.sample(x, temperature=temperature, top_p=top_p, seed=7, offset=offset)
        return tokens, te.cross_entropy(x, tokens, temperature=temperature)

    counter = CompileCounterWithBackend("inductor")
    compiled, x = torch.compile(step, fullgraph=True, backend=counter), torch.randn(4, 100)
    for i in range(2, 12):
        arguments = x, 0.51 + i / 10, 0.5 + i / 30, i
        torch.testing.assert_close(compiled(*arguments), step(*arguments))
    assert counter.frame_count <= 2


@pytest.mark.parametrize("sampler", [te.multinomial, te.sample])
def test_equal_calls_in_a_compiled_training_graph_resample(device, sampler):
    @torch.compile(fullgraph=True)
    def sample_twice(x):
        return sampler(x, 1, return_log_prob=True), sampler(x, 1, return_log_prob=True)

    x = torch.ones(50, 1000, requires_grad=True)
    samples = [pair[0] for _ in range(2) for pair in sample_twice(x)]
    assert len(torch.stack(samples).unique(dim=0)) == 4


@pytest.mark.backends("cuda")
def test_cuda_graph_and_side_stream(call):
    arguments, stream = make_inputs(40, 3000, torch.float32), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        side_stream_outputs = tree_map_only(
            torch.Tensor, torch.detach, call_with_gradients(call, arguments)
        )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = call_with_gradients(call, arguments)
    graph.replay()
    torch.cuda.synchronize()
    assert all(map(torch.equal, tree_leaves(replayed), tree_leaves(side_stream_outputs)))
    torch.testing.assert_close(side_stream_outputs, call_with_gradients(call, arguments))


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("sampler", [te.multinomial, te.sample])
def test_replays_of_a_cuda_graph_resample(device, sampler):
    x = torch.ones(50, 1000)
    sampler(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        samples = sampler(x)
    graph.replay()
    first = samples.clone()
    graph.replay()
    assert not torch.equal(samples, first)


@pytest.mark.backends("cuda")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_on_another_gpu_than_the_current(call):
    arguments = make_inputs()
    result = call(*(x.to("cuda:1") for x in arguments))
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    assert torch.equal(result.to("cuda:0"), call(*arguments))
