"""What is timed: each use of an operator, beside what a PyTorch user writes for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchext as te

type Function = Callable[..., Any]  # Of the logits, their class dimension and the other arguments.
type InputFactory = Callable[[Tensor, int], tuple[Tensor, ...]]

# Reads and writes of a tensor of the logits' size: forward, and forward with backward.
type Traffic = tuple[tuple[int, int], tuple[int, int]]
MAP: Traffic = (1, 1), (3, 2)
LOSS: Traffic = (1, 0), (2, 1)
PAIR: Traffic = (2, 0), (4, 1)


@dataclass(frozen=True)
class Workload:
    implementation: Function
    baseline: Function
    traffic: Traffic | None  # None if the size of the logits does not bound the time.
    arguments: InputFactory = lambda x, dim: ()
    # This takes the arguments after the logits, and its result takes all but the class dimension.
    module: Callable[..., Function] | None = None
    exponential_count: int = 1  # For each element. A backward pass could reuse them.
    compiles: bool = True  # Whether the baselines are also timed under torch.compile.
    # These are other expressions for `baseline`, which are faster at some sizes.
    alternatives: dict[str, Function] = field(default_factory=dict)
    unranked_baselines: dict[str, Function] = field(
        default_factory=dict
    )  # Timed, but not in the ratio.


def copy_with_strides(x: Tensor, values: Tensor) -> Tensor:
    """Return `values` in the dtype and strides of `x`, even if `x` is not dense."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(values)


def make_labels(x: Tensor, dim: int) -> tuple[Tensor]:
    """Classes that are not masked."""
    return (torch.rand_like(x, dtype=torch.float32).masked_fill_(x.isinf(), -1).argmax(dim),)


def make_other_logits(x: Tensor, dim: int) -> tuple[Tensor]:
    return (copy_with_strides(x, torch.randn_like(x).add_(x)),)


def make_soft_labels(x: Tensor, dim: int) -> tuple[Tensor]:
    y = make_other_logits(x, dim)[0]
    return (y.copy_(y.softmax(dim)),)


def make_per_row(x: Tensor, dim: int) -> Tensor:
    return torch.rand_like(x.narrow(dim, 0, 1), dtype=torch.float32)


def make_temperatures(x: Tensor, dim: int) -> tuple[Tensor]:
    return ((make_per_row(x, dim) + 0.5).requires_grad_(),)


def make_mask(x: Tensor, dim: int) -> tuple[Tensor]:
    """The heads of attention scores share one mask."""
    has_heads = x.dim() == 4 and dim == -1
    return (torch.rand((len(x), 1, *x.shape[2:]) if has_heads else x.shape) < 0.7,)


def mask_beyond_lengths(x: Tensor, lengths: Tensor) -> Tensor:
    return x.masked_fill(torch.arange(x.shape[-1], device=x.device) >= lengths, -math.inf)


def loss(x: Tensor, dim: int, *arguments: Any, **options: Any) -> Tensor:
    """The losses here have classes at dimension 1, as PyTorch's need."""
    return F.cross_entropy(x, *arguments, **options)


def make_loss_workload(baseline: Function | None = None, **options: Any) -> Workload:
    return Workload(
        lambda x, d, y: te.cross_entropy(x, y, **options),
        baseline or (lambda x, d, y: loss(x, d, y, **options)),
        LOSS,
        make_labels,
        lambda *_: te.nn.CrossEntropyLoss(**options),
    )


def make_softmax_workload(name: str, module: str, temperature: float = 0.7) -> Workload:
    implementation = getattr(te, name)
    # A negative divisor saves the pass in which F.softmin negates its input.
    baseline, divisor = (
        (F.softmax, -temperature) if name == "softmin" else (getattr(F, name), temperature)
    )
    return Workload(
        lambda x, d: implementation(x, d, temperature=temperature),
        lambda x, d: baseline(x if divisor == 1 else x / divisor, d),
        MAP,
        module=lambda d: getattr(te.nn, module)(d, temperature=temperature),
    )


def gather_labels(x: Tensor, dim: int, labels: Tensor) -> Tensor:
    return x.gather(dim, labels.unsqueeze(dim)).squeeze(dim)


def compute_z_loss(x: Tensor, dim: int, labels: Tensor) -> Tensor:
    logsumexp = x.logsumexp(dim)
    return (logsumexp - gather_labels(x, dim, labels) + 1e-4 * logsumexp.square()).mean()


