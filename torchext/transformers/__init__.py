"""The fused loss and the sampler, for Hugging Face transformers."""

from torchext.transformers._logits_processor import FilterLogitsProcessor, SampleLogitsProcessor
from torchext.transformers._patch import patch_causal_lm, unpatch_causal_lm

__all__ = ["FilterLogitsProcessor", "SampleLogitsProcessor", "patch_causal_lm", "unpatch_causal_lm"]
