"""Comparisons with the reference, literal values and distributions."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torchext
from helpers import reference

# Relative L2 error: the promise for float32, and one rounding for the 16-bit types.
RELATIVE_TOLERANCE = {
    torch.float64: 1e-13,
    torch.float32: 1e-6,
    torch.float16: 2**-11,
    torch.bfloat16: 2**-8,
}
# Multiples of that error for one slice. A column's error can be that of one large probability.
ROW_ERROR_FACTOR, COLUMN_ERROR_FACTOR = 3, 8


def assert_close(actual, expected, rtol=None, *, atol=0.0):
    """`atol` is an absolute error for each entry, for results that are differences near 0."""
    assert actual.shape == expected.shape
    rtol = RELATIVE_TOLERANCE[actual.dtype] if rtol is None else rtol
    # float16 has low precision below 2**-14.
    atol = max(atol, 2**-25 if actual.dtype == torch.float16 else 0)
    actual, expected = actual.detach().double(), expected.detach().double()
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    distance = torch.linalg.vector_norm(actual[finite] - expected[finite]).item()
    size = torch.linalg.vector_norm(expected[finite]).item()
    assert distance <= rtol * size + atol * math.sqrt(actual.numel()), f"{distance=}, {size=}"
    # One norm over many rows hides a wrong row, and over many classes a wrong tail.
    difference, expected = (
        torch.atleast_2d(x.where(finite, 0)) for x in (actual - expected, expected)
    )
    for dim in range(expected.dim()):
        factor = ROW_ERROR_FACTOR if dim == expected.dim() - 1 else COLUMN_ERROR_FACTOR
        assert_slices_close(difference, expected, dim, factor * rtol, factor * atol)


def assert_slices_close(difference, expected, dim, rtol, atol):
    """Bound the L2 error of each slice along `dim`.

    A slice can cancel to nearly 0, so `rtol` applies to its norm plus the root mean square norm.
    """
    distances, norms = (torch.linalg.vector_norm(x, dim=dim) for x in (difference, expected))
    bounds = rtol * (norms + norms.square().mean().sqrt()) + atol * math.sqrt(expected.shape[dim])
    is_wrong = distances > bounds
    assert not is_wrong.any(), (
        f"distance={distances[is_wrong][0]} exceeds {bounds[is_wrong][0]} in the slice along "
        f"{dim=} at index {is_wrong.nonzero()[0].tolist()}"
    )


def assert_values_equal(actual, expected, rtol=1e-6):
    """Compare with literal values."""
    expected = torch.tensor(expected, dtype=torch.float64, device=actual.device)
    torch.testing.assert_close(
        actual.detach().double(), expected, rtol=rtol, atol=0, equal_nan=True
    )


def assert_matches_reference(name, *arguments, rtol=None, atol=0.0, **options):
    """Check torchext.<name> against the reference: outputs, and gradients of a random VJP."""

    def is_leaf(x):
        return isinstance(x, torch.Tensor) and x.requires_grad

    leaves = list(filter(is_leaf, tree_leaves((arguments, options))))
    float64_arguments, float64_options = tree_map(
        lambda x: x.detach().double().requires_grad_() if is_leaf(x) else x, (arguments, options)
    )
    float64_leaves = list(filter(is_leaf, tree_leaves((float64_arguments, float64_options))))
    results = tree_leaves(getattr(torchext, name)(*arguments, **options))
    expected = tree_leaves(getattr(reference, name)(*float64_arguments, **float64_options))
    for result, expected_value in zip(results, expected, strict=True):
        if not result.is_floating_point():
            torch.testing.assert_close(result, expected_value)
            continue
        assert_close(
            result, expected_value, rtol and max(rtol, RELATIVE_TOLERANCE[result.dtype]), atol=atol
        )
    if not leaves:
        return results
    assert [x.requires_grad for x in results] == [x.requires_grad for x in expected]
    outputs, expected = ([x for x in xs if x.requires_grad] for xs in (results, expected))
    grad_output = [torch.randn_like(x) for x in outputs]
    gradients = torch.autograd.grad(outputs, leaves, grad_output)
    expected_gradients = torch.autograd.grad(
        expected, float64_leaves, [g.double() for g in grad_output]
    )
    for gradient, expected_value in zip(gradients, expected_gradients, strict=True):
        assert_close(
            gradient,
            expected_value,
            rtol and max(rtol, RELATIVE_TOLERANCE[gradient.dtype]),
            atol=atol,
        )
    return results


def assert_distribution(samples, probabilities):
    """A chi-square test that fails for a correct sampler about once in a million seeds.

    Classes are pooled from the least likely up, so that the tail has bins of its own.
    """
    probabilities = probabilities.detach().double().cpu().flatten()
    counts = torch.bincount(samples.flatten().long().cpu(), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected, order = (probabilities / probabilities.sum() * counts.sum()).sort(stable=True)
    pools = (expected.cumsum(0) / 20).ceil().clamp_min(1).unique(return_inverse=True)[1]
    pooled = [torch.bincount(pools, weights=x) for x in (counts[order], expected)]
    is_usable = pooled[1] > 3
    observed, expected = (x[is_usable] for x in pooled)
    statistic = ((observed - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(statistic.new_tensor(len(expected) / 2), statistic / 2) > 1e-6
