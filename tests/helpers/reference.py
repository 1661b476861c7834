"""Each function straight from its definition, in float64. It shares no code with torchext.

Rows are moved to the last dimension and flattened. Only finite or -inf logits are expected.
"""

import math

import torch


def to_float64(x):
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def align_per_row(value, x, dim):
    """A per-row argument, shaped to broadcast against x.movedim(dim, -1)."""
    if not isinstance(value, torch.Tensor):
        return torch.tensor(
            value, dtype=torch.float64 if isinstance(value, float) else None, device=x.device
        )
    if value.numel() == 1:
        return to_float64(value).reshape(())
    return to_float64(value.movedim(dim, -1) if value.dim() == x.dim() else value.unsqueeze(-1))


def compute_logits(x, dim, temperature=1.0, softcap=None):
    z = x.double().movedim(dim, -1)
    is_neg_inf = z == -math.inf
    z = torch.where(is_neg_inf, 0, z)
    if softcap:
        z = softcap * torch.tanh(z / softcap)
    return torch.where(is_neg_inf, -math.inf, z / align_per_row(temperature, x, dim))


def multiply_or_zero(weight, value):
    return weight * torch.where((weight == 0) & value.isinf(), 0, value)


def log_softmax(x, dim=-1, *, temperature=1.0, mask=None, lengths=None, softcap=None, bias=None):
    z = compute_logits(x, dim, temperature, softcap)
    if bias is not None:
        z = z + (bias if bias.dim() < x.dim() else bias.movedim(dim, -1)).double()
    is_unmasked = torch.ones_like(z, dtype=torch.bool)
    if mask is not None:
        is_unmasked = is_unmasked & ((mask if mask.dim() < x.dim() else mask.movedim(dim, -1)) != 0)
    if lengths is not None:
        is_unmasked = is_unmasked & (
            torch.arange(z.shape[-1], device=x.device) < align_per_row(lengths, x, dim)
        )
    z = torch.where(is_unmasked.any(-1, keepdim=True), torch.where(is_unmasked, z, -math.inf), 0)
    return torch.where(is_unmasked, z.log_softmax(-1), -math.inf).movedim(-1, dim)


def softmax(x, dim=-1, **options):
    return log_softmax(x, dim, **options).exp()


def softmin(x, dim=-1, **options):
    return softmax(-x, dim, **options)


def top_log_probs(x, k, *, temperature=1.0, softcap=None):
    index = x.detach().double().argsort(dim=-1, descending=True, stable=True)[..., :k]
    return compute_logits(x, -1, temperature, softcap).log_softmax(-1).gather(-1, index), index


def apply_penalties(
    x,
    token_ids,
    *,
    prompt_lengths=0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    bias_index=None,
    bias_value=None,
):
    def sum_by_class(index, values):
        values = torch.where(index.long() >= 0, values.double(), 0)
        return torch.zeros_like(x).double().scatter_add(-1, index.long().clamp_min(0), values)

    z = x.double() + (0 if bias_index is None else sum_by_class(bias_index, bias_value))
    position = torch.arange(token_ids.shape[-1], device=x.device).expand(token_ids.shape)
    repetition = align_per_row(repetition_penalty, x, -1)
    is_repeated = sum_by_class(token_ids, position >= 0) > 0
    z = torch.where(is_repeated, torch.where(z > 0, z / repetition, z * repetition), z)
    count = sum_by_class(token_ids, position >= align_per_row(prompt_lengths, x, -1))
    presence = (count > 0) * align_per_row(presence_penalty, x, -1)
    return z - presence - count * align_per_row(frequency_penalty, x, -1)


def _find_valid_rows(x, dim, row_mask):
    valid_rows = torch.ones((*x.movedim(dim, -1).shape[:-1], 1), dtype=torch.bool, device=x.device)
    return (
        valid_rows if row_mask is None else valid_rows & (align_per_row(row_mask, x, dim) != 0)
    ).squeeze(-1)


def _reduce(losses, divisor, reduction):
    if reduction == "none":
        return losses
    return (
        losses.sum()
        if reduction == "sum"
        else losses.sum() / divisor
        if divisor
        else losses.sum() * 0
    )


