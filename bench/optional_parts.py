"""Times each optional part of the CUDA kernels against the kernels without it.

A part pays for its code if the geometric mean of its speed-ups reaches the required ratio.
"""

import re
import statistics
from typing import NamedTuple

from passes import (
    Pass,
    make_decoding_passes,
    make_large_passes,
    make_mean_passes,
    make_sampler_passes,
    make_short_passes,
    parse_command_line,
)


class Comparison(NamedTuple):
    passes: list[Pass]  # Each of them selects the part.
    disabling_thresholds: dict[str, int]
    required_ratio: float


LARGE_PASSES = [
    kernel_pass
    for workload in ("softmax", "cross_entropy")
    for is_backward in (False, True)
    for kernel_pass in make_large_passes(workload, is_backward)
]
DECODING_PASSES = make_decoding_passes("softmax") + make_decoding_passes("cross_entropy")
# A loss's backward pass has no reduction, and so no cluster.
CLUSTER_PASSES = [
    x
    for x in LARGE_PASSES + DECODING_PASSES
    if x.shape[1] == 128256 and not (x.is_backward and x.workload == "cross_entropy")
]
COMPARISONS = {
    "typed-variants": Comparison(LARGE_PASSES, {"uses_typed_variants": 0}, 1.1),
    "batch-kernel": Comparison(make_short_passes(), {"max_batch_bytes": 0}, 1.3),
    "fused-mean": Comparison(make_mean_passes()[:3], {"max_fused_mean_row_count": 0}, 1.1),
    "row-clusters": Comparison(CLUSTER_PASSES, {"max_cluster_size": 1}, 1.2),
    "sampler-clusters": Comparison(make_sampler_passes(), {"max_cluster_size": 1}, 1.2),
}


def main() -> None:
    options, timer = parse_command_line(__doc__, COMPARISONS)
    for name in options.names:
        passes, thresholds, required_ratio = COMPARISONS[name]
        ratios = []
        for kernel_pass in passes:
            if re.search(options.only, kernel_pass.label):
                time, time_without = timer.measure(kernel_pass, [{}, thresholds])
                ratios.append(time_without / time)
                print(f"  {kernel_pass.label}: {time:.1f} us, and {time_without:.1f} us without")
        if ratios:
            ratio = statistics.geometric_mean(ratios)
            verdict = "keep" if ratio >= required_ratio else "delete"
            print(f"{name}: {ratio:.2f}x, required {required_ratio}x: {verdict}")


if __name__ == "__main__":
    main()
