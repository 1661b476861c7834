"""Controls whether a call goes through PyTorch's dispatcher or directly to its kernel."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def use_default_device(device):
    """`torch.device` is a function mode, which would disable the direct calls that users get."""
    with (
        torch.device(device),
        mock.patch(
            "torchext._torch_compat._is_torch_function_mode_enabled",
            lambda: torch._C._len_torch_function_stack() > 1,
        ),
    ):
        yield


def force_dispatcher():
    return mock.patch("torchext._operator.is_dispatcher_observed", return_value=True)


def forbid_dispatcher():
    return mock.patch("torchext._operator.call_skipping_autograd", side_effect=AssertionError)
