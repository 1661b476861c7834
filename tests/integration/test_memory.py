"""What a forward and backward pass adds to peak memory, as a fraction of the logits' size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers.inputs import make_logits
from memory import peak_bytes

import torchext as te
from torchext._library import get_workspace_bytes
from torchext._linear import matmul

MAX_PER_ROW_BYTES = 16
MAX_SCALAR_BYTES = {"cpu": 64, "cuda": 8 * 512}  # CUDA allocates in blocks of 512 bytes.

counts_allocations = pytest.mark.backends("cpu", "cuda")


@counts_allocations
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("loss", "limit"),
    [
        (lambda x, y, labels: te.cross_entropy(x, labels), 1.05),
        (lambda x, y, labels: te.cross_entropy(x, y), 1.05),
        (lambda x, y, labels: te.cross_entropy(x, labels, inplace_backward=True), 0.05),
        (lambda x, y, labels: sum(te.log_prob(x, labels, return_entropy=True)).sum(), 1.05),
        (lambda x, y, labels: te.softmax_kl_div(x, y), 1.05),
        (lambda x, y, labels: te.softmax_js_div(x, y), 1.05),
    ],
)
def test_losses_add_only_the_gradient(device, loss, limit, dtype):
    x, y = make_logits(256, 1000, dtype=dtype), torch.rand(256, 1000).to(dtype)
    labels = torch.randint(1000, (256,))
    peak = peak_bytes(lambda: torch.autograd.grad(loss(x, y, labels), x), device)
    assert max(limit - 0.05, 1e-9) <= peak / x.nbytes <= limit


@counts_allocations
@pytest.mark.parametrize("function", [te.linear_cross_entropy, te.linear_log_prob])
def test_linear_peak_memory(device, function):
    x, weight, labels = (
        make_logits(1024, 16),
        make_logits(4000, 16),
        torch.randint(4000, (1024,)),
    )
    step = lambda: torch.autograd.grad(function(x, weight, labels).sum(), (x, weight))  # noqa: E731
    step()  # A GPU's first matmul allocates a workspace.
    assert peak_bytes(step, device) - x.nbytes - weight.nbytes < 1024 * 4000 * 4 / 4


@counts_allocations
@pytest.mark.parametrize("ignored_fraction", [0, 0.2])
@pytest.mark.parametrize(
    ("dtype", "has_fast_matmul"),
    [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)],
    ids=str,
)
@pytest.mark.parametrize("row_count", [1, 16, 129, 160, 330, 700])
@pytest.mark.parametrize("class_count", [320, 640])
def test_linear_peak_memory_is_at_most_unfused(
    device, monkeypatch, class_count, row_count, dtype, has_fast_matmul, ignored_fraction
):
    monkeypatch.setattr(matmul, "has_fast_cpu_matmul", lambda _: has_fast_matmul)
    # The bound excludes oneDNN's workspaces, whose sizes depend on the processor.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    x, weight = (make_logits(count, 160, dtype=dtype) for count in (row_count, class_count))
    labels = torch.randint(class_count, (row_count,))
    labels[: int(ignored_fraction * row_count)] = -100

    def measure_peak_bytes(compute_loss):
        def step():
            torch.autograd.grad(compute_loss(), (x, weight))

        step()
        return peak_bytes(step, device)

    fused = measure_peak_bytes(lambda: te.linear_cross_entropy(x, weight, labels))
    unfused = measure_peak_bytes(lambda: F.cross_entropy(F.linear(x, weight), labels))
    if ignored_fraction and row_count < 80:  # The valid rows' input is copied at the peak.
        unfused += x.nbytes
    if not has_fast_matmul:  # These are the float32 blocks of the weight's gradient.
        unfused += weight.nbytes // 4 + 2 * x.nbytes
    assert fused <= unfused + MAX_PER_ROW_BYTES * row_count + MAX_SCALAR_BYTES[device]


@counts_allocations
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_soft_labels_are_read_one_chunk_at_a_time(device, dtype):
    x, weight = make_logits(4, 256, 4, dtype=dtype), make_logits(500, 4, dtype=dtype)
    labels = torch.rand(4, 257, 500).to(dtype)[:, 1:]

    def step():
        torch.autograd.grad(te.linear_cross_entropy(x, weight, labels, chunk_size=32), (x, weight))

    step()
    assert peak_bytes(step, device) < labels.nbytes / 3


@counts_allocations
@pytest.mark.parametrize("filters", [{"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {}], ids=str)
def test_sampling_makes_no_row_sized_tensor(device, filters):
    x = torch.randn(8, 100_000)
    peak = peak_bytes(lambda: te.sample(x, **filters, return_log_prob=True), device)
    assert peak < x.nbytes / 8


@pytest.mark.parametrize(
    ("call", "max_row_count"),
    [
        (lambda x: te.sample(x), 0.1),
        (lambda x: te.sample(x, top_k=50, top_p=0.9), 0.2),
        (lambda x: te.sample(x, top_p=0.9), 3.1),
        (lambda x: te.multinomial(x), 0.1),
        (lambda x: te.multinomial(x, 2), 1.1),
        (lambda x: te.softmax(x), 0.1),
        (lambda x: te.softmax(x.bfloat16()), 1.1),
        (lambda x: te.cross_entropy(x, x), 0.1),
    ],
)
def test_workspace_size_per_thread(set_thread_count, call, max_row_count):
    x = torch.rand(4, 400_000)

    def measure_workspace_bytes():
        set_thread_count(1)
        before = get_workspace_bytes()
        call(x)
        return get_workspace_bytes() - before

    with ThreadPoolExecutor(1) as pool:  # A new thread starts without a workspace.
        assert 0 < pool.submit(measure_workspace_bytes).result() <= max_row_count * x[0].nbytes


@pytest.mark.parametrize(
    "call",
    [
        lambda x: te.sample(x, 10**6),
        lambda x: te.multinomial(x, 2),
        lambda x: te.entropy(x.view(-1, 8)[:, 0]),
    ],
)
def test_large_workspace_is_released_on_every_thread(set_thread_count, call):
    set_thread_count(2)
    before = get_workspace_bytes()
    call(torch.rand(2, 10**7))
    assert get_workspace_bytes() - before < 2**21


# Softmax is absent because, as in PyTorch, its backward pass reads its output.
@pytest.mark.parametrize(
    "call",
    [
        lambda x, labels: te.cross_entropy(x, labels, reduction="none"),
        lambda x, labels: te.cross_entropy(x, labels),
        lambda x, labels: te.softmax_with_cross_entropy(x, labels)[1],
        lambda x, labels: te.cross_entropy_from_probs(x, labels, reduction="none"),
        lambda x, labels: te.log_prob(x, labels.view(3, 1, 1)),
        lambda x, labels: te.log_prob(x, labels, return_entropy=True)[1],
        lambda x, labels: te.entropy(x),
        lambda x, labels: te.softmax_kl_div(x, -x, reduction="none"),
        lambda x, labels: te.softmax_js_div(x, -x, reduction="none"),
        lambda x, labels: te.sample(x, (2, 2), return_log_prob=True)[1],
        lambda x, labels: te.multinomial(x, 2, return_log_prob=True)[1],
        lambda x, labels: te.multinomial(x, (1, 2), return_log_prob=True)[1],
    ],
)
def test_output_can_be_modified_in_place(device, call):
    x, gradients = torch.rand(3, 5, requires_grad=True), []
    for multiply in torch.Tensor.mul, torch.Tensor.mul_:
        torch.manual_seed(1)
        output = multiply(call(x, torch.tensor([0, 4, 2])), 3)
        gradients += torch.autograd.grad(output.square().sum(), x)
    assert torch.equal(*gradients)
