"""Times the CUDA kernels with other values in csrc/cuda/tuning.h: `python bench/tune.py [sweep]`.

Each line has one pass of one workload: its time with the built-in values, that as a fraction of
copy bandwidth, and then the time with each candidate, fastest first.
"""

import itertools
import re

from passes import (
    Pass,
    PassTimer,
    make_decoding_passes,
    make_large_passes,
    make_mean_passes,
    make_sampler_passes,
    make_short_passes,
    parse_command_line,
)

SWEEPS: dict[str, tuple[list[Pass], dict[str, list[int]]]] = {
    "cached": (
        make_large_passes("softmax")
        + make_large_passes("softmax", True)
        + make_decoding_passes("softmax"),
        {
            "cached_bytes_per_thread": [64, 128, 256, 512],
            "cached_block_size": [128, 256, 512],
            "max_cached_bytes": [0, 36 * 1024, 72 * 1024, 132 * 1024],
            "max_cluster_size": [1, 4, 8],
        },
    ),
    "reduce": (
        make_large_passes("cross_entropy") + make_decoding_passes("cross_entropy"),
        {
            "reduce_bytes_per_thread": [128, 256, 384, 512, 1024],
            "reduce_block_size": [128, 256, 512],
            "max_cluster_size": [1, 8],
        },
    ),
    "map": (
        make_large_passes("cross_entropy", True),
        {"map_bytes_per_thread": [64, 96, 128, 256, 512], "map_block_size": [64, 128, 256]},
    ),
    "batch": (
        make_short_passes(),
        {"classes_per_thread": [16, 32, 64, 128], "batch_block_size": [128, 256]},
    ),
    "mean": (make_mean_passes(), {"max_fused_mean_row_count": [0, 4095]}),
    "sampler": (
        make_sampler_passes(),
        {"sampler_classes_per_thread": [20, 36, 68, 132], "sampler_block_size": [256, 512]},
    ),
}


def run_sweep(kernel_pass: Pass, candidates: dict[str, list[int]], timer: PassTimer) -> str:
    value_lists = list(itertools.product(*candidates.values()))
    settings = [dict(zip(candidates, values, strict=True)) for values in value_lists]
    default_time, *times = timer.measure(kernel_pass, [{}, *settings])
    ranking = " ".join(
        f"{'/'.join(map(str, values))}={time:.1f}"
        for time, values in sorted(zip(times, value_lists, strict=True))
    )
    fraction = timer.get_floor_microseconds(kernel_pass) / default_time
    return f"{kernel_pass.label}: {default_time:.1f} us, {fraction:.0%} | {ranking}"


def main() -> None:
    options, timer = parse_command_line(__doc__, SWEEPS)
    for name in options.names:
        passes, candidates = SWEEPS[name]
        print(f"\n{name}: {'/'.join(candidates)}")
        for kernel_pass in passes:
            if re.search(options.only, kernel_pass.label):
                print(run_sweep(kernel_pass, candidates, timer))


if __name__ == "__main__":
    main()
