"""The CUDA kernels on each side of the thresholds in csrc/cuda/tuning.h."""

import contextlib

import cuda_emulator
import pytest
import torch
from helpers import reference
from helpers.assertions import assert_close, assert_distribution, assert_matches_reference
from helpers.inputs import DTYPES, make_logits
from helpers.op_checks import check_all_ops
from helpers.subprocesses import run_python
from tuning import override_tuning

import torchext

BF16 = torch.bfloat16
on_emulator = pytest.mark.backends("emulator")
on_gpu = pytest.mark.backends("emulator", "cuda")


@pytest.fixture
def tune(backend):
    """Return a context manager that changes the backend's thresholds."""
    library = cuda_emulator.load_library() if backend == "emulator" else None
    return lambda **values: override_tuning(library, **values)


def record_launches(call):
    cuda_emulator.pop_launch_log()
    call()
    return cuda_emulator.pop_launch_log()


def make_pixels(class_count, width):
    return torch.randn(2, class_count, 16, width)


# The input, then the softmax kernel's type and some of its configuration.
KERNEL_CASES = {
    "part of a warp": (
        lambda: torch.randn(3, 128),
        "Contiguous",
        "float, false",
        {"group_size": 4},
    ),
    "warp": (lambda: torch.randn(3, 4096).half(), "Contiguous", "Half, false", {"group_size": 32}),
    "block": (lambda: torch.randn(3, 4099), "Contiguous", "float, false", {"cluster_size": 1}),
    "cluster": (lambda: torch.randn(2, 128256), "Contiguous", "float, false", {"cluster_size": 8}),
    "sliced": (
        lambda: torch.randn(3, 304, dtype=BF16)[:, :301],
        "Contiguous",
        "Any16Bit, true",
        {"has_shifted_output": 1},
    ),
    "few classes": (lambda: torch.randn(300, 10), "Batch", "float, false", {"is_dense": 1}),
    "pixels": (lambda: make_pixels(21, 16), "Batch", "float, false", {"is_dense": 0}),
    "unaligned pixels": (lambda: make_pixels(21, 16)[..., 1:], "Strided", "float", {}),
    "float64": (lambda: torch.randn(3, 300).double(), "Strided", "double", {"is_interleaved": 0}),
    "transposed": (lambda: torch.randn(999, 9).T, "Strided", "float", {"is_interleaved": 1}),
}


@on_emulator
@pytest.mark.parametrize("case", KERNEL_CASES)
def test_layout_selects_kernel(device, case):
    make_input, kernel, variant, details = KERNEL_CASES[case]
    (launch,) = record_launches(lambda: torchext.softmax(make_input(), 1))
    assert launch.name == f"{kernel}Kernel<Softmax<false>, {variant}>"
    assert vars(launch).items() >= details.items()


@on_emulator
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("class_count", [10, 1001])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, labels: torchext.log_softmax(x, temperature=torch.full([len(x)], 0.7)),
        lambda x, labels: torchext.cross_entropy(x, labels, z_loss=1e-4, temperature=0.7),
        lambda x, labels: torchext.log_prob(x, labels, return_entropy=True)[1],
        lambda x, labels: torchext.softmax_kl_div(x, x.detach().flip(0)),
        lambda x, labels: torchext.softmax_js_div(x, x.detach().flip(0)),
    ],
    ids=["log_softmax", "cross_entropy", "log_prob", "kl", "js"],
)
def test_common_call_is_one_typed_launch_for_each_pass(device, call, class_count, dtype):
    x, labels = make_logits(256, class_count, dtype=dtype), torch.randint(class_count, (256,))

    def run_both_passes():
        output = call(x, labels)
        output.backward(torch.ones_like(output))

    launches = record_launches(run_both_passes)
    assert [launch.name.endswith(", false>") for launch in launches] == [True, True]


@on_emulator
def test_ignored_rows_are_not_read(device):
    x, labels = make_logits(8, 4096), torch.tensor([-100, 1, -100, -100, 5, -100, -100, -100])
    launches = record_launches(lambda: torchext.cross_entropy(x, labels).backward())
    assert [launch.copied_bytes for launch in launches] == [2 * x[0].nbytes] * 2