def _compute_weighted_loss(
    log_p, x, target, weight, ignore_index, reduction, label_smoothing, dim, row_mask, row_weight=1
):
    class_count = log_p.shape[-1]
    weight = (
        torch.ones(class_count, device=x.device).double() if weight is None else weight.double()
    )
    valid_rows = _find_valid_rows(x, dim, row_mask)
    if target.is_floating_point():
        weighted_targets, divisor = target.double().movedim(dim, -1), valid_rows.sum()
    else:
        labels = (target.squeeze(dim) if target.dim() == x.dim() else target).long()
        valid_rows = valid_rows & (labels != ignore_index)
        labels = torch.where(valid_rows, labels, 0)
        weighted_targets = torch.zeros_like(log_p).scatter(-1, labels.unsqueeze(-1), 1)
        divisor = (weight[labels] * valid_rows).sum()
    weighted_targets = (
        ((1 - label_smoothing) * weighted_targets + label_smoothing / class_count)
        * weight
        * valid_rows.unsqueeze(-1)
    )
    return _reduce(
        -multiply_or_zero(weighted_targets * row_weight, log_p).sum(-1), divisor, reduction
    ), valid_rows


def cross_entropy(
    x,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    dim=None,
    temperature=1.0,
    softcap=None,
    z_loss=0.0,
    row_mask=None,
    row_weight=1.0,
    return_statistics=False,
):
    dim = min(1, x.dim() - 1) if dim is None else dim
    z, row_weight = compute_logits(x, dim, temperature, softcap), align_per_row(row_weight, x, dim)
    loss, valid_rows = _compute_weighted_loss(
        z.log_softmax(-1),
        x,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        dim,
        row_mask,
        row_weight,
    )
    z_loss_terms = (z_loss * row_weight * z.logsumexp(-1, keepdim=True) ** 2).squeeze(-1)
    loss = loss + _reduce(z_loss_terms * valid_rows, valid_rows.sum(), reduction)
    if not return_statistics:
        return loss
    z = z.detach()
    return loss, (
        z.argmax(-1).where(valid_rows, -1),
        z.logsumexp(-1) * valid_rows,
        entropy(z) * valid_rows,
    )


def softmax_with_cross_entropy(
    x, target, weight=None, *, dim=None, temperature=1.0, softcap=None, **options
):
    dim = min(1, x.dim() - 1) if dim is None else dim
    loss = cross_entropy(
        x, target, weight, dim=dim, temperature=temperature, softcap=softcap, **options
    )
    return loss, compute_logits(x, dim, temperature, softcap).softmax(-1).movedim(-1, dim)


def cross_entropy_from_probs(
    x, target, weight=None, *, ignore_index=-100, reduction="mean", dim=None, eps=0.0, row_mask=None
):
    dim = min(1, x.dim() - 1) if dim is None else dim
    log_p = x.double().movedim(dim, -1).clamp_min(eps).log()
    return _compute_weighted_loss(
        log_p, x, target, weight, ignore_index, reduction, 0.0, dim, row_mask
    )[0]


def entropy(x, *, dim=-1, temperature=1.0, softcap=None, row_mask=None):
    log_p = compute_logits(x, dim, temperature, softcap).log_softmax(-1)
    return -multiply_or_zero(log_p.exp(), log_p).sum(-1) * _find_valid_rows(x, dim, row_mask)


def log_prob(x, index, *, dim=-1, ignore_index=-100, return_entropy=False, support=None, **options):
    z = compute_logits(x, dim, **options)
    is_supported = torch.ones_like(z, dtype=torch.bool)
    if support is not None:
        classes = torch.arange(z.shape[-1], device=z.device)
        is_supported = (support.unsqueeze(-1) == classes).any(-2)
    has_class = is_supported.any(-1, keepdim=True)
    log_p = z.masked_fill(~is_supported & has_class, -math.inf).log_softmax(-1)
    log_p = log_p.masked_fill(~is_supported, -math.inf)
    has_class_dim = index.dim() == x.dim()
    flat = (
        index.movedim(dim, -1) if has_class_dim else index.reshape(*log_p.shape[:-1], -1)
    ).long()
    is_valid = flat != ignore_index
    log_probs = torch.where(is_valid, log_p.gather(-1, flat * is_valid), 0)
    log_probs = log_probs.movedim(-1, dim) if has_class_dim else log_probs.reshape(index.shape)
    row_entropy = -multiply_or_zero(log_p.exp(), log_p).sum(-1) * is_valid.any(-1)
    return (log_probs, row_entropy) if return_entropy else log_probs


def top_k_kl_div(log_q, log_p, *, reverse=False, row_mask=None, reduction="mean"):
    is_padding = log_p == -math.inf
    q, p = (x.double().masked_fill(is_padding, -math.inf).exp() for x in (log_q, log_p))
    q, p = (torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1) for x in (q, p))
    q, p = (p, q) if reverse else (q, p)
    log_q, log_p = (x.masked_fill(p == 0, 1).log() for x in (q, p))
    is_valid = _find_valid_rows(q, -1, row_mask)
    return _reduce((p * (log_p - log_q)).sum(-1) * is_valid, is_valid.sum(), reduction)


