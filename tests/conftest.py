"""One suite for every backend: each test that takes `device` runs on all that are available."""

import os

import cuda_emulator
import neon
import pytest
import torch
from helpers.dispatch import use_default_device
from hypothesis import HealthCheck, settings

from torchext._library import CUDA_ARCHITECTURES

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

BACKENDS = ["cpu", "emulator", "cuda"]
HAS_GPU = bool(CUDA_ARCHITECTURES) and torch.cuda.is_available()
NO_GPU_REASON = "no GPU is visible" if CUDA_ARCHITECTURES else "torchext was built without CUDA"


def check_backend_names(names):
    for name in names:
        if name not in BACKENDS:
            raise pytest.UsageError(f"a backend must be one of {BACKENDS}, got {name!r}")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        type=lambda text: text.split(","),
        help="a comma-separated list of cpu, cuda and emulator (the CUDA kernels on the host); "
        "by default all, and cuda is skipped without a GPU",
    )
    parser.addoption(
        "--neon",
        type=int,
        metavar="MAX_ELEMENT_COUNT",
        help="run the cpu backend's AArch64 kernels under qemu-user, and skip tests with larger "
        "tensors",
    )


def pytest_configure(config):
    requested = config.getoption("backends") or []
    check_backend_names(requested)
    if "cuda" in requested and not HAS_GPU:
        raise pytest.UsageError(f"--backends includes cuda, but {NO_GPU_REASON}")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        # The integration tests are about Python, which is the same for the emulator and the CPU.
        is_integration = metafunc.definition.path.parent.name == "integration"
        names = marker.args if marker else ["cpu", "cuda"] if is_integration else BACKENDS
        check_backend_names(names)
        requires_gpu = pytest.mark.skipif(not HAS_GPU, reason=NO_GPU_REASON)
        marks = {"cpu": (), "cuda": requires_gpu, "emulator": pytest.mark.emulator}
        metafunc.parametrize("backend", [pytest.param(x, marks=marks[x]) for x in names])


def pytest_collection_modifyitems(config, items):
    """Deselect the backends that --backends omits. A test without a device counts as cpu."""
    requested = config.getoption("backends") or BACKENDS

    def is_selected(item):
        if config.getoption("neon") and "device" not in item.fixturenames:
            return False
        has_backend = "backend" in item.fixturenames
        return (item.callspec.params["backend"] if has_backend else "cpu") in requested

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture
def device(backend, pytestconfig, request):
    """Runs the test with the backend's device as the default."""
    # The inputs are small, so on the CPU only the operators' own tests take the unfused head.
    if backend != "cpu" or request.path.parent.name != "ops":
        request.getfixturevalue("fused_head")
    if backend == "emulator":
        with cuda_emulator.use_emulator():
            yield "cpu"
    elif backend == "cuda":
        with use_default_device("cuda"):
            yield "cuda"
    elif max_element_count := pytestconfig.getoption("neon"):
        with neon.use_neon(max_element_count):
            yield "cpu"
    else:
        yield "cpu"


@pytest.fixture
def fused_head(monkeypatch):
    """Makes a small head take the path of a large one."""
    monkeypatch.setattr("torchext._linear.chunks.MIN_CHUNK_ELEMENTS", 0)


@pytest.fixture
def reset_accelerate(monkeypatch):
    """accelerate keeps the mixed-precision mode in a singleton and in the environment."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def set_thread_count():
    """Sets the thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
