"""Fused softmax, cross-entropy and sampling for PyTorch, on CPU and CUDA."""

from torchext import distributed as distributed
from torchext import distributions as distributions
from torchext import nn
from torchext._ops.cross_entropy import cross_entropy, softmax_with_cross_entropy
from torchext._ops.cross_entropy_from_probs import cross_entropy_from_probs
from torchext._ops.divergence import softmax_js_div, softmax_kl_div
from torchext._ops.linear_cross_entropy import linear_cross_entropy
from torchext._ops.linear_divergence import linear_js_div, linear_kl_div
from torchext._ops.linear_log_prob import linear_log_prob
from torchext._ops.log_prob import entropy, log_prob
from torchext._ops.multinomial import multinomial
from torchext._ops.penalties import apply_penalties
from torchext._ops.sample import filtered_softmax, sample
from torchext._ops.softmax import log_softmax, softmax, softmin
from torchext._ops.top_k_kl_div import top_k_kl_div
from torchext._ops.top_log_probs import top_log_probs
from torchext._ops.verify_draft_tokens import verify_draft_tokens
from torchext._row_statistics import RowStatistics

__version__ = "0.3.0"

__all__ = [
    "RowStatistics",
    "apply_penalties",
    "cross_entropy",
    "cross_entropy_from_probs",
    "entropy",
    "filtered_softmax",
    "linear_cross_entropy",
    "linear_js_div",
    "linear_kl_div",
    "linear_log_prob",
    "log_prob",
    "log_softmax",
    "multinomial",
    "nn",
    "sample",
    "softmax",
    "softmax_js_div",
    "softmax_kl_div",
    "softmax_with_cross_entropy",
    "softmin",
    "top_k_kl_div",
    "top_log_probs",
    "verify_draft_tokens",
]