@on_emulator
@pytest.mark.parametrize("class_count", [128, 4096, 128256])
def test_softmax_reads_a_row_once(device, class_count):
    x = torch.randn(2, class_count, dtype=BF16)
    (launch,) = record_launches(lambda: torchext.softmax(x))
    assert launch.copied_bytes == x.nbytes


@on_emulator
def test_linear_loss_reads_its_logits_once(device):
    hidden, weight = make_logits(8, 16), make_logits(4096, 16)
    labels = torch.randint(4096, (8,))
    launches = record_launches(lambda: torchext.linear_cross_entropy(hidden, weight, labels))
    assert sum(launch.copied_bytes for launch in launches) == 8 * 4096 * 4


@on_emulator
@pytest.mark.parametrize("function", ["softmax", "cross_entropy", "log_prob"])
def test_one_block_barrier_for_each_reduction(device, function):
    x, labels = make_logits(1, 8192, dtype=BF16), torch.tensor([7])
    arguments = [x] if function == "softmax" else [x, labels]
    launches = record_launches(lambda: getattr(torchext, function)(*arguments).sum().backward())
    # Only the softmax has a reduction in its backward pass.
    assert [launch.block_barrier_count for launch in launches] == [1, function == "softmax"]


@on_emulator
@pytest.mark.parametrize("gpu", ["H100 partition", "A100", "T4"])
@pytest.mark.parametrize(("row_count", "class_count"), [(70, 101), (2, 70001)])
def test_smaller_gpus(device, gpu, row_count, class_count):
    cuda_emulator.select_gpu(gpu)
    check_all_ops(row_count, class_count, torch.float32, "contiguous")
    x = make_logits(row_count, class_count)
    assert_matches_reference("filtered_softmax", x, top_k=50, top_p=0.9)


@on_gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
@pytest.mark.parametrize(
    "thresholds",
    [
        {"max_cached_bytes": 0, "max_cluster_size": 2, "cached_bytes_per_thread": 1024},
        {"cached_block_size": 32, "reduce_block_size": 32, "map_block_size": 32},
        {"max_contiguous_class_count": 0, "classes_per_thread_in_split": 8},
    ],
    ids=["refilled ring", "small blocks", "general kernel"],
)
def test_other_thresholds(device, tune, thresholds, layout, dtype):
    with tune(**thresholds):
        check_all_ops(3, 20011, dtype, layout)


@on_gpu
@pytest.mark.parametrize("shape", [(2, 3, 16, 16), (3, 21, 8, 24), (1, 150, 8, 5), (2, 5, 9, 9)])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.memory_safety
def test_classes_along_an_outer_dimension(device, shape, dtype):
    x, other = (make_logits(*shape, dtype=dtype) for _ in range(2))
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    assert_matches_reference("softmax", x, 1, rtol=2**-6 if dtype == BF16 else None)
    assert_matches_reference("cross_entropy", x, labels)
    assert_matches_reference("cross_entropy", x, labels, torch.rand(shape[1]), label_smoothing=0.1)
    assert_matches_reference("softmax_kl_div", x, other, dim=1)


@on_gpu
@pytest.mark.parametrize("class_count", [10, 1000, 1001])
@pytest.mark.memory_safety
def test_mixed_dtypes(device, class_count):
    x = make_logits(5, class_count, dtype=BF16)
    assert_close(torchext.softmax(x, -1, torch.float32), x.double().softmax(-1))
    assert_matches_reference("cross_entropy", x, torch.rand(5, class_count, requires_grad=True))
    assert_matches_reference("softmax_kl_div", x, make_logits(5, class_count, dtype=torch.float16))