def compute_loss_and_softmax(x: Tensor, dim: int, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_p = x.log_softmax(dim)
    return -gather_labels(log_p, dim, labels).mean(), log_p.exp()


def compute_entropy(log_p: Tensor, dim: int) -> Tensor:
    return -(log_p.exp() * log_p).sum(dim)


def run_loss_with_statistics(x: Tensor, dim: int, labels: Tensor) -> tuple[Tensor, ...]:
    mean, statistics = te.cross_entropy(x, labels, return_statistics=True)
    return mean, *statistics


def compute_loss_with_statistics(x: Tensor, dim: int, labels: Tensor) -> tuple[Tensor, ...]:
    log_p = x.log_softmax(dim)
    row_max, argmax = x.detach().max(dim)
    logsumexp = row_max - gather_labels(log_p.detach(), dim, argmax)
    mean = -gather_labels(log_p, dim, labels).mean()
    return mean, argmax, logsumexp, compute_entropy(log_p.detach(), dim)


def log_prob_with_entropy(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
    log_p = x.log_softmax(dim)
    return gather_labels(log_p, dim, index), compute_entropy(log_p, dim)


def kl_div(log_q: Tensor, log_p: Tensor, dim: int) -> Tensor:
    return F.kl_div(log_q, log_p, reduction="sum", log_target=True) * (
        log_q.shape[dim] / log_q.numel()
    )


def js_div(x: Tensor, dim: int, y: Tensor) -> Tensor:
    log_q, log_p = x.log_softmax(dim), y.log_softmax(dim)
    log_m = torch.logaddexp(log_q, log_p) - math.log(2)
    return (kl_div(log_m, log_p, dim) + kl_div(log_m, log_q, dim)) / 2


def make_multinomial_workload(
    count: int, replacement: bool, dtype: torch.dtype = torch.int64
) -> Workload:
    return Workload(
        lambda x, d, p: te.multinomial(p, count, replacement, dtype=dtype),
        lambda x, d, p: torch.multinomial(p, count, replacement).to(dtype),
        LOSS,
        make_soft_labels,
        exponential_count=0,
        compiles=False,
    )


def sample_with_multinomial(weights: Tensor, sample_count: int) -> Tensor:
    return torch.multinomial(weights, sample_count, replacement=True)


def sample_with_searchsorted(weights: Tensor, sample_count: int) -> Tensor:
    """This needs a random number for each sample, where torch.multinomial may need one a class."""
    sums = weights.cumsum(-1, dtype=torch.promote_types(weights.dtype, torch.float32))
    uniform = torch.rand(len(sums), sample_count, dtype=sums.dtype, device=sums.device)
    return torch.searchsorted(sums.contiguous(), uniform * sums[:, -1:])


def mask_beyond_top_p(sorted_probs: Tensor, top_p: float) -> Tensor:
    return sorted_probs.masked_fill(sorted_probs.cumsum(-1) - sorted_probs >= top_p, 0)


def sample_sorted_top_p(values: Tensor, order: Tensor, top_p: float) -> Tensor:
    """From logits in descending order."""
    p = (values.float() / 0.7).softmax(-1)
    return order.gather(-1, torch.multinomial(mask_beyond_top_p(p, top_p), 1))


def sample_with_transformers(x: Tensor, top_k: int | None, top_p: float) -> Tensor:
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    x = TemperatureLogitsWarper(0.7)(None, x.float())
    x = TopKLogitsWarper(top_k)(None, x) if top_k else x
    return torch.multinomial(TopPLogitsWarper(top_p)(None, x).softmax(-1), 1)


def make_sample_workload(top_k: int | None, top_p: float) -> Workload:
    return Workload(
        lambda x, d: te.sample(x, temperature=0.7, top_k=top_k, top_p=top_p),
        lambda x, d: sample_sorted_top_p(
            *(x.topk(min(top_k, x.shape[-1])) if top_k else x.sort(descending=True)), top_p
        ),
        LOSS,
        exponential_count=0 if top_k else 1,
        compiles=False,
        unranked_baselines={"transformers": lambda x, d: sample_with_transformers(x, top_k, top_p)},
    )


def make_bitmask(x: Tensor, density: float) -> Tensor:
    """Each class is allowed with probability `density`, and the first always."""
    bits = torch.rand(len(x), math.ceil(x.shape[-1] / 32), 32) < density
    bits[:, 0, 0] = True
    return (bits.int() << torch.arange(32, dtype=torch.int32)).sum(-1).int()


def apply_bitmask(x: Tensor, bitmask: Tensor) -> Tensor:
    bits = bitmask[..., None] >> torch.arange(32, dtype=torch.int32, device=x.device) & 1
    return x.masked_fill(bits.flatten(-2)[..., : x.shape[-1]] == 0, -math.inf)


def make_bitmask_workload(density: float) -> Workload:
    unmasked = make_sample_workload(50, 0.9)
    return Workload(
        lambda x, d, bitmask: te.sample(x, temperature=0.7, top_k=50, top_p=0.9, bitmask=bitmask),
        lambda x, d, bitmask: unmasked.baseline(apply_bitmask(x, bitmask), d),
        LOSS,
        lambda x, d: (make_bitmask(x, density),),
        exponential_count=0,
        compiles=False,
    )


def make_draft(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Tokens and their distributions, of which about 3 in 4 are accepted at temperature 0.7."""
    draft_logits = torch.randn_like(x[:, :-1]).mul_(0.6).add_(x[:, :-1], alpha=1 / 0.7)
    return te.sample(draft_logits, dtype=torch.int32), draft_logits.float().softmax(-1)


def verify_draft_tokens(
    x: Tensor,
    dim: int,
    draft_tokens: Tensor,
    draft_probs: Tensor,
    sampler: Function = torch.multinomial,
) -> tuple[Tensor, Tensor]:
    probs, index = (x.float() / 0.7).softmax(-1), draft_tokens.long()[..., None]
    ratios = (probs.gather(-1, index) / draft_probs.gather(-1, index)).squeeze(-1)
    accepted_count = (torch.rand_like(ratios) < ratios).cumprod(-1).sum(-1)
    rows, length = torch.arange(len(x), device=x.device), draft_tokens.shape[1]
    is_rejected = (accepted_count < length)[:, None]
    rejected_probs = draft_probs[rows, accepted_count.clamp_max(length - 1)] * is_rejected
    last_token = sampler((probs[rows, accepted_count] - rejected_probs).clamp_min(0), 1)
    is_accepted = torch.arange(length + 1, device=x.device) < accepted_count[:, None]
    tokens = torch.where(is_accepted, F.pad(draft_tokens.long(), (0, 1)), -1)
    return tokens.scatter(-1, accepted_count[:, None], last_token), accepted_count


PROMPT_LENGTH = 1024
# Near their defaults, since every timed call penalizes the same logits again.
PENALTIES = {"repetition_penalty": 1.0001, "presence_penalty": 1e-4, "frequency_penalty": 1e-5}


def make_history(x: Tensor, dim: int) -> tuple[Tensor]:
    """Uniform tokens rarely repeat, so they touch the most logits."""
    return (torch.randint(x.shape[-1], (len(x), 2 * PROMPT_LENGTH)),)


def apply_penalties_(x: Tensor, token_ids: Tensor, prompt_length: int = PROMPT_LENGTH) -> Tensor:
    repetition, presence, frequency = PENALTIES.values()
    seen, generated = x.gather(-1, token_ids), token_ids[:, prompt_length:]
    x.scatter_(-1, token_ids, torch.where(seen > 0, seen / repetition, seen * repetition))
    x.scatter_(-1, generated, x.gather(-1, generated) - presence)
    return x.scatter_add_(-1, generated, x.new_full((), -frequency).expand(generated.shape))


def run_decoding_step(x: Tensor, dim: int, token_ids: Tensor, bitmask: Tensor) -> Any:
    te.apply_penalties(x, token_ids, prompt_lengths=PROMPT_LENGTH, inplace=True, **PENALTIES)
    tokens = te.sample(x, temperature=0.7, top_k=50, top_p=0.9, bitmask=bitmask)
    return tokens, te.top_log_probs(x, 5)


def run_eager_decoding_step(x: Tensor, dim: int, token_ids: Tensor, bitmask: Tensor) -> Any:
    tokens = sample_sorted_top_p(
        *apply_bitmask(apply_penalties_(x, token_ids), bitmask).topk(50), 0.9
    )
    return tokens, x.log_softmax(-1).topk(5)


def make_decoding_step_workload(density: float) -> Workload:
    return Workload(
        run_decoding_step,
        run_eager_decoding_step,
        LOSS,
        lambda x, d: (*make_history(x, d), make_bitmask(x, density)),
        compiles=False,
    )


def make_top_log_probs_workload(k: int) -> Workload:
    """The labels are for a comparison with cross_entropy."""
    return Workload(
        lambda x, d, labels: te.top_log_probs(x, k),
        lambda x, d, labels: tuple(x.log_softmax(-1).topk(k)),
        LOSS,
        make_labels,
        compiles=False,
    )


def filtered_softmax(x: Tensor, dim: int, top_k: int = 50) -> Tensor:
    values, order = x.topk(min(top_k, x.shape[-1]), sorted=False)
    return torch.zeros_like(x).scatter_(-1, order, (values / 0.7).softmax(-1))


def compute_top_p_softmax(x: Tensor, dim: int) -> Tensor:
    values, order = x.sort(descending=True)
    p = mask_beyond_top_p((values / 0.7).softmax(-1), 0.9)
    return torch.empty_like(x).scatter_(-1, order, p / p.sum(-1, keepdim=True))


WORKLOADS = {
    "softmax": make_softmax_workload("softmax", "Softmax"),
    "softmax T=1": make_softmax_workload("softmax", "Softmax", 1.0),
    "log_softmax": make_softmax_workload("log_softmax", "LogSoftmax"),
    "softmin": make_softmax_workload("softmin", "Softmin"),
    "softmax mask": Workload(
        lambda x, d, keep: te.softmax(x, d, temperature=8.0, mask=keep),
        lambda x, d, keep: torch.where(keep, x / 8.0, -math.inf).softmax(d),
        MAP,
        make_mask,
    ),
    "softmax lengths": Workload(
        lambda x, d, n: te.softmax(x, d, lengths=n),
        lambda x, d, n: mask_beyond_lengths(x, n).softmax(d),
        MAP,
        lambda x, d: ((make_per_row(x, d) * x.shape[d]).long() + 1,),
    ),
    "softmax softcap bias": Workload(
        lambda x, d, bias: te.softmax(x, d, temperature=0.7, softcap=30.0, bias=bias),
        lambda x, d, bias: (30 * torch.tanh(x / 30) / 0.7 + bias).softmax(d),
        ((1, 1), (4, 2)),
        lambda x, d: (torch.randn_like(x[0]).requires_grad_(),),
    ),
    "softmax row T": Workload(
        lambda x, d, t: te.softmax(x, d, temperature=t),
        lambda x, d, t: (x / t).softmax(d),
        MAP,
        make_temperatures,
    ),
    "cross_entropy": make_loss_workload(),
    "cross_entropy soft": Workload(
        lambda x, d, y: te.cross_entropy(x, y),
        loss,
        PAIR,
        make_soft_labels,
        lambda *_: te.nn.CrossEntropyLoss(),
    ),
    "cross_entropy smoothing": make_loss_workload(label_smoothing=0.1),
    "cross_entropy softcap": make_loss_workload(
        lambda x, d, y: loss(30 * torch.tanh(x / 30), d, y), softcap=30.0
    ),
    "cross_entropy z_loss": replace(
        make_loss_workload(
            lambda x, d, y: loss(x, d, y) + 1e-4 * x.logsumexp(d).square().mean(), z_loss=1e-4
        ),
        alternatives={"logsumexp": compute_z_loss},
    ),
    "cross_entropy weight": Workload(
        lambda x, d, y, w: te.cross_entropy(x, y, w),
        loss,
        LOSS,
        lambda x, d: (*make_labels(x, d), torch.rand(x.shape[d], dtype=x.dtype)),
    ),
    "cross_entropy row_mask": Workload(
        lambda x, d, y, keep: te.cross_entropy(x, y, row_mask=keep),
        lambda x, d, y, keep: loss(x, d, y.masked_fill(~keep, -100)),
        LOSS,
        lambda x, d: (*make_labels(x, d), make_per_row(x, d).squeeze(d) < 0.9),
    ),
    "cross_entropy row T": Workload(
        lambda x, d, y, t: te.cross_entropy(x, y, temperature=t),
        lambda x, d, y, t: loss(x / t, d, y),
        LOSS,
        lambda x, d: make_labels(x, d) + make_temperatures(x, d),
    ),
    "cross_entropy soft gradient": Workload(
        lambda x, d, y: te.cross_entropy(x, y),
        loss,
        ((2, 0), (4, 2)),
        lambda x, d: (make_soft_labels(x, d)[0].requires_grad_(),),
    ),
    "softmax_with_cross_entropy": Workload(
        lambda x, d, y: te.softmax_with_cross_entropy(x, y),
        lambda x, d, y: (loss(x, d, y), x.softmax(d)),
        MAP,
        make_labels,
        alternatives={"exp": compute_loss_and_softmax},
    ),
    "cross_entropy_from_probs": Workload(
        lambda x, d, p, y: te.cross_entropy_from_probs(p, y),
        lambda x, d, p, y: -gather_labels(p, d, y).log().mean(),
        ((0, 0), (0, 1)),
        lambda x, d: (make_soft_labels(x, d)[0].requires_grad_(), *make_labels(x, d)),
        exponential_count=0,
    ),
    "row statistics": Workload(
        run_loss_with_statistics, compute_loss_with_statistics, LOSS, make_labels
    ),
    "entropy": Workload(
        lambda x, d: te.entropy(x, dim=d), lambda x, d: compute_entropy(x.log_softmax(d), d), LOSS
    ),
    "log_prob entropy": Workload(
        lambda x, d, y: te.log_prob(x, y, dim=d, return_entropy=True),
        log_prob_with_entropy,
        LOSS,
        make_labels,
    ),
    "log_prob many indices": Workload(
        lambda x, d, index: te.log_prob(x, index, dim=d),
        lambda x, d, index: x.log_softmax(d).gather(d, index),
        LOSS,
        lambda x, d: (torch.randint(x.shape[d], x.shape),),
    ),
    "softmax_kl_div": Workload(
        lambda x, d, y: te.softmax_kl_div(x, y, dim=d),
        lambda x, d, y: kl_div(x.log_softmax(d), y.log_softmax(d), d),
        PAIR,
        make_other_logits,
        lambda d, y: te.nn.SoftmaxKLDivLoss(dim=d),
        exponential_count=2,
    ),
    "softmax_js_div": Workload(
        lambda x, d, y: te.softmax_js_div(x, y, dim=d),
        js_div,
        PAIR,
        make_other_logits,
        exponential_count=2,
    ),
    "multinomial": make_multinomial_workload(1, False),
    "multinomial float": make_multinomial_workload(1, False, torch.float32),
    "multinomial 100000": make_multinomial_workload(100_000, True),
    "multinomial 50 distinct": make_multinomial_workload(50, False),
    "sample greedy": Workload(
        lambda x, d: te.sample(x, temperature=0.0),
        lambda x, d: x.argmax(-1),
        LOSS,
        exponential_count=0,
        alternatives={"max": lambda x, d: x.max(-1).indices},
    ),
    "sample top-p": make_sample_workload(None, 0.9),
    "sample top-k top-p": make_sample_workload(50, 0.9),
    "sample with support": replace(
        make_sample_workload(50, 0.9),
        implementation=lambda x, d: te.sample(
            x, temperature=0.7, top_k=50, top_p=0.9, return_support=True
        ),
    ),
    "sample sparse bitmask": make_bitmask_workload(0.01),
    "sample dense bitmask": make_bitmask_workload(0.95),
    "sample softcap": Workload(
        lambda x, d: te.sample(x, temperature=0.7, top_k=50, top_p=0.9, softcap=30.0),
        lambda x, d: sample_sorted_top_p(*(30 * torch.tanh(x / 30)).topk(50), 0.9),
        LOSS,
        compiles=False,
    ),
    "verify_draft_tokens": Workload(
        lambda x, d, tokens, probs: te.verify_draft_tokens(x, tokens, probs, temperature=0.7),
        verify_draft_tokens,
        LOSS,
        make_draft,
        compiles=False,
    ),
    # The baseline is our own loss, which reads the same memory and takes the same exponentials.
    "sample unfiltered": Workload(
        lambda x, d, y: te.sample(x, temperature=0.7),
        lambda x, d, y: te.cross_entropy(x, y),
        LOSS,
        make_labels,
        compiles=False,
    ),
    "sample step, sparse bitmask": make_decoding_step_workload(0.01),
    "sample step, dense bitmask": make_decoding_step_workload(0.95),
    "apply_penalties": Workload(
        lambda x, d, ids: te.apply_penalties(x, ids, prompt_lengths=PROMPT_LENGTH, **PENALTIES),
        lambda x, d, ids: apply_penalties_(x.clone(), ids),
        MAP,
        make_history,
        compiles=False,
    ),
    "top_log_probs 5": make_top_log_probs_workload(5),
    "top_log_probs 20": make_top_log_probs_workload(20),
    "filtered_softmax": Workload(
        lambda x, d: te.filtered_softmax(x, temperature=0.7, top_k=50),
        filtered_softmax,
        MAP,
        exponential_count=0,
    ),
    "filtered_softmax top-p": Workload(
        lambda x, d: te.filtered_softmax(x, temperature=0.7, top_p=0.9), compute_top_p_softmax, MAP
    ),
}
