"""Generated shapes, strides, dtypes and options.

Hypothesis draws every choice, so a failure shrinks to a small shape with few options. Only the
tensors' elements come from a seed.
"""

import math

import torch
from hypothesis import strategies as st

from helpers.assertions import RELATIVE_TOLERANCE
from helpers.inputs import DTYPES, LAYOUTS, apply_layout

# Shrinking moves towards the first entry of each list.
LABEL_DTYPES = [torch.int64, torch.int32, torch.int16]
ROW_SIZES = [1, 2, 3, 5, 19]
CLASS_COUNTS = [2, 3, 4, 7, 21, 64, 100, 333]


class Case:
    """An input's shape and dtype, and methods that draw matching arguments."""

    def __init__(self, data, *, is_last_dim=False, dtypes=(torch.float32, *DTYPES)):
        self.draw = data.draw
        rank = self.choose_value("row rank", [0, 1, 1, 2, 2, 3])
        self.row_shape = self.draw(
            st.tuples(*[st.sampled_from(ROW_SIZES)] * rank), label="row shape"
        )
        largest_count = 2100 if math.prod(self.row_shape) < 30 else 9
        self.class_count = self.choose_value("class count", sorted([*CLASS_COUNTS, largest_count]))
        self.dim = rank if is_last_dim else self.choose_value("dim", range(rank, -1, -1))
        self.shape = self.get_shape(self.class_count)
        self.dtype = self.choose_value("dtype", dtypes)
        self.compute_dtype = torch.promote_types(self.dtype, torch.float32)
        # A few numbers can cancel, where a whole tensor's errors average out.
        self.tolerance = dict.fromkeys(["rtol", "atol"], 4 * RELATIVE_TOLERANCE[self.compute_dtype])
        torch.manual_seed(self.draw(st.integers(0, 2**32), label="seed"))

    def get_shape(self, class_count):
        return (*self.row_shape[: self.dim], class_count, *self.row_shape[self.dim :])

    def choose_value(self, label, values):
        return self.draw(st.sampled_from(values), label=label)

    def draw_flag(self, label):
        return self.draw(st.booleans(), label=label)

    def draw_layout(self, x):
        return apply_layout(x, self.choose_value("layout", LAYOUTS))

    def draw_broadcast_shape(self, shape):
        sizes = (st.sampled_from([size, size, size, 1]) for size in shape)
        return self.draw(st.tuples(*sizes), label="broadcast shape")

    def draw_options(self, **factories):
        return {name: make() for name, make in factories.items() if self.draw_flag(f"has {name}")}

    def draw_logits(self, is_neg_inf=None):
        x = 2 * torch.randn(self.shape, dtype=torch.float64) + self.choose_value("mean", [0, 0, 3])
        if is_neg_inf is not None:
            x = x.masked_fill(is_neg_inf, -math.inf)
        return self.draw_layout(x.to(self.dtype)).requires_grad_()

    def draw_neg_inf_mask(self):
        """Class 0 is never included, so that every row has a finite logit."""
        mask = torch.rand(self.shape) < self.choose_value("-inf fraction", [0, 0, 0.5])
        return mask.index_fill(self.dim, torch.tensor(0), False)

    def draw_per_row(self, make):
        shape = self.choose_value("per-row shape", [(), self.row_shape, self.get_shape(1)])
        return self.draw_layout(make(self.draw_broadcast_shape(shape)))

    def draw_temperature(self):
        if self.draw_flag("temperature is a tensor"):
            return self.draw_per_row(
                lambda shape: torch.rand(shape, dtype=self.compute_dtype) + 0.6
            ).requires_grad_()
        return self.choose_value("temperature", [1.0, 0.7, 3])

    def draw_lengths(self):
        return self.draw_per_row(lambda shape: torch.randint(self.class_count + 1, shape))

    def draw_mask_shape(self):
        if self.draw_flag("mask is a vector"):
            return (self.class_count,)
        is_last_dim = self.dim == len(self.row_shape)
        first_dim = self.choose_value("omitted dims", [0, 0, 1, 2]) if is_last_dim else 0
        return self.draw_broadcast_shape(self.shape[first_dim:])

    def draw_mask(self):
        shape = self.draw_mask_shape()
        dtype = self.choose_value("mask dtype", [torch.bool, torch.int8, torch.int64])
        return self.draw_layout((torch.rand(shape) < 0.6).to(dtype))

    def draw_row_mask(self):
        dtype = self.choose_value("row_mask dtype", [torch.bool, torch.int64])
        return self.draw_per_row(lambda shape: (torch.rand(shape) < 0.7).to(dtype))

    def draw_labels(self, shapes):
        shape = self.choose_value("label shape", shapes)
        is_ignored = torch.rand(shape) < self.choose_value("ignored fraction", [0, 0.3])
        labels = torch.randint(self.class_count, shape).masked_fill(is_ignored, -100)
        return self.draw_layout(labels.to(self.choose_value("label dtype", LABEL_DTYPES)))

    def draw_target(self):
        if self.draw_flag("labels are soft"):
            soft = torch.rand(self.shape) * (torch.rand(self.shape) < 0.8) / self.class_count
            dtype = self.choose_value("label dtype", [self.dtype, self.compute_dtype])
            return self.draw_layout(soft.to(dtype)).requires_grad_()
        return self.draw_labels([self.row_shape, self.get_shape(1)])

    def draw_class_weight(self):
        dtype = self.choose_value("weight dtype", DTYPES)
        return self.draw_layout((torch.rand(self.class_count) + 0.25).to(dtype))

    def draw_reduction(self):
        return self.choose_value("reduction", ["none", "sum"])

    def draw_loss_options(self):
        return self.draw_options(
            weight=self.draw_class_weight,
            reduction=self.draw_reduction,
            row_mask=self.draw_row_mask,
        )
