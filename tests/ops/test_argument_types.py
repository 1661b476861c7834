"""Each argument of each function rejects a value of the wrong type, in an error that names it."""

import inspect

import pytest
import torch

import torchext as te

# test_linear.py has the cases of the last two.
FUNCTIONS = sorted(
    {*te.__all__} - {"nn", "RowStatistics", "linear_cross_entropy", "linear_log_prob"}
)
INVALID_VALUES = {"list": [1.0, 2.0], "string": "text", "huge_integer": 10**400, "2**63": 2**63}
REAL_PARAMETERS = {"temperature", "softcap", "target_softcap", "row_weight", "z_loss", "eps"}
REAL_PARAMETERS |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
REAL_PARAMETERS |= {"logit_scale", "target_logit_scale"}
FLAGS = {"replacement", "return_log_prob", "return_entropy", "inplace_backward"}
FLAGS |= {"return_statistics", "skip_ignored_rows", "reverse", "inplace", "return_support"}


def make_valid_arguments(name):
    parameters = inspect.signature(getattr(te, name)).parameters
    arguments = {
        key: torch.zeros(2, dtype=torch.int64) if key in ("target", "index") else torch.ones(2, 3)
        for key, parameter in parameters.items()
        if parameter.default is parameter.empty
    }
    if "k" in arguments:
        arguments["k"] = 1
    return arguments | ({"seed": -1, "offset": 0} if "seed" in parameters else {})


def list_cases():
    for name in FUNCTIONS:
        for parameter in inspect.signature(getattr(te, name)).parameters:
            for kind, value in INVALID_VALUES.items():
                is_valid = (parameter in REAL_PARAMETERS and kind == "2**63") or (
                    parameter in FLAGS and isinstance(value, int)
                )
                if not is_valid:
                    yield pytest.param(name, parameter, value, id=f"{name}-{parameter}-{kind}")


@pytest.mark.parametrize(("name", "parameter", "value"), list(list_cases()))
def test_invalid_value_is_named(name, parameter, value):
    error = (TypeError, ValueError) if isinstance(value, int) else TypeError
    if parameter in ("reduction", "log_prob_of"):
        error = ValueError
    with pytest.raises(error, match=f"^{parameter} must"):
        getattr(te, name)(**make_valid_arguments(name) | {parameter: value})


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "softmax_kl_div"])
def test_input_is_named_when_dim_is_given(name):
    input_name, *_ = arguments = make_valid_arguments(name)
    with pytest.raises(TypeError, match=f"^{input_name} must be a tensor, got list"):
        getattr(te, name)(**arguments | {input_name: [1.0, 2.0], "dim": -1})


@pytest.mark.parametrize("value", [-(2**63), 2**63 - 1])
def test_integers_at_the_int64_limits(value):
    x = torch.tensor([[0.0, 100.0]])
    assert te.sample(x, top_k=value, seed=value, offset=2**63 - 1) == 1
    assert te.cross_entropy(x, torch.tensor([1]), ignore_index=value) == 0