@on_gpu
@pytest.mark.parametrize("row_count", [1, 33, 256, 1024, 1025])
@pytest.mark.parametrize("class_count", [10, 128])
@pytest.mark.memory_safety
def test_fused_mean(device, row_count, class_count):
    x, labels = make_logits(row_count, class_count), torch.randint(class_count, (row_count,))
    labels[1::3] = -100
    for _ in range(2):  # The second call probably gets the first one's counter.
        assert_matches_reference("cross_entropy", x, labels, torch.rand(class_count), z_loss=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("row_count", "class_count"), [(300, 10), (70, 99), (40, 1001), (5, 8192), (3, 50257)]
)
def test_row_bits_do_not_depend_on_the_batch(device, row_count, class_count, dtype):
    x, other = (make_logits(row_count, class_count, dtype=dtype).detach() for _ in range(2))
    labels, grad_output = torch.randint(class_count, (row_count,)), torch.randn_like(x)

    def run_all_ops(rows):
        logits = x[rows].requires_grad_()
        outputs = [
            torchext.softmax(logits, temperature=0.7),
            torchext.cross_entropy(logits, labels[rows], reduction="none"),
            *torchext.log_prob(logits, labels[rows], return_entropy=True),
            torchext.softmax_js_div(logits, other[rows], reduction="none"),
        ]
        grad_outputs = [grad_output[rows], *(torch.ones_like(y) for y in outputs[1:])]
        return outputs + [
            torch.autograd.grad(y, logits, g, retain_graph=True)[0]
            for y, g in zip(outputs[1:], grad_outputs[1:], strict=True)
        ]

    in_batch = run_all_ops(slice(None))
    for rows in slice(0, 1), slice(1, 3), slice(row_count - 1, None):
        for actual, expected in zip(run_all_ops(rows), in_batch, strict=True):
            assert torch.equal(actual, expected[rows])


def test_sliced_batch_with_class_weights_of_another_dtype(device):
    x, labels = (3 * torch.randn(2, 33, 1024)).to(BF16)[:, :-1], torch.randint(1024, (2, 32))
    options = {"weight": torch.rand(1024), "dim": -1, "reduction": "none"}
    expected = torchext.cross_entropy(x, labels, **options)[:1]
    assert torch.equal(torchext.cross_entropy(x[:1], labels[:1], **options), expected)


@pytest.mark.backends("cuda")
@pytest.mark.slow
def test_first_call_inside_a_graph_capture(device):
    result = run_python("""
x, graph = torch.randn(4, 128256, device="cuda"), torch.cuda.CUDAGraph()
labels = x.argmax(1)
with torch.cuda.graph(graph):
    probabilities, loss = torchext.softmax(x), torchext.cross_entropy(x, labels)
for _ in range(3):
    x.normal_()
    graph.replay()
    torch.testing.assert_close(probabilities, x.softmax(1))
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(x, labels))
""")
    assert result.returncode == 0, result.stderr


@contextlib.contextmanager
def use_green_context_stream(multiprocessor_count):
    """Its multiprocessors need not belong to one cluster."""
    from cuda.bindings import driver

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, function
        return results[0] if results else None

    device = call(driver.cuDeviceGet, torch.cuda.current_device())
    resource_type = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    resource = call(driver.cuDeviceGetDevResource, device, resource_type)
    flags = driver.CUdevSmResourceSplit_flags.CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING
    groups = call(driver.cuDevSmResourceSplitByCount, 1, resource, flags, multiprocessor_count)
    description = call(driver.cuDevResourceGenerateDesc, groups, 1)
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = call(driver.cuGreenCtxCreate, description, device, flags)
    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    stream = call(driver.cuGreenCtxStreamCreate, context, flags, 0)
    torch.cuda.synchronize()
    # The context is never destroyed, because the caching allocator keeps the stream's blocks.
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        yield
        torch.cuda.current_stream().synchronize()


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("multiprocessor_count", [4, 16])
def test_green_context_with_smaller_clusters(device, multiprocessor_count):
    x = torch.randn(3, 128256)
    expected = torchext.softmax(x), x.argmax(-1)  # This caches the whole device's limits.
    with use_green_context_stream(multiprocessor_count):
        actual = torchext.softmax(x), torchext.sample(x, top_k=1)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("class_count", [1000, 50257])
def test_sampled_log_prob_has_the_bits_of_log_prob(device, class_count):
    x = (3 * torch.randn(3, class_count)).to(BF16)
    samples, log_probs = torchext.sample(
        x[1:], temperature=0.7, top_k=50, return_log_prob=True, log_prob_of="tempered"
    )
    indices = torch.cat([samples[:1], samples])
    assert torch.equal(log_probs, torchext.log_prob(x, indices, temperature=0.7)[1:])


