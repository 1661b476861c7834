"""The fused loss and the sampling filters, for Hugging Face transformers."""

from torchext.transformers._logits_processor import FilterLogitsProcessor
from torchext.transformers._patch import patch_causal_lm, unpatch_causal_lm

__all__ = ["FilterLogitsProcessor", "patch_causal_lm", "unpatch_causal_lm"]
