"""The softmax functions on jagged nested tensors, against the reference on each sequence."""

import pytest
import torch

import torchext as te

OFFSETS = [0, 2, 2, 7, 10]
REFERENCES = {
    te.softmax: torch.softmax,
    te.log_softmax: torch.log_softmax,
    te.softmin: lambda x, dim: torch.softmax(-x, dim),
}


def make_values(*sizes):
    return torch.randn(OFFSETS[-1], *sizes, dtype=torch.float64, requires_grad=True)


def make_jagged(*values, lengths=None):
    offsets = torch.tensor(OFFSETS)
    return [torch.nested.nested_tensor_from_jagged(x, offsets, lengths) for x in values]


def assert_same_sequences(actual, expected, leaves):
    actual = actual.unbind()
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(sum(x.sin().sum() for x in sequences), leaves, retain_graph=True)
        for sequences in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("function", REFERENCES)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dim", [1, 2, -1])
def test_each_dim(device, function, is_transposed, dim):
    values, bias_values = make_values(3, 5), make_values(3, 5)
    x, bias = make_jagged(values, bias_values)
    if is_transposed:
        x, bias = x.transpose(1, 2), bias.transpose(1, 2)
    temperature = (torch.rand(4, 1, 1, dtype=torch.float64) + 0.5).requires_grad_()
    actual = function(x, dim, temperature=temperature, bias=bias)
    assert actual.shape == x.shape  # So it has the same ragged size.
    sign = -1 if function is te.softmin else 1
    expected = [
        REFERENCES[function](sequence / t + sign * b, dim % 4 - 1)
        for sequence, b, t in zip(x.unbind(), bias.unbind(), temperature, strict=True)
    ]
    assert_same_sequences(actual, expected, (values, bias_values, temperature))


def test_nested_temperature_vector_mask_and_gaps(device):
    values, log_temperature = make_values(5), make_values()
    x, temperature = make_jagged(values, log_temperature.exp(), lengths=torch.tensor([1, 0, 4, 3]))
    mask = torch.tensor([1, 0, 1, 1, 1]).bool()
    actual = te.softmax(x, -1, temperature=temperature, mask=mask, lengths=4)
    is_masked = ~mask | (torch.arange(5) >= 4)
    expected = [
        (sequence / t[:, None]).masked_fill(is_masked, -torch.inf).softmax(-1)
        for sequence, t in zip(x.unbind(), temperature.unbind(), strict=True)
    ]
    assert_same_sequences(actual, expected, (values, log_temperature))


def test_module_normalizes_each_sequence(device):
    values = make_values()
    (x,) = make_jagged(values)
    expected = [(sequence / 2).softmax(0) for sequence in x.unbind()]
    assert_same_sequences(te.nn.Softmax(temperature=2.0)(x), expected, values)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace locals()")
@pytest.mark.parametrize("dim", [1, 2])
def test_compile(dim):
    x = torch.nested.nested_tensor([torch.randn(2, 5), torch.randn(4, 5)], layout=torch.jagged)
    compiled = torch.compile(te.softmax, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, dim).values(), x.softmax(dim).values())


def test_errors():
    (x,), (other,) = make_jagged(make_values(5)), make_jagged(make_values(5))
    for dim in 0, 3:
        with pytest.raises(IndexError, match="after the batch"):
            te.softmax(x, dim)
    for bias in other, torch.zeros(4, 5, 5), torch.zeros(3, 1, 5):
        with pytest.raises(ValueError, match="bias must broadcast to the nested input"):
            te.softmax(x, -1, bias=bias)
    with pytest.raises(ValueError, match="ragged dim 1, lengths"):
        te.softmax(x, 1, lengths=1)
    with pytest.raises(NotImplementedError, match=r"only as the input of a softmax.*values\(\)"):
        te.entropy(x)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: te.softmax(x, -1),
        te.entropy,
        te.sample,
        te.filtered_softmax,
        te.multinomial,
        lambda x: te.top_log_probs(x, 1),
        lambda x: te.log_prob(x, torch.zeros(2, 2, dtype=torch.int64)),
        lambda x: te.cross_entropy(x, torch.zeros(2, 2, dtype=torch.int64)),
        lambda x: te.softmax_kl_div(x, x, dim=-1),
        lambda x: te.apply_penalties(x, torch.zeros(2, 2, 1, dtype=torch.int64)),
        lambda x: te.verify_draft_tokens(x, torch.zeros(2, 1, dtype=torch.int64)),
        lambda x: te.linear_cross_entropy(
            x, torch.ones(4, 3), torch.zeros(2, 2, dtype=torch.int64)
        ),
    ],
)
def test_strided_layout_raises(function):
    with pytest.raises(NotImplementedError, match=r"layout=torch\.jagged"):
        function(torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)]))
