"""Every operator on shapes at the boundaries between kernel schedules, on every backend."""

import pytest
import torch
from helpers.assertions import assert_distribution, assert_matches_reference
from helpers.inputs import DTYPES, LAYOUTS, make_logits
from helpers.op_checks import check_all_ops

import torchext

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]

# Around the vector widths, the CPU's tiles and blocks, and a GPU thread group's capacity.
SHAPES = [
    (1, 1),
    (67, 2),
    (35, 3),
    (130, 10),
    (19, 32),
    (19, 33),
    (17, 63),
    (5, 64),
    (70, 65),
    (17, 97),
    (18, 128),
    (131, 129),
    (9, 200),
    (9, 257),
    (5, 1024),
    (3, 1025),
    (3, 2049),
    (2, 2064),
    (5, 4099),
    (2, 8192),
    (2, 16384),
    (9, 16385),
    (1, 50257),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("row_count", "class_count"), SHAPES)
def test_contiguous(device, row_count, class_count, dtype):
    check_all_ops(row_count, class_count, dtype, "contiguous")


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize(
    ("row_count", "class_count"),
    [(67, 2), (35, 3), (130, 10), (70, 65), (33, 129), (5, 2049), (3, 16385)],
)
def test_strided(device, row_count, class_count, layout, dtype):
    check_all_ops(row_count, class_count, dtype, layout)


# The largest shape on one side of a threshold of csrc/cpu/tuning.h, and the dimension that crosses
# it. A permuted input's class stride is its row count.
CPU_THRESHOLDS = {
    "kMaxOuterClassCount": ((35, 64), 1, torch.bfloat16, "contiguous"),
    "kMaxOuterClassCount with 16-byte vectors": ((35, 32), 1, torch.float32, "contiguous"),
    "kMaxLightOuterClassCount": ((35, 40), 1, torch.float32, "contiguous"),
    "kInnerTileVectorCount for groups": ((7, 512), 1, torch.bfloat16, "contiguous"),
    "kInnerTileVectorCount for groups of 16-byte vectors": ((7, 256), 1, torch.float32, "sliced"),
    "kInnerTileVectorCount for a remainder": ((2, 2079), 1, torch.float32, "contiguous"),
    "kMaxComparedClassCount": ((70, 40), 1, torch.float32, "permuted"),
    "kMaxInnerClassStride": ((10, 300), 0, torch.float32, "permuted"),
    "kMaxInnerClassStride, halved": ((5, 300), 0, torch.float32, "permuted"),
    "kMaxCachedClassCount": ((35, 2048), 1, torch.float32, "permuted"),
    "kMaxBatchPrefetchClassCount": ((35, 256), 1, torch.float32, "permuted"),
    "kMaxTwoPassBatchBytes": ((3, 2048), 1, torch.float32, "contiguous"),
    "kMinParallelCost": ((15, 1024), 0, torch.float32, "contiguous"),
    "kMinSplitCost": ((1, 32762), 1, torch.float32, "contiguous"),
    "kMaxExpCacheClassCount": ((1, 2**20), 1, torch.bfloat16, "contiguous"),
}


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("threshold", CPU_THRESHOLDS)
def test_each_side_of_cpu_threshold(device, threshold, excess):
    shape, dim, dtype, layout = CPU_THRESHOLDS[threshold]
    check_all_ops(*(size + excess * (d == dim) for d, size in enumerate(shape)), dtype, layout)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("class_count", [13, 41, 65, 256, 509])
