"""`distributions.Categorical` against a float64 reference and against PyTorch's class."""

import copy
import math
import pickle

import pytest
import torch
from helpers import reference
from helpers.assertions import assert_close, assert_distribution, assert_values_equal
from torch.distributions import Categorical as TorchCategorical
from torch.distributions import Independent, MixtureSameFamily, Normal, kl_divergence

from torchext.distributions import Categorical

each_parameter = pytest.mark.parametrize("parameter", ["logits", "probs"])


def make_pair(parameter, *shape, dtype=torch.float32, **options):
    """Return our distribution and PyTorch's, of the same unnormalised parameter."""
    arguments = {parameter: (torch.rand(shape) * 3 + 0.1).to(dtype), **options}
    return Categorical(**arguments), TorchCategorical(**arguments)


def make_options(names):
    mask = torch.rand(3, 200) < 0.7
    mask[:, :4] = True
    options = {
        "scalar": {"temperature": 0.7},
        "tensor": {"temperature": (torch.rand(3) + 0.5).requires_grad_()},
        "mask": {"mask": mask},
        "vector_mask": {"mask": mask[0].long()},
    }
    return {key: value for name in names for key, value in options[name].items()}


@each_parameter
@pytest.mark.parametrize(
    "names", [[], ["scalar"], ["tensor"], ["mask", "tensor"], ["vector_mask"]], ids=str
)
@pytest.mark.parametrize("value_shape", [(3,), (2, 2, 3), (9, 3), (4, 1)], ids=str)
def test_values_and_gradients_match_float64(device, parameter, names, value_shape):
    x = torch.randn(3, 200) if parameter == "logits" else torch.rand(3, 200) + 0.1
    options, value = make_options(names), torch.randint(4, value_shape)
    leaves = [x.requires_grad_()] + [options.get("temperature")] * ("tensor" in names)
    policy = Categorical(**{parameter: x}, **options)
    logits = x.double() if parameter == "logits" else x.double().log()
    log_probs = reference.log_softmax(logits, **options)
    entropy = -(log_probs.exp() * log_probs.nan_to_num(neginf=0)).sum(-1)
    actual = policy.log_prob(value), policy.entropy(), policy.probs
    expected = log_probs[torch.arange(3), value], entropy, log_probs.exp()
    assert_close(policy.logits, log_probs)
    grad_outputs = [torch.randn_like(y) for y in actual]
    actual += torch.autograd.grad(actual, leaves, grad_outputs)
    expected += torch.autograd.grad(expected, leaves, [y.double() for y in grad_outputs])
    for result, expected_result in zip(actual, expected, strict=True):
        assert_close(result, expected_result, 5e-6)


@each_parameter
@pytest.mark.parametrize("names", [[], ["tensor"], ["mask", "scalar"]], ids=str)
def test_samples_have_the_distribution_of_their_row(device, parameter, names):
    logits, options = torch.randn(3, 200) * 2, make_options(names)
    policy = Categorical(
        **{parameter: logits if parameter == "logits" else logits.exp()}, **options
    )
    expected = reference.softmax(logits, **options)
    for samples in policy.sample((40, 50)), policy.expand((500, 3)).sample():
        for row_samples, probs in zip(samples.unbind(-1), expected, strict=True):
            assert_distribution(row_samples, probs)


@each_parameter
@pytest.mark.parametrize("shape", [(1,), (4,), (3, 4), (2, 1, 4), (0, 4)], ids=str)
def test_interface_matches_pytorch(device, parameter, shape):
    pair = make_pair(parameter, *shape, validate_args=False)
    batch_shape = (5, *(3 if size == 1 else size for size in shape[:-1]))
    for actual, expected in pair, [x.expand(batch_shape) for x in pair]:
        assert type(actual) is Categorical
        assert repr(actual) == repr(expected)
        for name in "batch_shape", "event_shape", "param_shape", "has_rsample", "_validate_args":
            assert getattr(actual, name) == getattr(expected, name)
        assert repr(actual.support) == repr(expected.support)
        for name in "logits", "probs", "mode", "mean", "variance":
            torch.testing.assert_close(
                getattr(actual, name), getattr(expected, name), equal_nan=True
            )
        torch.testing.assert_close(actual.perplexity(), expected.perplexity())
        for expand in True, False:
            support = actual.enumerate_support(expand)
            assert torch.equal(support, expected.enumerate_support(expand))
            torch.testing.assert_close(actual.log_prob(support), expected.log_prob(support))
        for sample_shape in (), [1], torch.Size([2, 3]), (0,):
            value = actual.sample(sample_shape)
            assert (value.shape, value.dtype) == ((*sample_shape, *actual.batch_shape), torch.int64)
            torch.testing.assert_close(actual.log_prob(value), expected.log_prob(value))


