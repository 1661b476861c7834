"""Every case of helpers/op_cases.py, and every module, in the subsystems that take a whole model.

Each of these compiles or traces once, for all cases together.
"""

import pickle
from unittest import mock

import pytest
import torch
from helpers.op_cases import (
    OP_CASES,
    OpRecorder,
    call_with_gradients,
    concatenate_outputs,
    make_grad_output,
    make_inputs,
    make_labels,
)
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.utils import _unstable_customized_partition_wrapper
from torch.utils._pytree import tree_leaves, tree_map_only

import torchext as te

# These have no decomposition into ATen operators.
KERNEL_ONLY_CASES = {
    "apply_penalties",
    "filtered_softmax",
    "top_log_probs",
    "log_prob_support",
    "linear_support",
    "verify_draft_tokens",
    *(name for name in OP_CASES if name.startswith(("sample", "multinomial"))),
}


class Model(torch.nn.Module):
    """Returns the result of each module and each case, by name."""

    def __init__(self, case_names=OP_CASES):
        super().__init__()
        self.case_names = case_names
        self.softmax = te.nn.Softmax(-1, learn_temperature=True)
        self.log_softmax = te.nn.LogSoftmax(0, temperature=torch.tensor(2.0))
        self.softmin = te.nn.Softmin(temperature=torch.nn.Parameter(torch.tensor(0.5)))
        self.loss = te.nn.CrossEntropyLoss(torch.rand(5), temperature=0.5)
        self.head = te.nn.LinearCrossEntropyLoss(5, 7, bias=True, dtype=torch.float64)
        self.kl_div = te.nn.SoftmaxKLDivLoss()

    def forward(self, x, y, t):
        return {
            "Softmax": self.softmax(x, mask=y > 0),
            "LogSoftmax": self.log_softmax(x),
            "Softmin": self.softmin(x),
            "CrossEntropyLoss": self.loss(x, make_labels(x)),
            "LinearCrossEntropyLoss": self.head(x, make_labels(x)),
            "SoftmaxKLDivLoss": self.kl_div(x, y),
        } | {name: OP_CASES[name](x, y, t) for name in self.case_names}


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def test_the_cases_call_every_public_function_and_module():
    model = Model()
    assert {type(module).__name__ for module in model.children()} == set(te.nn.__all__)
    traced = {
        getattr(node.target, "__name__", "") for node in torch.fx.symbolic_trace(model).graph.nodes
    }
    assert set(te.__all__) - traced == {"RowStatistics", "nn"}


@pytest.mark.slow
@pytest.mark.backends("cpu", "cuda")
@pytest.mark.skipif(torch.__version__ < "2.12", reason="AOTInductor misreads dtype arguments")
def test_aot_inductor(device, tmp_path):
    model, arguments = Model(), tuple(x.detach() for x in make_inputs())
    program = torch.export.export(model, arguments)
    # These options only shorten the compilation of the generated C++.
    options = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "cpp.vec_isa_ok": False,
    }
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs=options
    )
    arguments = make_inputs()
    torch.testing.assert_close(
        torch._inductor.aoti_load_package(path)(*arguments), model(*arguments)
    )