def test_row_does_not_depend_on_the_rows_that_share_its_vector(device, class_count, dtype):
    x = make_logits(11, class_count, dtype=dtype).detach()
    labels, temperature = torch.randint(class_count, (11,)), torch.rand(11) + 0.5
    lengths, grad_output = torch.randint(1, class_count, (11,)), torch.randn_like(x)
    x[1], labels[1], x[6, 0] = torch.nan, -100, torch.inf

    def compute_results(rows):
        logits, options = x[rows].requires_grad_(), {"temperature": temperature[rows]}
        probs = torchext.softmax(logits, lengths=lengths[rows], **options)
        losses, statistics = torchext.cross_entropy(
            logits, labels[rows], reduction="none", return_statistics=True, **options
        )
        grads = torch.autograd.grad(probs, logits, grad_output[rows])
        grads += torch.autograd.grad(losses.sum(), logits)
        return probs.view(torch.int16), losses, *statistics, *grads

    rows_alone = [compute_results(slice(row, row + 1)) for row in range(11)]
    expected = [torch.cat(results) for results in zip(*rows_alone, strict=True)]
    for rows in slice(None), slice(1, None), slice(2, None):
        torch.testing.assert_close(
            compute_results(rows), [y[rows] for y in expected], rtol=0, atol=0, equal_nan=True
        )


# kMaxShortCdfClassCount, kMinGuidedSampleCount and kMaxCdfClassesPerSample.
@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("class_count", "sample_count"), [(48, 1), (49, 1), (48, 7), (48, 8), (64, 2), (65, 2)]
)
def test_each_side_of_cpu_sampler_threshold(device, class_count, sample_count):
    logits = torch.randn(class_count)
    probs = logits.softmax(-1)
    for samples in (
        torchext.sample(logits.expand(20_000, -1), sample_count),
        torchext.multinomial(probs.expand(20_000, -1), sample_count, replacement=True),
    ):
        assert_distribution(samples.flatten(), probs)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("offset", range(8))
def test_no_out_of_bounds_write_at_any_alignment(device, dtype, offset):
    buffer = torch.randn(3 * 301 + 16).to(dtype)
    before, span = buffer.clone(), slice(offset, offset + 3 * 301)
    x, labels = buffer[span].view(3, 301).detach().requires_grad_(), torch.tensor([0, 300, 7])
    assert_matches_reference("cross_entropy", x, labels)
    (expected,) = torch.autograd.grad(torchext.cross_entropy(x, labels), x)
    torchext.cross_entropy(x, labels, inplace_backward=True).backward()
    before[span] = expected.flatten()
    assert torch.equal(buffer, before)


# Around kMinInnerRowCount, with several batches along the next dimension.
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("inner_row_count", [2, 13, 14])
@pytest.mark.parametrize("dim", [2, 3])
def test_few_rows_along_the_innermost_dimension(device, dim, inner_row_count):
    sizes = (7, inner_row_count + 1) if dim == 2 else (inner_row_count + 1, 7)
    x = make_logits(3, 151, *sizes).detach()[:, 1:].narrow(5 - dim, 1, inner_row_count)
    labels = torch.randint(7, x.select(dim, 0).shape)
    temperature = (torch.rand(labels.shape) + 0.5).requires_grad_()
    assert_matches_reference("softmax", x.requires_grad_(), dim, temperature=temperature)
    assert_matches_reference("cross_entropy", x, labels, dim=dim, temperature=temperature)
    labels[2, 140, 1] = 7
    with pytest.raises(IndexError, match=r"2, 140, 1"):
        torchext.cross_entropy(x, labels, dim=dim)


def test_more_row_dimensions_than_a_kernel_indexes(device):
    x = make_logits(2, 3, 2, 3, 2, 3, 5, layout="sliced")
    assert_matches_reference("softmax", x, 6, temperature=torch.rand(2, 1, 2, 1, 2, 1) + 0.5)
    assert_matches_reference("cross_entropy", x, torch.randint(5, x.shape[:-1]), dim=-1)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0), (2, 0, 3), (0,), ()])
def test_empty_and_scalar(device, shape):
    x = torch.zeros(shape, requires_grad=True)
    for function in torchext.softmax, torchext.log_softmax:
        y = function(x, -1)
        assert torch.equal(y, getattr(torch, function.__name__)(x, -1))
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.zeros(shape))
    loss = torchext.cross_entropy(x, torch.zeros(shape), dim=-1)
    assert loss.item() == 0
    assert torch.equal(torch.autograd.grad(loss, x)[0], torch.zeros(shape))
