"""The `jax.jit` baseline on CPU, which is timed if JAX is installed."""

import functools
import importlib.util
import math
import os
from typing import Any

import torch
from timing import Call
from torch import Tensor
from workloads import Function

type Array = Any


@functools.cache
def _load_functions(thread_count: int) -> dict[str, Function]:
    """Return JAX's expression for each workload that has one, with the workload's arguments."""
    # XLA reads the size of its thread pool once, when it starts.
    os.environ["PJRT_NPROC"] = str(thread_count)
    import jax
    import jax.numpy as jnp
    from jax.nn import log_softmax, logsumexp, softmax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    # A call would otherwise include a switch to another thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    def gather_labels(x: Array, dim: int, labels: Array) -> Array:
        return jnp.take_along_axis(x, jnp.expand_dims(labels, dim), dim).squeeze(dim)

    def compute_losses(x: Array, dim: int, labels: Array) -> Array:
        return logsumexp(x, dim) - gather_labels(x, dim, labels)

    def compute_loss(x: Array, dim: int, labels: Array) -> Array:
        return compute_losses(x, dim, labels).mean()

    def compute_weighted_loss(x: Array, dim: int, labels: Array, row_weight: Array) -> Array:
        total = (compute_losses(x, dim, labels) * row_weight).sum()
        return total / row_weight.sum(dtype=x.dtype)

    def compute_soft_loss(x: Array, dim: int, target: Array) -> Array:
        return -(target * log_softmax(x, dim)).sum(dim).mean()

    def compute_entropy(x: Array, dim: int) -> Array:
        log_p = log_softmax(x, dim)
        return -(jnp.exp(log_p) * log_p).sum(dim)

    def compute_kl_div(log_q: Array, log_p: Array, dim: int) -> Array:
        return (jnp.exp(log_p) * (log_p - log_q)).sum(dim).mean()

    def compute_js_div(x: Array, dim: int, y: Array) -> Array:
        log_q, log_p = log_softmax(x, dim), log_softmax(y, dim)
        log_m = jnp.logaddexp(log_q, log_p) - math.log(2)
        return (compute_kl_div(log_m, log_p, dim) + compute_kl_div(log_m, log_q, dim)) / 2

    def compute_log_prob(x: Array, dim: int, index: Array) -> Array:
        return jnp.take_along_axis(x, index, dim) - logsumexp(x, dim, keepdims=True)

    return {
        "softmax": lambda x, d: softmax(x / 0.7, d),
        "softmax T=1": softmax,
        "log_softmax": lambda x, d: log_softmax(x / 0.7, d),
        "softmin": lambda x, d: softmax(x / -0.7, d),
        "softmax mask": lambda x, d, mask: softmax(x / 8, d, where=mask),
        "softmax lengths": lambda x, d, n: softmax(x, d, where=jnp.arange(x.shape[-1]) < n),
        "softmax softcap bias": lambda x, d, bias: softmax(30 * jnp.tanh(x / 30) / 0.7 + bias, d),
        "softmax row T": lambda x, d, t: softmax(x / t, d).astype(x.dtype),
        "cross_entropy": compute_loss,
        "cross_entropy soft": compute_soft_loss,
        "cross_entropy soft gradient": compute_soft_loss,
        "cross_entropy smoothing": lambda x, d, y: (
            logsumexp(x, d) - 0.9 * gather_labels(x, d, y) - 0.1 * x.mean(d)
        ).mean(),
        "cross_entropy softcap": lambda x, d, y: compute_loss(30 * jnp.tanh(x / 30), d, y),
        "cross_entropy z_loss": lambda x, d, y: (
            compute_loss(x, d, y) + 1e-4 * jnp.square(logsumexp(x, d)).mean()
        ),
        "cross_entropy weight": lambda x, d, y, weight: compute_weighted_loss(x, d, y, weight[y]),
        "cross_entropy row_mask": compute_weighted_loss,
        "cross_entropy row T": lambda x, d, y, t: compute_loss(x / t, d, y),
        "softmax_with_cross_entropy": lambda x, d, y: (compute_loss(x, d, y), softmax(x, d)),
        "entropy": compute_entropy,
        "log_prob": compute_log_prob,
        "log_prob entropy": lambda x, d, y: (-compute_losses(x, d, y), compute_entropy(x, d)),
        "softmax_kl_div": lambda x, d, y: compute_kl_div(log_softmax(x, d), log_softmax(y, d), d),
        "softmax_js_div": compute_js_div,
    }


def _copy_to_jax(x: Tensor) -> Array:
    """JAX has no strides, so the copy is contiguous."""
    import jax.numpy as jnp

    return jnp.from_dlpack(x.detach().clone(memory_format=torch.contiguous_format))


def _make_step(function: Function, arguments: tuple[Any, ...], backward: bool) -> Call:
    import jax

    x, dim, *others = arguments
    arrays = [_copy_to_jax(tensor) for tensor in (x, *others)]
    leaf_indices = [i for i, tensor in enumerate((x, *others)) if tensor.requires_grad]

    def run_forward(arrays: list[Array]) -> Any:
        return function(arrays[0], dim, *arrays[1:])

    def run_with_backward(arrays: list[Array], grad_output: Any) -> Any:
        results, compute_gradients = jax.vjp(
            lambda leaves: run_forward([leaves.get(i, y) for i, y in enumerate(arrays)]),
            {i: arrays[i] for i in leaf_indices},
        )
        # XLA would omit results that are not returned.
        return results, compute_gradients(grad_output)

    if not backward:
        forward = jax.jit(run_forward)
        return lambda: jax.block_until_ready(forward(arrays))
    grad_output = jax.tree.map(
        lambda y: _copy_to_jax(torch.rand(y.shape, dtype=getattr(torch, y.dtype.name))),
        jax.eval_shape(run_forward, arrays),
    )
    step = jax.jit(run_with_backward)
    return lambda: jax.block_until_ready(step(arrays, grad_output))


def make_steps(
    workload: str, arguments: tuple[Any, ...], backward: bool, thread_count: int
) -> dict[str, Call]:
    """Return JAX's step, if it has one for `workload` and as many threads as PyTorch has now."""
    if not importlib.util.find_spec("jax") or thread_count != torch.get_num_threads():
        return {}
    function = _load_functions(thread_count).get(workload)
    return {"jax": _make_step(function, arguments, backward)} if function else {}