@each_parameter
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32, torch.bool], ids=str)
def test_value_broadcasts_with_the_batch(device, parameter, dtype):
    actual, expected = make_pair(parameter, 2, 1, 4, validate_args=True)
    for shape in (), (5,), (2, 1), (2, 5), (3, 1, 1), (3, 2, 1):
        value = torch.randint(2, shape).to(dtype)
        torch.testing.assert_close(actual.log_prob(value), expected.log_prob(value))


@each_parameter
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64], ids=str
)
def test_result_dtypes_match_pytorch(device, parameter, dtype):
    arguments = {parameter: torch.tensor([[1, 3, 4], [2, 2, 4]], dtype=dtype)}
    expected, value = TorchCategorical(**arguments), torch.tensor([0, 1])
    for actual in Categorical(**arguments), Categorical(**arguments, mask=torch.ones(3) > 0):
        for get_result in (
            lambda x: x.logits,
            lambda x: x.probs,
            lambda x: x.log_prob(value),
            lambda x: x.entropy(),
            lambda x: kl_divergence(x, x),
        ):
            torch.testing.assert_close(get_result(actual), get_result(expected), rtol=0.06, atol=0)


def test_zero_probability_is_clamped_as_in_pytorch(device):
    probs, value = torch.tensor([0.0, 1.0, 3.0], requires_grad=True), torch.arange(3)
    results = []
    for policy in Categorical(probs), TorchCategorical(probs):
        outputs = policy.log_prob(value), policy.entropy()
        results.append((*outputs, *torch.autograd.grad(outputs[0].sum() + outputs[1], probs)))
    torch.testing.assert_close(*results)
    tempered = Categorical(probs, temperature=0.5)
    assert_values_equal(tempered.probs, [0, 0.1, 0.9])
    assert torch.autograd.grad(tempered.entropy(), probs)[0].isfinite().all()


def test_masked_classes_and_rows_have_zero_gradient(device):
    mask = torch.tensor([[True, False, True], [False, False, False]])
    logits = torch.zeros(2, 3).masked_fill(~mask, math.nan).requires_grad_()
    policy = Categorical(logits=logits, mask=mask, validate_args=True)
    log_prob, entropy = policy.log_prob(torch.tensor([0, 0])), policy.entropy()
    assert_values_equal(policy.probs, [[0.5, 0, 0.5], [0, 0, 0]])
    assert_values_equal(log_prob, [-math.log(2), -math.inf])
    assert_values_equal(entropy, [math.log(2), 0])
    assert_values_equal(policy.expand((1, 2)).entropy(), [[math.log(2), 0]])
    (log_prob + entropy + kl_divergence(policy, policy)).sum().backward()
    assert_close(logits.grad, torch.tensor([[0.5, 0, -0.5], [0, 0, 0]]))


@pytest.mark.parametrize("class_p", [Categorical, TorchCategorical])
@pytest.mark.parametrize("shape_q", [(3, 5), (2, 1, 5)], ids=str)
def test_kl_divergence_matches_pytorch(device, class_p, shape_q):
    x, y = torch.randn(3, 5), torch.randn(shape_q)
    x[0, 0] = y[0, ..., 0] = y[1, ..., 1] = -math.inf
    expected = kl_divergence(TorchCategorical(logits=x), TorchCategorical(logits=y))
    assert expected.isinf().any()
    for q in (
        Categorical(logits=y),
        Categorical(y.exp()),
        Categorical(logits=y * 2, temperature=2),
        TorchCategorical(logits=y),
    ):
        torch.testing.assert_close(kl_divergence(class_p(logits=x), q), expected)


