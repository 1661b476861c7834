"""Prints the build information, and checks one call of each operator."""

from collections.abc import Callable

import torch
from torch import Tensor

import torchext
from torchext._library import CPU_INSTRUCTION_SET, CUDA_ARCHITECTURES


def check_ops(device: str) -> bool:
    x = torch.tensor([[1.0, 3.0, 2.0], [4.0, 0.0, -1.0]], device=device)
    labels, log_p, identity = x.argmax(-1), x.log_softmax(-1), torch.eye(3, device=device)
    label_log_probs, uniform_divergence = log_p.amax(-1), -log_p.mean() - x[0, 1].log()
    cases: dict[str, tuple[Callable[[], Tensor], Tensor]] = {
        "softmax": (lambda: torchext.softmax(x), log_p.exp()),
        "cross_entropy": (lambda: torchext.cross_entropy(x, labels), -label_log_probs.mean()),
        "cross_entropy_from_probs": (
            lambda: torchext.cross_entropy_from_probs(log_p.exp(), labels),
            -label_log_probs.mean(),
        ),
        "multinomial": (lambda: torchext.multinomial(identity[labels], ()), labels),
        "sample": (lambda: torchext.sample(x, top_p=0.5), labels),
        "verify_draft_tokens": (
            lambda: torchext.verify_draft_tokens(x[None], labels[None, :1], top_k=1)[0][0],
            labels,
        ),
        "log_prob": (lambda: torchext.log_prob(x, labels), label_log_probs),
        "softmax_kl_div": (lambda: torchext.softmax_kl_div(x, 0 * x), uniform_divergence),
        "top_log_probs": (lambda: torchext.top_log_probs(x, 1)[0][:, 0], label_log_probs),
        "apply_penalties": (
            lambda: torchext.apply_penalties(x, labels[:, None], presence_penalty=1.0),
            x - identity[labels],
        ),
        "linear_cross_entropy": (
            lambda: torchext.linear_cross_entropy(x, identity, labels),
            -label_log_probs.mean(),
        ),
        "linear_kl_div": (
            lambda: torchext.linear_kl_div(x, identity, 0 * x, identity),
            uniform_divergence,
        ),
        "linear_log_prob": (lambda: torchext.linear_log_prob(x, identity, labels), label_log_probs),
    }
    results = {name: torch.allclose(call(), expected) for name, (call, expected) in cases.items()}
    for name, passed in results.items():
        print(f"{device:5} {name:24} {'ok' if passed else 'WRONG'}")
    return all(results.values())


def main() -> int:
    print(f"torchext            {torchext.__version__}")
    print(f"torch               {torch.__version__}")
    print(f"CPU instruction set {CPU_INSTRUCTION_SET}")
    print(f"threads             {torch.get_num_threads()}")
    print(f"CUDA architectures  {CUDA_ARCHITECTURES or 'none'}")
    devices = ["cpu", "cuda"] if CUDA_ARCHITECTURES and torch.cuda.is_available() else ["cpu"]
    return sum(not check_ops(device) for device in devices)


if __name__ == "__main__":
    raise SystemExit(main())
