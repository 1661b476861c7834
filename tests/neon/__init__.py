"""Sends calls on CPU tensors to the AArch64 kernels, which server.cpp runs under qemu-user."""

import contextlib
import ctypes
import functools
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers.builds import build_neon_server

import torchext  # noqa: F401  Defines the operators.

WORD, OPTIONAL, LIST, TENSOR = range(4)  # ValueKind in server.cpp.
LIBTORCH = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
DTYPE_CODES = {
    dtype: get_code()
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype)
    and (get_code := getattr(LIBTORCH, f"aoti_torch_dtype_{name}", None))
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def encode_words(*words):
    return struct.pack(f"<{len(words)}q", *words)


def encode_list(words):
    return encode_words(len(words), *words)


def encode_bytes(data):
    return encode_words(len(data)) + data


def view_storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def encode_value(value, schema_type):
    if value is None:
        return encode_words(WORD, 0)
    if isinstance(schema_type, torch.OptionalType):
        return encode_words(OPTIONAL) + encode_value(value, schema_type.getElementType())
    if isinstance(schema_type, torch.ListType):
        return encode_words(LIST) + encode_list(value)
    if isinstance(schema_type, torch.FloatType):
        return encode_words(WORD) + struct.pack("<d", value)
    if isinstance(schema_type, torch.TensorType):
        return (
            encode_words(TENSOR)
            + encode_bytes(view_storage(value).tobytes())
            + encode_words(DTYPE_CODES[value.dtype])
            + encode_list(value.shape)
            + encode_list(value.stride())
            + encode_words(value.storage_offset())
        )
    return encode_words(WORD, DTYPE_CODES.get(value, value))


class Server:
    def __init__(self):
        command = ["qemu-aarch64", build_neon_server()]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def read_word(self):
        return struct.unpack("<q", self.process.stdout.read(8))[0]

    def read_list(self):
        return [self.read_word() for _ in range(self.read_word())]

    def read_bytes(self):
        return self.process.stdout.read(self.read_word())

    def read_output(self):
        if not self.read_word():
            return None
        data, dtype = self.read_bytes(), DTYPES[self.read_word()]
        output = torch.empty_strided(self.read_list(), self.read_list(), dtype=dtype)
        memoryview(view_storage(output))[:] = data
        return output

    def call(self, op, *arguments):
        schema = op._schema
        typed_arguments = list(zip(arguments, schema.arguments, strict=True))
        self.process.stdin.write(
            encode_bytes(schema.name.removeprefix("torchext::").encode())
            + encode_words(torch.get_num_threads())
            + encode_list([isinstance(x.type, torch.OptionalType) for x in schema.returns])
            + encode_words(len(arguments))
            + b"".join(encode_value(value, parameter.type) for value, parameter in typed_arguments)
        )
        self.process.stdin.flush()
        if message := self.read_bytes():
            raise RuntimeError(message.decode())
        for value, parameter in typed_arguments:
            data = self.read_bytes() if isinstance(value, torch.Tensor) else None
            if data and parameter.is_write:
                memoryview(view_storage(value))[:] = data
        outputs = tuple(self.read_output() for _ in schema.returns)
        return outputs[0] if len(outputs) == 1 else outputs or None


get_server = functools.cache(Server)


@contextlib.contextmanager
def use_neon(max_element_count):
    def call(op, *arguments):
        if any(x.numel() > max_element_count for x in arguments if isinstance(x, torch.Tensor)):
            pytest.skip(f"a tensor has more than {max_element_count} elements")
        return get_server().call(op, *arguments)

    with (
        torch.library._scoped_library("torchext", "IMPL") as redirects,
        # A call that bypassed the dispatcher would run the host's kernel.
        mock.patch("torchext._operator.is_dispatcher_observed", lambda: True),
    ):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
            if name.startswith("torchext::"):
                op = getattr(torch.ops.torchext, name.removeprefix("torchext::")).default
                redirects.impl(op, functools.partial(call, op), "CPU", allow_override=True)
        yield
