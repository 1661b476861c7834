"""Times torchext beside eager and compiled PyTorch. Run it as `python bench [suite ...]`."""

import argparse
import re
import traceback
from pathlib import Path

import report
import torch
from case import Result, Settings
from suites import SUITES
from tqdm import tqdm


def main() -> int:
    parser = argparse.ArgumentParser(prog="python bench", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["core"], help=", ".join(SUITES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each case")
    parser.add_argument("--only", default="", help="a part of a label, or a regular expression")
    parser.add_argument("--no-compile", action="store_true", help="never call torch.compile")
    parser.add_argument("--no-peers", action="store_true", help="leave out JAX and GPU libraries")
    parser.add_argument("--shrink", action="store_true", help="rehearse on tiny inputs")
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="one for each sweep")
    parser.add_argument("--count", type=int, default=100, help="of the sweep's cases")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}: choose from {', '.join(SUITES)}")

    torch.set_num_threads(options.threads)
    settings = Settings(
        options.device, options.seconds, not options.no_compile, not options.no_peers
    )
    groups = [
        group
        for name in options.suites
        for group in SUITES[name](*(options.seed, options.count) * (name == "sweep"))
    ]
    for group in groups:
        group.cases = [
            case
            for case in group.cases
            if options.only in case.label or re.search(options.only, case.label)
        ]
    measured: report.Measured = []
    title, case_count = report.describe_machine(options.device), sum(len(x.cases) for x in groups)
    with tqdm(total=case_count, leave=False, disable=None) as progress:
        for group in groups:
            results: list[Result] = []
            for case in group.cases:
                progress.set_description(case.label)
                try:
                    results.append((case.shrink() if options.shrink else case).measure(settings))
                except Exception:
                    progress.write(f"FAILED {case.label}\n{traceback.format_exc()}")
                if options.json:
                    parts = report.split_short_calls(group, results)
                    report.write_json(measured + parts, title, options.json)
                progress.update()
            for part in report.split_short_calls(group, results):
                measured.append(part)
                progress.write(report.format_details(*part) + "\n")
    print(f"{title}\n\n{report.format_summary(measured)}")
    if options.chart:
        report.write_chart(measured, title, options.chart)
    return sum(len(results) for _, results in measured) < case_count


if __name__ == "__main__":
    raise SystemExit(main())
