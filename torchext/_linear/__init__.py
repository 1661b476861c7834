"""What the `linear_*` operators share: a linear layer whose logits exist one chunk at a time."""