def _compute_kl(p, log_p, log_q):
    return (p * (torch.where(p == 0, 0, log_p) - torch.where(p == 0, 0, log_q))).sum(-1)


def softmax_kl_div(
    x,
    y,
    *,
    dim=-1,
    temperature=1.0,
    softcap=None,
    target_softcap=None,
    row_mask=None,
    reduction="mean",
    beta=0,
):
    log_q = compute_logits(x, dim, temperature, softcap).log_softmax(-1)
    log_p = compute_logits(y, dim, temperature, target_softcap).log_softmax(-1)
    q, p = log_q.exp(), log_p.exp()
    if beta == 0:
        losses = _compute_kl(p, log_p, log_q)
    elif beta == 1:
        losses = _compute_kl(q, log_q, log_p)
    else:
        log_m = (beta * p + (1 - beta) * q).clamp_min(1e-300).log()
        losses = beta * _compute_kl(p, log_p, log_m) + (1 - beta) * _compute_kl(q, log_q, log_m)
    valid_rows = _find_valid_rows(x, dim, row_mask)
    return _reduce(torch.where(valid_rows, losses, 0), valid_rows.sum(), reduction)


def softmax_js_div(x, y, *, beta=0.5, **options):
    return softmax_kl_div(x, y, beta=beta, **options)


def make_class_mask(x, *, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """By a stable sort, and one filter after another."""
    temperature = align_per_row(temperature, x, -1)
    values, order = x.detach().double().sort(dim=-1, descending=True, stable=True)
    rank = torch.arange(x.shape[-1], device=x.device).expand_as(values)
    weights = ((values - values[..., :1]) / torch.where(temperature == 0, 1, temperature)).exp()
    is_unmasked = (values > -math.inf) & ((temperature > 0) | (rank == 0))
    if top_k is not None:
        is_unmasked = is_unmasked & (
            (rank < align_per_row(top_k, x, -1)) | (align_per_row(top_k, x, -1) <= 0)
        )
    if top_p is not None:
        reached = (weights * is_unmasked).cumsum(-1)
        before, p = reached - weights * is_unmasked, align_per_row(top_p, x, -1)
        is_unmasked = is_unmasked & ((before < p * reached[..., -1:]) | (p >= 1) | (rank == 0))
    if min_p is not None:
        is_unmasked = is_unmasked & (weights >= align_per_row(min_p, x, -1))
    return torch.zeros_like(is_unmasked).scatter(-1, order, is_unmasked)


def cap_and_mask(x, *, softcap=None, bitmask=None):
    z = compute_logits(x, -1, softcap=softcap)
    if bitmask is None:
        return z
    bits = bitmask.unsqueeze(-1) >> torch.arange(32, device=x.device) & 1
    return torch.where(bits.flatten(-2)[..., : x.shape[-1]] == 1, z, -math.inf)


def filtered_softmax(x, *, temperature=1.0, softcap=None, bitmask=None, **filters):
    x = cap_and_mask(x, softcap=softcap, bitmask=bitmask)
    is_unmasked = make_class_mask(x, temperature=temperature, **filters)
    positive = torch.where(
        align_per_row(temperature, x, -1) == 0, 1, align_per_row(temperature, x, -1)
    )
    return softmax(x, temperature=positive, mask=is_unmasked)


def _apply_linear(x, weight, /, *, linear_bias=None, logit_scale=1.0, **options):
    """Return the logits, and the options that can change a result."""
    logits = torch.nn.functional.linear(x.double(), weight.double(), to_float64(linear_bias))
    ignored = "chunk_size", "logit_dtype", "skip_ignored_rows"
    return logits * logit_scale, {k: v for k, v in options.items() if k not in ignored}


def linear_cross_entropy(x, linear_weight, target, **options):
    z, options = _apply_linear(x, linear_weight, **options)
    return cross_entropy(z, target, dim=-1, **options)


def linear_log_prob(x, linear_weight, index, **options):
    z, options = _apply_linear(x, linear_weight, **options)
    return log_prob(z, index, **options)


def linear_js_div(
    x, weight, y, target_weight, *, target_linear_bias=None, target_logit_scale=1.0, **options
):
    z, options = _apply_linear(x, weight, **options)
    target, _ = _apply_linear(
        y, target_weight, linear_bias=target_linear_bias, logit_scale=target_logit_scale
    )
    return softmax_js_div(z, target.detach(), **options)


def linear_kl_div(*arguments, reverse=False, **options):
    return linear_js_div(*arguments, beta=int(reverse), **options)
