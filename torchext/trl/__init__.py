"""The fused head for TRL's trainers."""

from torchext.trl._patch import patch_trainers, unpatch_trainers

__all__ = ["patch_trainers", "unpatch_trainers"]
