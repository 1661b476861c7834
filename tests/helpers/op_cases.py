"""One call of each operator and variant. A new operator joins the shared tests by adding a case."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torchext as te


def make_labels(x):
    return torch.arange(x.shape[0], device=x.device) * 2 % x.shape[1]


def make_support(x):
    """It has each row's label, a duplicate or another class, and padding."""
    labels = make_labels(x)
    return torch.stack([labels * 0 + 2, labels * 0 - 1, labels], -1)


@torch.fx.wrap  # A Proxy cannot be iterated over.
def concatenate_outputs(results):
    return torch.cat([x.flatten() for x in results])


def weight_by_statistics(outputs):
    """Only argmax is locally constant, as a gradient check needs."""
    loss, statistics = outputs
    return loss * (statistics.argmax + 1 + 0 * (statistics.logsumexp + statistics.entropy))


def compute_multinomial_log_prob(weights, *, replacement):
    key = weights.new_full((), 12345, dtype=torch.int64)
    return torch.ops.torchext.multinomial_with_log_prob(weights, key, 3, replacement, None)[0]


def sample_with_bitmask(x, y, t):
    # torch.compile would specialize on a bitmask of one word, as on any size of 1.
    x = torch.nn.functional.pad(x, (0, 32), value=-torch.inf)
    bitmask = x.new_full(((x.shape[1] + 31) // 32,), ~0b10, dtype=torch.int32)
    options = {"softcap": 2.0, "bitmask": bitmask, "invalid_index": -1, "top_k": 3}
    return te.sample(x, 2, temperature=t, **options, seed=5, offset=1, return_log_prob=True)[1]


def score_verified_tokens(x, y, t):
    """Tokens have no gradient, so this returns their log-probabilities."""
    logits, draft_tokens = torch.stack([x, y], 1), make_labels(x)[:, None]
    tokens, _ = te.verify_draft_tokens(
        logits, draft_tokens, y.softmax(-1)[:, None], temperature=t, seed=5, offset=1
    )
    return te.log_prob(logits, tokens, ignore_index=-1)


# Each takes two matrices of one shape, and a temperature.
ROW_OP_CASES = {
    "softmax": lambda x, y, t: te.softmax(x, temperature=t, lengths=make_labels(x) + 1),
    "log_softmax": lambda x, y, t: te.log_softmax(x, 0, temperature=t),
    "softmin": lambda x, y, t: te.softmin(x, temperature=t, mask=y > -0.5),
    "softmax_bias": lambda x, y, t: te.softmax(x, bias=y),
    "log_softmax_softcap": lambda x, y, t: te.log_softmax(x, temperature=t, softcap=3.0, bias=y[0]),
    "default_options": lambda x, y, t: te.cross_entropy(x, make_labels(x)),
    "class_weights": lambda x, y, t: te.cross_entropy(
        x, make_labels(x), x.new_ones(x.shape[1]).cumsum(0), temperature=t
    ),
    "inplace_backward": lambda x, y, t: te.cross_entropy(
        x + y, make_labels(x), temperature=t, inplace_backward=True
    ),
    "hard_labels": lambda x, y, t: te.cross_entropy(
        x, make_labels(x), temperature=t, ignore_index=2, z_loss=0.1
    ),
    "soft_labels": lambda x, y, t: te.cross_entropy(
        x, y.exp(), temperature=t, softcap=3.0, label_smoothing=0.1, reduction="none"
    ),
    "row_statistics": lambda x, y, t: weight_by_statistics(
        te.cross_entropy(
            x,
            make_labels(x),
            temperature=t,
            row_weight=make_labels(x) - 1.5,
            return_statistics=True,
        )
    ),
    "with_softmax": lambda x, y, t: concatenate_outputs(
        te.softmax_with_cross_entropy(x, make_labels(x), temperature=t)
    ),
    "from_probs": lambda x, y, t: te.cross_entropy_from_probs(x.exp(), y.exp()),
    "log_prob": lambda x, y, t: concatenate_outputs(
        te.log_prob(x, make_labels(x), temperature=t, return_entropy=True)
    ),
    "log_prob_support": lambda x, y, t: concatenate_outputs(
        te.log_prob(x, make_labels(x), temperature=t, return_entropy=True, support=make_support(x))
    ),
    "top_k_kl_div": lambda x, y, t: te.top_k_kl_div(
        te.log_softmax(x, temperature=t)[:, 1:], te.log_softmax(y)[:, 1:]
    ),
    "top_log_probs": lambda x, y, t: te.top_log_probs(x, 3, temperature=t, softcap=3.0)[0],
    # It has no gradient, so it gets logits that are locally constant.
    "apply_penalties": lambda x, y, t: (
        x * te.apply_penalties(y.sign(), make_labels(x)[:, None], repetition_penalty=1.5)
    ),
    "entropy": lambda x, y, t: te.entropy(x, temperature=t, row_mask=make_labels(x) != 2),
    "kl_div": lambda x, y, t: te.softmax_kl_div(x, y, temperature=t),
    "js_div": lambda x, y, t: te.softmax_js_div(
        x, y, temperature=t, beta=0.3, softcap=3.0, target_softcap=2.0
    ),
    "filtered_softmax": lambda x, y, t: te.filtered_softmax(x, temperature=t, top_k=4, top_p=0.95),
    "sample": lambda x, y, t: te.sample(
        x, 2, temperature=t, top_k=3, seed=5, offset=1, return_log_prob=True
    )[1],
    "sample_bitmask": sample_with_bitmask,
    "verify_draft_tokens": score_verified_tokens,
    "multinomial": lambda x, y, t: compute_multinomial_log_prob(x.exp(), replacement=False),
    "multinomial_replacement": lambda x, y, t: compute_multinomial_log_prob(
        x.exp(), replacement=True
    ),
    # The public function has no seed, so only a dominant weight makes it deterministic.
    "multinomial_one_hot": lambda x, y, t: (
        te.multinomial(x.exp() * (x == x.amax(-1, keepdim=True)) + 1e-30, return_log_prob=True)[1]
        + x[:, :1]
    ),
}
# These are first-order only, and their matmuls depend on autocast and on the thread count.
LINEAR_OP_CASES = {
    "linear_cross_entropy": lambda x, y, t: te.linear_cross_entropy(
        x, y, make_labels(x) % y.shape[0], temperature=t, chunk_size=2
    ),
    "linear_per_row": lambda x, y, t: te.linear_cross_entropy(
        x, y, make_labels(x) % y.shape[0], reduction="none"
    ),
    "linear_statistics": lambda x, y, t: weight_by_statistics(
        te.linear_cross_entropy(
            x,
            y,
            make_labels(x) % y.shape[0],
            row_mask=make_labels(x) != 2,
            logit_scale=0.5,
            return_statistics=True,
        )
    ),
    "linear_kl_div": lambda x, y, t: te.linear_kl_div(
        x, y, torch.ones_like(x), torch.ones_like(y).cumsum(0) / 8, temperature=t, reverse=True
    ),
    "linear_js_div": lambda x, y, t: te.linear_js_div(
        x, y, torch.ones_like(x), torch.ones_like(y).cumsum(0) / 8, temperature=t, reduction="none"
    ),
    "linear_frozen": lambda x, y, t: te.linear_log_prob(
        x,
        y.new_ones(y.shape).cumsum(0) / 8,
        make_labels(x) % y.shape[0],
        temperature=t,
        chunk_size=2,
    ),
    "linear_support": lambda x, y, t: te.linear_log_prob(
        x, y, make_labels(x) % y.shape[0], temperature=t, support=make_support(x) % y.shape[0]
    ),
    "linear_log_prob": lambda x, y, t: concatenate_outputs(
        te.linear_log_prob(x, y, make_labels(x) % y.shape[0], temperature=t, return_entropy=True)
    ),
}
OP_CASES = ROW_OP_CASES | LINEAR_OP_CASES


def make_inputs(row_count=3, class_count=5, dtype=torch.float64):
    x, y = (torch.randn(row_count, class_count, dtype=dtype, requires_grad=True) for _ in range(2))
    return x, y, torch.tensor(0.8, dtype=dtype, requires_grad=True)


def make_grad_output(result):
    return torch.linspace(-1, 2, result.numel(), dtype=result.dtype).view_as(result)


def call_with_gradients(function, arguments):
    result = function(*arguments)
    grad_output = make_grad_output(result)
    return result, torch.autograd.grad(result, arguments, grad_output, materialize_grads=True)


class OpCall(NamedTuple):
    op: Any
    arguments: tuple
    outputs: Any


class OpRecorder(TorchDispatchMode):
    """Records the calls of torchext's operators, with copies of their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace != "torchext":
            return op(*arguments, **options or {})
        copies = tree_map_only(torch.Tensor, torch.clone, arguments)
        self.calls.append(OpCall(op, copies, op(*arguments, **options or {})))
        return self.calls[-1].outputs
