"""How setup.py selects the CUDA toolkit and architectures, with stand-ins for NVIDIA's programs."""

import importlib.util
import re

import pytest
import setuptools
from helpers.builds import TESTS
from torch.utils import cpp_extension


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_nvcc(toolkit, *, release="12.4", has_top=True):
    top = f"#$ TOP={toolkit}/bin/.." if has_top else "#$ _HERE_=/usr/lib/nvidia-cuda-toolkit/bin"
    body = f"""case $1 in
        --version) echo 'Cuda compilation tools, release {release}, V{release}.1';;
        --list-gpu-code) printf 'sm_%s\\n' 70 75 80 86 89 90;;
        --dryrun) echo '{top}' >&2;;
    esac"""
    write_script(toolkit / "bin" / "nvcc", body)


@pytest.fixture
def usr(tmp_path, monkeypatch):
    """The directory whose bin is all of PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "usr" / "bin"))
    return tmp_path / "usr"


@pytest.fixture
def configure(usr, monkeypatch):
    """Return a function from the GPUs' compute capabilities to the CUDA extension or None."""
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    for name in "CUDA_HOME", "_check_cuda_version":  # Restores what setup.py assigns.
        monkeypatch.setattr(cpp_extension, name, getattr(cpp_extension, name))
    for name in "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "TORCHEXT_BUILD_CUDA":
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.spec_from_file_location("setup", TESTS.parent / "setup.py")
    setup = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(setup)
    setup.DEFAULT_TOOLKIT = str(usr / "local" / "cuda")

    def make_extension(*capabilities):
        write_script(usr / "bin" / "nvidia-smi", f"printf '%s\\n' {' '.join(capabilities)}")
        return next(iter(setup.make_cuda_libraries()), None)

    return make_extension


def get_targets(extension):
    return set(re.findall(r",code=(\w+)", " ".join(extension.extra_compile_args["nvcc"])))


def test_debian_nvcc_has_no_top(configure, usr):
    write_nvcc(usr, has_top=False)
    assert f"{usr}/lib" in configure("9.0").library_dirs
    assert str(usr) == cpp_extension.CUDA_HOME


def test_wrapper_script_leads_to_its_toolkit(configure, usr, tmp_path):
    write_nvcc(tmp_path / "toolkit")
    write_script(usr / "bin" / "nvcc", f'exec {tmp_path}/toolkit/bin/nvcc "$@"')
    assert f"{tmp_path}/toolkit/lib64" in configure("9.0").library_dirs


def test_default_toolkit_need_not_be_on_path(configure, usr):
    write_nvcc(usr / "local" / "cuda")
    assert f"{usr}/local/cuda/lib64" in configure("9.0").library_dirs


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_variable_overrides_path(configure, usr, tmp_path, monkeypatch, variable):
    write_nvcc(usr)
    write_nvcc(tmp_path / "toolkit")
    monkeypatch.setenv(variable, str(tmp_path / "toolkit"))
    assert f"{tmp_path}/toolkit/lib64" in configure("9.0").library_dirs


def test_gpu_without_nvcc_fails_unless_cuda_is_disabled(configure, monkeypatch):
    with pytest.raises(SystemExit, match=r"needs nvcc.*TORCHEXT_BUILD_CUDA=0"):
        configure("9.0")
    monkeypatch.setenv("TORCHEXT_BUILD_CUDA", "0")
    assert configure("9.0") is None


def test_requested_architecture_without_nvcc_fails(configure, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    with pytest.raises(SystemExit, match="needs nvcc"):
        configure()


def test_nvcc_without_cxx20_fails(configure, usr):
    write_nvcc(usr, release="11.8")
    with pytest.raises(SystemExit, match=r"is release 11\.8.*12 or later"):
        configure("8.0")


@pytest.mark.parametrize("output", [[], ["7.0"], ["'NVIDIA-SMI has failed'"]], ids=str)
def test_no_supported_gpu_gives_a_cpu_build(configure, output):
    assert configure(*output) is None


@pytest.mark.parametrize("architecture_list", ["", "native"])
@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [(["8.6", "8.6"], [86]), (["7.0", "7.5", "9.0"], [75, 90]), (["8.7"], [86]), (["12.0"], [90])],
)
def test_detected_architectures_are_clamped_and_get_ptx(
    configure, usr, monkeypatch, architecture_list, capabilities, expected
):
    write_nvcc(usr)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architecture_list)
    expected_targets = {f"{kind}_{x}" for x in expected for kind in ("sm", "compute")}
    assert get_targets(configure(*capabilities)) == expected_targets


def test_requested_architectures_override_the_gpus(configure, usr, monkeypatch):
    write_nvcc(usr)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;Hopper")
    assert get_targets(configure("7.5")) == {"sm_80", "sm_90", "compute_90"}


@pytest.mark.parametrize("architecture_list", ["Volta", "7.0;9.0", "Ampere Volta"])
def test_old_requested_architecture_fails(configure, usr, monkeypatch, architecture_list):
    write_nvcc(usr)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architecture_list)
    with pytest.raises(SystemExit, match=r"7\.5 or later.*includes 7\.0"):
        configure()