@pytest.mark.parametrize("options", [{}, {"mask": [1, 0, 1, 1]}], ids=str)
def test_kl_divergence_gradients(device, options):
    options = {"temperature": 0.7} | {name: torch.tensor(x) for name, x in options.items()}

    def compute_kl(x, y):
        return kl_divergence(Categorical(logits=x, **options), Categorical(logits=y, **options))

    x, y = (torch.randn(2, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    log_p, log_q = (reference.log_softmax(z, **options) for z in (x, y))
    assert_close(compute_kl(x, y), (log_p.exp() * (log_p - log_q)).nansum(-1))
    assert torch.autograd.gradcheck(compute_kl, (x, y), fast_mode=True)


@each_parameter
def test_inside_independent_and_mixture(device, parameter):
    pair = make_pair(parameter, 3, 4)
    normal = Normal(torch.randn(3, 4), 1.0)
    for wrap in (
        lambda x: Independent(x, 1),
        lambda x: MixtureSameFamily(x, normal),
        lambda x: MixtureSameFamily(TorchCategorical(torch.arange(1, 4)), x),
    ):
        actual, expected = (wrap(x) for x in pair)
        value = actual.sample((2, 5))
        assert value.shape == expected.sample((2, 5)).shape
        torch.testing.assert_close(actual.log_prob(value), expected.log_prob(value))


@pytest.mark.parametrize(
    ("parameter", "row"),
    [
        ("logits", [0, math.nan]),
        ("logits", [0, math.inf]),
        ("logits", [-math.inf, -math.inf]),
        ("probs", [-1.0, 2.0]),
        ("probs", [0.0, 0.0]),
        ("probs", [1, math.inf]),
        ("probs", [1, math.nan]),
        ("probs", [3e38, 3e38]),
    ],
    ids=str,
)
def test_invalid_parameter_raises_like_pytorch(device, parameter, row):
    arguments = {parameter: torch.tensor([[1.0, 2.0], row])}
    for cls in Categorical, TorchCategorical:
        with pytest.raises(ValueError, match=f"Expected parameter {parameter}"):
            cls(**arguments, validate_args=True)
        assert cls(**arguments, validate_args=False).batch_shape == (2,)
    if parameter == "logits":
        for options in {"mask": torch.tensor([True, True])}, {"temperature": torch.ones(2)}:
            with pytest.raises(ValueError, match="Expected parameter logits"):
                Categorical(**arguments, **options, validate_args=True)


def test_extreme_logits_are_valid(device):
    logits = torch.tensor([[3e38, -math.inf]] * 2)  # The sum of the maxima overflows.
    assert Categorical(logits=logits, validate_args=True).sample().tolist() == [0, 0]


@each_parameter
@pytest.mark.parametrize("value", [[0, 3], [-1, 0], [[0, -100]], [0.5, 0], [0, 0, 0]], ids=str)
def test_invalid_value_raises_like_pytorch(device, parameter, value):
    for policy in make_pair(parameter, 2, 3, validate_args=True):
        with pytest.raises(ValueError, match=r"within the support|not broadcastable"):
            policy.expand((2,)).log_prob(torch.tensor(value))


def test_invalid_arguments(monkeypatch):
    x = torch.ones(2, 3)
    for arguments, message in [
        ({}, "exactly one"),
        ({"probs": x, "logits": x}, "exactly one"),
        ({"probs": x[0, 0]}, "one-dimensional"),
        ({"logits": x, "temperature": 0}, "temperature"),
        ({"logits": x, "temperature": torch.zeros(2)}, "temperature"),
        ({"logits": x, "mask": x}, "mask"),
        ({"logits": x, "mask": torch.ones(2) > 0}, "mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            Categorical(**arguments, validate_args=True)
    with pytest.raises(ValueError, match="Tensor"):
        Categorical(x, validate_args=True).log_prob(1)
    with pytest.raises(IndexError):
        Categorical(logits=x, validate_args=False).log_prob(torch.tensor([0, -100]))
    with pytest.raises(ValueError, match="row 1"):
        Categorical(logits=x, mask=torch.tensor([[True], [False]])).sample()
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    Categorical(x * math.nan)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    with pytest.raises(ValueError, match="Expected parameter"):
        Categorical(x * math.nan)


@each_parameter
@pytest.mark.parametrize("names", [[], ["scalar"], ["mask"]], ids=str)
def test_copies_are_equal(parameter, names):
    policy = Categorical(**{parameter: torch.rand(3, 200)}, **make_options(names))
    for duplicate in copy.deepcopy(policy), pickle.loads(pickle.dumps(policy)):
        assert torch.equal(duplicate.entropy(), policy.entropy())
        assert torch.equal(duplicate.logits, policy.logits)


def test_construction_fixes_parameters_and_grad_mode():
    logits, temperature = torch.nn.Parameter(torch.randn(4)), torch.nn.Parameter(torch.ones(()))
    policy = Categorical(logits=logits, temperature=temperature)
    expected, activations = policy.entropy(), logits * 2
    with torch.no_grad():
        frozen, expanded = Categorical(logits=activations), policy.expand((2,))
        logits.zero_()
        temperature.fill_(2)
    assert torch.equal(policy.entropy(), expected)
    assert not frozen.entropy().requires_grad
    assert expanded.entropy().requires_grad


def test_subclass_can_initialize_again():
    class MaskableCategorical(Categorical):
        def __init__(self, logits):
            super().__init__(logits=logits)

        def apply_mask(self, mask):
            super().__init__(logits=self.logits, mask=mask)

    policy = MaskableCategorical(torch.zeros(3))
    policy.apply_mask(torch.tensor([1, 0, 1]))
    assert_values_equal(policy.logits.exp(), [0.5, 0, 0.5])
    with pytest.raises(NotImplementedError, match="expand"):
        policy.expand((2,))


def test_vmap_of_grad_with_validation():
    def compute_gradients(cls):
        def compute_loss(row, action):
            policy = cls(logits=row, validate_args=True)
            return policy.log_prob(action) + policy.entropy()

        return torch.vmap(torch.func.grad(compute_loss))(logits, torch.arange(3))

    logits = torch.randn(3, 4)
    torch.testing.assert_close(compute_gradients(Categorical), compute_gradients(TorchCategorical))


def run_policy(x, parameter, options, validate_args):
    policy = Categorical(**{parameter: x}, **options, validate_args=validate_args)
    other = Categorical(logits=x.flip(-1), validate_args=validate_args)
    actions = policy.sample((2,))
    results = policy.log_prob(actions), policy.log_prob(actions[0]), policy.expand((2, 3)).entropy()
    return actions, (*results, policy.entropy(), kl_divergence(policy, other))


@each_parameter
@pytest.mark.parametrize("names", [[], ["scalar"], ["mask"]], ids=str)
def test_no_tensor_is_read_on_the_host_without_validation(parameter, names):
    with torch.device("meta"):  # Reading a meta tensor raises.
        actions, _ = run_policy(torch.rand(3, 200), parameter, make_options(names), False)
    assert actions.shape == (2, 3)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("parameter", "names"), [("logits", []), ("logits", ["mask", "scalar"]), ("probs", [])], ids=str
)
def test_compiles_to_one_graph_with_validation(device, parameter, names):
    torch.compiler.reset()
    x, options = torch.rand(3, 200, requires_grad=True), make_options(names)
    compiled, outputs = torch.compile(run_policy, fullgraph=True, backend="aot_eager"), []
    # torch 2.11 compiles `kl_divergence` only after an eager call has cached its dispatch.
    for function in run_policy, compiled:
        torch.manual_seed(0)
        actions, results = function(x, parameter, options, True)
        outputs.append((actions, results, torch.autograd.grad(sum(results).sum(), x)))
    torch.testing.assert_close(*outputs)
    if device == "cpu":
        with pytest.raises(RuntimeError, match="must define a distribution"):
            compiled(torch.full_like(x, math.nan, requires_grad=True), parameter, options, True)
