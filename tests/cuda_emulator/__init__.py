"""Builds the CUDA kernels for the host, and sends calls on CPU tensors to them."""

import contextlib
import ctypes
import functools
import os
import re
from types import SimpleNamespace
from unittest import mock

import example  # noqa: F401  Defines the last operator.
import torch
from helpers.builds import build_emulator

from torchext._library import _make_direct_call
from torchext._operator import Operator

# Multiprocessors, bytes of shared memory for a block, and the largest cluster.
GPUS = {
    "H100": (132, 227 * 1024, 8),
    "H100 partition": (4, 227 * 1024, 2),
    "A100": (108, 163 * 1024, 1),
    "T4": (40, 64 * 1024, 1),
}


@functools.cache
def load_library():
    path = os.environ.get("TORCHEXT_EMULATOR_LIBRARY") or build_emulator()
    loaded = ctypes.CDLL(str(path))
    loaded.pop_launch_log.restype = ctypes.c_char_p
    return loaded


def pop_launch_log():
    """Return the launches since the last call, each with its kernel's type and configuration."""
    launches = []
    for line in load_library().pop_launch_log().decode().splitlines():
        name, words = re.sub(r"(torchext|c10|\(anonymous namespace\))::", "", line).split("\t")
        details = {key: int(value) for key, value in (word.split("=") for word in words.split())}
        launches.append(SimpleNamespace(name=name, kernel=name.partition("<")[0], **details))
    return launches


def select_gpu(name):
    load_library().set_device_info(*GPUS[name])


@functools.cache
def _find_direct_calls():
    """Return each operator that the emulator implements, with its replacement `direct_calls`."""
    library, direct_calls = load_library(), {}
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, name = name.partition("::")
        if namespace == "torchext":
            operator = Operator.instances[name]
            direct_calls[operator] = (
                operator.direct_calls[0] and _make_direct_call(library, name),
                None,
            )
    return direct_calls


@contextlib.contextmanager
def use_emulator():
    select_gpu("H100")
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
    with contextlib.ExitStack() as cleanup:
        redirects = cleanup.enter_context(torch.library._scoped_library("torchext", "IMPL"))
        for operator, direct_calls in _find_direct_calls().items():
            op = operator.op
            redirects.impl(op, functools.partial(op.redispatch, key), "CPU", allow_override=True)
            cleanup.enter_context(mock.patch.object(operator, "direct_calls", direct_calls))
        yield