@pytest.mark.backends("cpu", "cuda")
def test_compiled_autograd(device):
    model, arguments = Model(), make_inputs()

    def compute_gradients():
        result = concatenate_outputs(model(*arguments).values())
        leaves = *arguments, *model.parameters()
        return torch.autograd.grad(result, leaves, make_grad_output(result))

    expected, graphs = compute_gradients(), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    compiler = torch.compile(backend=record_graph, fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        torch.testing.assert_close(compute_gradients(), expected)
    (graph,) = graphs
    assert "torchext.cross_entropy_backward" in graph.code


def test_symbolic_trace():
    model, arguments = Model(), make_inputs(6)
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    torch.testing.assert_close(traced(*arguments), model(*arguments))


def test_symbolic_trace_of_a_module_alone():
    x, y, _ = make_inputs()
    model = Model()
    for module, arguments in [
        (model.softmax, (x, y > 0)),
        (model.log_softmax, (x,)),
        (model.softmin, (x,)),
        (model.loss, (x, make_labels(x))),
        (model.head, (x, make_labels(x))),
        (model.kl_div, (x, y)),
    ]:
        traced = torch.fx.symbolic_trace(module)
        torch.testing.assert_close(traced(*arguments), module(*arguments))
        assert dict(traced.named_parameters()) == dict(module.named_parameters())


@pytest.mark.slow
def test_onnx_export():
    from onnx.reference import ReferenceEvaluator

    model = Model([name for name in OP_CASES if name not in KERNEL_ONLY_CASES]).eval()
    proto = torch.onnx.export(model, make_inputs(), optimize=False, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    x, y, t = (x.detach() for x in make_inputs())
    y[1] = -1  # A fully masked row.
    actual = ReferenceEvaluator(proto).run(None, {"x": x.numpy(), "y": y.numpy(), "t": t.numpy()})
    expected = model(x, y, t)
    torch.testing.assert_close(
        dict(zip(expected, map(torch.as_tensor, actual), strict=True)), expected
    )


@pytest.mark.parametrize("name", OP_CASES)
def test_only_written_arguments_stop_being_copy_on_write(device, name):
    with OpRecorder() as recorder:
        call_with_gradients(OP_CASES[name], make_inputs())
    assert recorder.calls
    for op, arguments, _ in recorder.calls:
        check_copy_on_write(op, tree_map_only(torch.Tensor, torch.detach, arguments))


def check_copy_on_write(op, arguments):
    originals = tree_map_only(torch.Tensor, torch.clone, arguments)
    lazy_clones = tree_map_only(torch.Tensor, torch._lazy_clone, arguments)
    op(*lazy_clones)
    for schema, clone, source, original in zip(
        op._schema.arguments, lazy_clones, arguments, originals, strict=True
    ):
        if isinstance(clone, torch.Tensor):
            assert schema.is_write or torch._C._is_cow_tensor(clone), f"{op}: {schema.name}"
            torch.testing.assert_close(source, original, rtol=0, atol=0, equal_nan=True)


def test_mutating_kernels_do_not_write_to_the_source_of_a_lazy_clone(device):
    x, y, _ = (x.detach() for x in make_inputs())
    labels, weight = make_labels(x) % 3, y.requires_grad_()
    with OpRecorder() as recorder:
        te.apply_penalties(x.clone(), labels[:, None], repetition_penalty=2.0, inplace=True)
        te.cross_entropy(x + y, labels, inplace_backward=True).backward()
        te.linear_cross_entropy(x, weight, labels).backward()
        te.linear_log_prob(x, weight, labels).sum().backward()
        for reverse in False, True:
            te.linear_kl_div(x, weight, 2 * x, x, reverse=reverse).backward()
    calls = [call for call in recorder.calls if call.op._schema.is_mutable]
    assert len({call.op for call in calls}) == 5
    for op, arguments, _ in calls:
        check_copy_on_write(op, tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))


def make_decoding_inputs():
    return torch.randn(4, 20, 3) / 2, torch.randint(20, (4, 19))


def decode(hidden, draft_tokens, offset):
    logits = hidden @ hidden.mT
    return (
        te.sample(logits, seed=3, offset=offset),
        te.verify_draft_tokens(logits, draft_tokens, seed=3, offset=offset),
    )


def test_offset_is_not_an_input_of_the_captured_partition():
    """Inductor records a CUDA graph for each value of a partition's integer inputs."""
    partition_inputs = []

    def wrap_partition(partition, metadata):
        assert metadata.num_partitions == 1
        return lambda inputs: partition_inputs.append([*inputs]) or partition(inputs)

    tensors, compiled = make_decoding_inputs(), torch.compile(decode, fullgraph=True)
    with (
        mock.patch.object(BaseSchedulerNode, "is_gpu", lambda _: True),
        mock.patch.object(_unstable_customized_partition_wrapper, "wrapper", wrap_partition),
        torch._inductor.config.patch({"fx_graph_cache": False, "triton.cudagraphs": True}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        for offset in range(2, 6):
            torch.testing.assert_close(compiled(*tensors, offset), decode(*tensors, offset))
    assert len(partition_inputs) == 4
    assert all(isinstance(x, torch.Tensor) for x in tree_leaves(partition_inputs))


def test_export_with_a_dynamic_offset():
    class Decoder(torch.nn.Module):
        forward = staticmethod(decode)

    tensors, dynamic_shapes = make_decoding_inputs(), (None, None, torch.export.Dim.DYNAMIC)
    program = torch.export.export(Decoder(), (*tensors, 2), dynamic_shapes=dynamic_shapes)
    torch.testing.assert_close(program.module()(*tensors, 9), decode(*tensors, 9))


@pytest.mark.backends("cuda")
def test_changing_offset_records_no_more_cuda_graphs(device):
    from torch._inductor.cudagraph_trees import get_manager

    tensors = make_decoding_inputs()
    compiled = torch.compile(decode, fullgraph=True, mode="reduce-overhead")

    def count_graphs_after(offsets):
        for offset in offsets:
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(compiled(*tensors, offset), decode(*tensors, offset))
        manager = get_manager(tensors[0].device.index, create_if_none_exists=False)
        return len(manager.ids_to_funcs), len([*manager.get_roots()])

    function_count, graph_count = count_graphs_after(range(2, 8))
    assert graph_count > 0
    assert count_graphs_after(range(8, 20)) == (function_count, graph_count)
