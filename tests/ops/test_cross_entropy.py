"""cross_entropy on generated shapes, strides, dtypes and options, and inplace_backward."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers.assertions import assert_close, assert_matches_reference
from helpers.inputs import make_logits
from helpers.strategies import Case
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import torchext

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]


@given(data=st.data())
@settings(max_examples=200)
def test_cross_entropy(device, data):
    case = Case(data)
    options = case.draw_loss_options() | case.draw_options(
        temperature=case.draw_temperature,
        label_smoothing=lambda: case.choose_value("label_smoothing", [0.1, 1.0]),
        softcap=lambda: case.choose_value("softcap", [2.0, 30]),
        z_loss=lambda: 0.05,
    )
    name = case.choose_value("function", ["cross_entropy", "softmax_with_cross_entropy"])
    x, target = case.draw_logits(), case.draw_target()
    loss, *_ = assert_matches_reference(name, x, target, dim=case.dim, **options, **case.tolerance)
    assert loss.dtype == case.compute_dtype


@pytest.mark.parametrize("layout", ["contiguous", "permuted", "stepped"])
@pytest.mark.parametrize("class_count", [5, 3000])
@pytest.mark.parametrize("soft", [False, True])
def test_inplace_backward_gives_the_same_gradients(device, soft, class_count, layout):
    x, temperature = (
        make_logits(20, class_count, layout=layout),
        torch.tensor(0.7, requires_grad=True),
    )
    target = (
        torch.rand(20, class_count, requires_grad=True)
        if soft
        else torch.randint(class_count, (20,))
    )
    leaves = [x, temperature, target][: 2 + soft]
    expected, actual = (
        torch.autograd.grad(
            torchext.cross_entropy(
                x, target, temperature=temperature, softcap=4.0, inplace_backward=inplace
            ),
            leaves,
        )
        for inplace in (False, True)
    )
    assert actual[0].data_ptr() == x.data_ptr()
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_inplace_backward_increments_version(device):
    x = make_logits(2, 3).tanh()
    loss = torchext.cross_entropy(x, torch.tensor([0, 1]), inplace_backward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inplace_backward_applies_after_checkpointed_layers(device):
    hidden, weight = make_logits(2, 4, 6), make_logits(6, 5)
    logits = checkpoint(torch.tanh, hidden, use_reentrant=False) @ weight
    original, labels = logits.detach().clone(), torch.randint(5, (8,))
    temperature = torch.zeros((), requires_grad=True).exp()
    torchext.cross_entropy(
        logits.view(8, 5), labels, temperature=temperature, inplace_backward=True
    ).backward()
    assert not torch.equal(logits, original)


def call_with_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        return function(x)


def add_loss_after_hooked_consumer(loss, x):
    return call_with_hooks(torch.square, x).sum() + loss(x)


def add_loss_after_checkpointed_closure(loss, x):
    return checkpoint(lambda: x.square().sum(), use_reentrant=False) + loss(x)


# Each hides from autograd that another node needs the input of `loss`.
HOOKED_GRAPHS = {
    "checkpoint": lambda loss, x: checkpoint(lambda x: loss(x.tanh()), x, use_reentrant=False),
    "reentrant": lambda loss, x: checkpoint(
        loss, call_with_hooks(torch.tanh, x), use_reentrant=True
    ),
    "hooks": lambda loss, x: call_with_hooks(lambda x: loss(x.tanh()), x),
    "hooked_producer": lambda loss, x: loss(call_with_hooks(torch.tanh, x)[:]),
    "hooked_consumer": lambda loss, x: add_loss_after_hooked_consumer(loss, 2 * x),
    "hooked_consumer_of_leaf": add_loss_after_hooked_consumer,
    "checkpointed_closure": lambda loss, x: add_loss_after_checkpointed_closure(loss, 2 * x),
}


@pytest.mark.parametrize("name", HOOKED_GRAPHS)
def test_inplace_backward_under_saved_tensor_hooks(device, name):
    original, labels = torch.randn(4, 50), torch.randint(50, (4,))
    gradients = []
    for inplace in False, True:
        x = original.clone().requires_grad_()
        loss = functools.partial(torchext.cross_entropy, target=labels, inplace_backward=inplace)
        HOOKED_GRAPHS[name](loss, x).backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_inplace_backward_with_weight_in_the_input_storage(device):
    original, labels = torch.rand(3000, 50), torch.randint(50, (3000,))
    gradients = []
    for inplace in False, True:
        x = original.clone().requires_grad_()
        loss = torchext.cross_entropy(x, labels, x.detach()[0], inplace_backward=inplace)
        gradients += torch.autograd.grad(loss, x)
    assert torch.equal(*gradients)


@pytest.mark.parametrize(
    "make_input", [torch.nn.Parameter, lambda x: torch.complex(x, -x).conj().imag.requires_grad_()]
)
def test_inplace_backward_keeps_parameters_and_negated_views(device, make_input):
    original, labels = make_logits(4, 50), torch.randint(50, (4,))
    x = make_input(original.detach().clone())
    torchext.cross_entropy(x, labels, inplace_backward=True).backward()
    assert torch.equal(x, original)
    assert_close(x.grad, *torch.autograd.grad(F.cross_entropy(original.double(), labels), original))


def square_with_offloading(x):
    with torch.autograd.graph.save_on_cpu():
        return x.square()


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        lambda x: call_with_hooks(torch.square, x),
        square_with_offloading,
        lambda x: checkpoint(lambda: x.square(), use_reentrant=False),
    ],
)
def test_inplace_backward_with_a_later_hooked_consumer(backend, device, run, is_leaf):
    """The gradient is right, or the second backward pass raises."""
    if is_leaf and backend == "cuda":
        pytest.skip("a GPU's backward pass cannot count the nodes of the calling thread")
    original, labels = torch.randn(4, 50), torch.randint(50, (4,))
    leaf = original.clone().requires_grad_()
    x = leaf if is_leaf else leaf + 0
    loss = torchext.cross_entropy(x, labels, inplace_backward=True)
    penalty = run(x).sum()
    torch.autograd.grad(loss, leaf, retain_graph=True)
    try:
        (gradient,) = torch.autograd.grad(penalty, leaf)
    except RuntimeError as error:
        assert "inplace_backward=True has overwritten" in str(error)
    else:
        assert torch.equal(gradient, 2 * original)
