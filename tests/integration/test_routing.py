"""Every public function with every argument off its default, through FX and as a DTensor."""

import inspect
from unittest import mock

import pytest
import torch
from torch import tensor

import torchext as te
import torchext._sharding.call


def make_arguments(name):
    function, generator = getattr(te, name), torch.Generator().manual_seed(0)
    is_drafted = name == "verify_draft_tokens"

    def make_floats(*shape):
        return torch.rand(shape, generator=generator) / 2 + 0.25

    def make_integers(*shape):
        return torch.randint(1, 4, shape, generator=generator)

    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    values = {
        **{
            x: make_floats(3, 5)
            for x in ("input", "logits", "input_logits", "bias", "target_input")
        },
        **{x: make_floats(5, 5) for x in ("linear_weight", "target_linear_weight")},
        **{x: make_floats(5) for x in ("weight", "linear_bias", "target_linear_bias")},
        **{x: make_floats(3) for x in ("temperature", "row_weight", "top_p", "min_p")},
        **{f"{x}_penalty": make_floats(3) for x in ("repetition", "presence", "frequency")},
        **{x: make_integers(3) for x in ("target", "index", "lengths", "top_k", "seed", "offset")},
        **{x: make_integers(3, 4) for x in ("token_ids", "bias_index")},
        **dict.fromkeys(["return_statistics", "return_entropy", "return_log_prob"], True),
        **dict.fromkeys(["inplace", "inplace_backward", "replacement", "reverse"], True),
        **dict.fromkeys(["softcap", "target_softcap", "logit_scale", "target_logit_scale"], 2.0),
        **dict.fromkeys(["label_smoothing", "z_loss", "beta", "eps"], 0.3),
        **dict.fromkeys(["k", "num_samples", "chunk_size", "ignore_index", "invalid_index"], 2),
        "target_logits": make_floats(3, 2, 5) if is_drafted else make_floats(3, 5),
        **{x: make_floats(3, 5).log() - 2 for x in ("log_probs", "target_log_probs")},
        "support": make_integers(3, 4),
        "return_support": False,  # It needs an integer top_k.
        "draft_tokens": make_integers(3, 1),
        "draft_probs": make_floats(3, 1, 5),
        "bias_value": make_floats(3, 4),
        "prompt_lengths": make_integers(3),
        "mask": make_floats(3, 5) > 0.4,
        "row_mask": tensor([True, False, True]),
        "bitmask": tensor([29], dtype=torch.int32),
        "dim": 1,
        "dtype": torch.float64,
        "logit_dtype": torch.float32,
        "reduction": "sum",
        "log_prob_of": "raw",
        "skip_ignored_rows": False,
        "options": options and options(),
        "generator": torch.Generator().manual_seed(1),
    }
    return {x: values[x] for x in inspect.signature(function).parameters}


FUNCTION_NAMES = [name for name in te.__all__ if inspect.isfunction(getattr(te, name))]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_each_tensor_can_be_the_only_proxy(name):
    function = getattr(te, name)

    def make_traceable_arguments():
        """FX cannot store these two objects in a graph."""
        return {k: x for k, x in make_arguments(name).items() if k not in ("generator", "options")}

    def call_seeded(function, *arguments, **keywords):
        torch.manual_seed(0)
        return function(*arguments, **keywords)

    expected = call_seeded(function, **make_traceable_arguments())
    for parameter, value in make_traceable_arguments().items():
        if isinstance(value, torch.Tensor):
            arguments = make_traceable_arguments()
            traced = torch.fx.symbolic_trace(lambda x: function(**arguments | {parameter: x}))  # noqa: B023
            (node,) = traced.graph.find_nodes(op="call_function", target=function)
            assert node.kwargs.keys() == arguments.keys()
            torch.testing.assert_close(call_seeded(traced, value), expected)


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_a_dtensor_reaches_the_sharded_call(name):
    class ShardedTensor(torch.Tensor):
        device_mesh = None

    arguments = make_arguments(name)
    first = next(iter(arguments))
    arguments[first] = arguments[first].as_subclass(ShardedTensor)
    with (
        mock.patch.object(torchext._sharding.call, "call_on_shards", side_effect=LookupError),
        pytest.raises(LookupError),
    ):
        getattr(te, name)(**arguments)


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_describes_each_argument_and_the_result(name):
    function = getattr(te, name)
    described, _ = function.__doc__.partition("Args:")[2].split("Returns:")
    assert [x for x in inspect.signature(function).parameters if x not in described] == []


def test_each_function_has_its_own_compile_cache():
    with torch._dynamo.config.patch(recompile_limit=1):
        for function in te.softmax, te.entropy:
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            assert torch.equal(compiled(torch.ones(2, 3)), function(torch.ones(2, 3)))