@on_gpu
def test_multinomial_with_many_short_rows(device):
    weights = torch.rand(40)
    assert_distribution(torchext.multinomial(weights.expand(2049, -1), 4, True), weights)


@on_emulator
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("class_count", [1000, 128256])
def test_samplers_take_one_launch(device, class_count, dtype):
    x = torch.rand(2, class_count, dtype=dtype)
    for call in (
        lambda: torchext.sample(x, top_k=50, top_p=0.9),
        lambda: torchext.multinomial(x, 3, return_log_prob=True),
    ):
        assert len(record_launches(call)) == 1


@on_gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_seeded_samples_do_not_depend_on_alignment(device, tune, dtype):
    x = (3 * torch.randn(40001)).to(dtype)
    options = {"top_p": 0.99, "seed": torch.tensor(5), "offset": 7}
    expected = torchext.sample(x, 2000, **options)
    for offset in 1, 2, 7:
        shifted = x.new_empty(len(x) + offset)[offset:].copy_(x)
        assert torch.equal(torchext.sample(shifted, 2000, **options), expected)
    strided = x.new_empty(len(x), 2)[:, 1].copy_(x)
    with tune(sampler_classes_per_thread=12):
        assert torch.equal(torchext.sample(strided, 2000, **options), expected)


@on_gpu
def test_bitmask_and_residual_in_a_cluster(device):
    """Only the last class is allowed, or has a residual."""
    x, draft_probs = torch.zeros(1, 2, 40001), torch.ones(1, 1, 40001)
    bitmask = torch.zeros(1251, dtype=torch.int32)
    bitmask[-1], draft_probs[..., -1] = 1, 0
    assert torchext.sample(x, softcap=5.0, bitmask=bitmask).tolist() == [[40000, 40000]]
    tokens, _ = torchext.verify_draft_tokens(x, torch.tensor([[7]]), draft_probs, seed=0, offset=0)
    assert tokens.tolist() == [[40000, -1]]


VALUE_DISTRIBUTIONS = {
    "normal": lambda count: 3 * torch.randn(count),
    "narrow": lambda count: 5 + 1e-4 * torch.randn(count),
    "few values": lambda count: torch.randint(3, (count,)).float(),
    "flat": torch.zeros,
    "sorted": lambda count: torch.randn(count).sort(descending=True).values,
    "wide": lambda count: -(10 ** (60 * torch.rand(count) - 30)),
    "mostly -inf": lambda count: torch.randn(count).where(
        torch.arange(count) % 999 == 0, -torch.inf
    ),
}


@on_gpu
@pytest.mark.parametrize("distribution", VALUE_DISTRIBUTIONS)
@pytest.mark.parametrize("is_cached", [True, False])
def test_top_k_is_exact(device, tune, distribution, is_cached):
    top_k = torch.tensor([2, 50, 700, 20000])
    x = VALUE_DISTRIBUTIONS[distribution](40000).expand(len(top_k), -1)
    rank = x.argsort(descending=True, stable=True).argsort()
    with tune(**({} if is_cached else {"max_contiguous_class_count": 0})):
        # At this temperature no probability underflows.
        is_kept = torchext.filtered_softmax(x, temperature=1e30, top_k=top_k) > 0
    assert torch.equal(is_kept, (rank < top_k[:, None]) & x.isfinite())


@on_gpu
def test_samples_from_a_cluster_follow_the_distribution(device):
    x, options = 2 * torch.randn(40000), {"temperature": 0.8, "top_k": 3000, "top_p": 0.95}
    expected = reference.filtered_softmax(x.double(), **options)
    assert_distribution(torchext.sample(x, 20000, **options), expected)
    assert_distribution(torchext.multinomial(expected.float(), 20000, True), expected)


@on_gpu
def test_without_replacement_reaches_weights_of_any_magnitude(device):
    weights, indices = torch.zeros(40000), torch.tensor([39999, 5, 20000, 17000])
    weights[indices] = torch.tensor([3e38, 1e10, 1e-15, 1e-42])
    samples, log_probs = torchext.multinomial(weights, 4, return_log_prob=True)
    assert torch.equal(samples, indices)
    assert torch.equal(log_probs, torch.zeros(4))
