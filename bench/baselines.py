"""Baselines from other libraries."""

import functools
import importlib.util
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from workloads import Function


@functools.cache
def _make_onnx_session() -> Any:
    import onnxruntime
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["m", "n"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Softmax", ["x"], ["y"])], "softmax", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin on the cores that the next baseline needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def onnx_softmax(x: Tensor, dim: int) -> Any:
    return _make_onnx_session().run(None, {"x": x.numpy()})


def _load_liger() -> dict[str, Function]:
    from liger_kernel.transformers import functional

    return {
        "softmax T=1": lambda x, dim: functional.liger_softmax(x),
        "cross_entropy": lambda x, dim, labels: functional.liger_cross_entropy(x, labels),
        "linear_cross_entropy": functional.liger_fused_linear_cross_entropy,
    }


def _load_flashinfer() -> dict[str, Function]:
    from flashinfer import sampling

    def sample_top_k_top_p(x: Tensor, *_: Any) -> Tensor:
        """It has no temperature, bitmask or softcap, and is not charged for them."""
        return sampling.top_k_top_p_sampling_from_logits(x, 50, 0.9)

    def verify_draft_tokens(x: Tensor, dim: int, tokens: Tensor, probs: Tensor) -> Any:
        target_probs = sampling.softmax(x.flatten(0, 1), 0.7).view(x.shape)
        return sampling.chain_speculative_sampling(probs, tokens, target_probs)

    return {
        "softmax": lambda x, dim: sampling.softmax(x, 0.7),
        "multinomial": lambda x, dim, weights: sampling.sampling_from_probs(weights),
        "sample top-p": lambda x, dim: sampling.top_p_sampling_from_probs(
            sampling.softmax(x, 0.7), 0.9
        ),
        "sample top-k top-p": sample_top_k_top_p,
        "sample sparse bitmask": sample_top_k_top_p,
        "sample dense bitmask": sample_top_k_top_p,
        "sample softcap": sample_top_k_top_p,
        "verify_draft_tokens": verify_draft_tokens,
    }


def build_flashinfer() -> None:
    """Compile its two modules at once. They take minutes, and would compile on their first call."""
    if importlib.util.find_spec("flashinfer"):
        from flashinfer import sampling, topk

        with ThreadPoolExecutor() as pool:
            list(pool.map(operator.call, [sampling.get_sampling_module, topk.get_topk_module]))


def _load_cut_cross_entropy() -> dict[str, Function]:
    from cut_cross_entropy import linear_cross_entropy

    # By default it drops small terms of the gradient.
    return {"linear_cross_entropy": functools.partial(linear_cross_entropy, filter_eps=None)}


_GPU_LIBRARIES = {
    "liger_kernel": _load_liger,
    "flashinfer": _load_flashinfer,
    "cut_cross_entropy": _load_cut_cross_entropy,
}


def find_gpu_baselines(workload: str) -> dict[str, Function]:
    """Return the function for `workload` of each installed library that has one."""
    installed = {
        name: load() for name, load in _GPU_LIBRARIES.items() if importlib.util.find_spec(name)
    }
    return {
        name: functions[workload] for name, functions in installed.items() if workload in functions
    }
