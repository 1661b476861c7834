"""Calls that bypass the dispatcher, and the cases that must not."""

import sys
import weakref

import pytest
import torch
from helpers.assertions import assert_close
from helpers.dispatch import forbid_dispatcher, force_dispatcher, use_default_device
from helpers.op_cases import ROW_OP_CASES, call_with_gradients, make_inputs
from torch.overrides import TorchFunctionMode

import torchext as te

pytestmark = pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")


@pytest.mark.backends("cpu", "emulator", "cuda")
@pytest.mark.parametrize("name", sorted(ROW_OP_CASES.keys() - {"inplace_backward"}))
def test_same_bits_as_through_the_dispatcher(device, name):
    arguments = make_inputs(dtype=torch.float32)
    with force_dispatcher():
        expected = call_with_gradients(ROW_OP_CASES[name], arguments)
    with forbid_dispatcher():
        actual = call_with_gradients(ROW_OP_CASES[name], arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.backends("cpu", "cuda")
def test_plain_tensors_bypass_the_dispatcher(backend):
    """It has no default device, and so runs exactly as a user's program does."""
    x, labels = torch.nn.Parameter(torch.randn(3, 5).to(backend)), torch.arange(3).to(backend)
    with forbid_dispatcher():
        te.cross_entropy(te.log_softmax(x, dtype=torch.float64), labels).backward()
        te.sample(x, top_k=2)
    assert x.grad.any()


def test_default_device_of_the_tests_keeps_direct_calls():
    with use_default_device("cpu"), forbid_dispatcher():
        assert te.softmax(torch.zeros(2)).tolist() == [0.5, 0.5]


def test_negated_view():
    x = torch.randn(3, 5, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_close(te.softmax(x), x.double().softmax(-1))


def test_views_without_memory():
    x = torch.randn(4, 3, 50, requires_grad=True)
    # The gradient of sgn is a zero tensor, which the backward pass of cat slices.
    torch.cat([x, te.softmax(x, -1)]).sgn().sum().backward()
    assert not x.grad.any()
    samples = torch.func.functionalize(lambda x: te.sample(x[:, -1], seed=1, offset=0))(x.detach())
    assert torch.equal(samples, te.sample(x[:, -1], seed=1, offset=0))


def test_subclass_and_function_mode_see_the_operator():
    class Subclass(torch.Tensor):
        pass

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            functions.append(function)
            return function(*arguments, **options or {})

    x, functions = torch.zeros(3, 5), []
    assert type(te.softmax(x.as_subclass(Subclass))) is Subclass
    with Recorder():
        te.softmax(x)
    assert torch.ops.torchext.softmax.default in functions


def test_tracer_sees_the_operator():
    graph, _ = torch.jit._get_trace_graph(lambda x: te.softmax(x, -1) * x, torch.zeros(3, 5))
    assert "torchext::softmax" in str(graph)


def test_no_reference_is_leaked():
    x, labels = torch.zeros(3, 5), torch.arange(3)
    counts = sys.getrefcount(x), x._use_count()
    for _ in range(3):
        loss = te.cross_entropy(x, labels)
        with pytest.raises(IndexError):
            te.cross_entropy(x, labels + 5)
    assert (sys.getrefcount(x), x._use_count()) == counts
    reference = weakref.ref(loss)
    del loss
    assert reference() is None
