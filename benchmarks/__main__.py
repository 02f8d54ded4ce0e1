"""Runs benchmarks, prints a table and saves JSON. Run nothing else meanwhile."""

import argparse
import dataclasses
import importlib
import json
import platform
import re
from pathlib import Path

import torch

from torch_foreach._native import native

from . import report
from .harness import HERE, Result

SUITES = ["core", "optimisers", "features", "movement", "sweep", "examples"]


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{model[1] if model else platform.machine()} ({native.instruction_set()} kernels), "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["core"], help=f"{', '.join(SUITES)}, or all")
    parser.add_argument("--only", default="", help="a regular expression for 'case workload'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path, default=HERE / "results" / "latest.json")
    parser.add_argument("--compare", type=Path, help="a saved run; lists the ratios that fell")
    parser.add_argument("--publish", action="store_true", help="rewrite the figures in docs/")
    options = parser.parse_args()
    suites = SUITES if options.suites == ["all"] else options.suites
    if set(suites) - set(SUITES) or (options.publish and (suites != SUITES or options.only)):
        parser.error(f"the suites are {', '.join(SUITES)}; --publish needs all, and no --only")
    saved = json.loads(options.compare.read_text())["suites"] if options.compare else {}

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(machine())
    results: dict[str, list[Result]] = {}
    for suite in suites:
        results[suite] = []
        module = importlib.import_module(f".{suite}", __package__)
        for result in module.run(
            lambda case, workload: re.search(options.only, f"{case} {workload}")
        ):
            results[suite].append(result)
            print(report.line(result), flush=True)
        for workload in (
            dict.fromkeys(r.workload for r in results[suite]) if suite == "sweep" else ()
        ):
            mean = report.geometric_mean(r for r in results[suite] if r.workload == workload)
            print(f"geometric mean on {workload}: {mean:.2f}x")

    rows = {suite: [dataclasses.asdict(r) for r in found] for suite, found in results.items()}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps({"machine": machine(), "suites": rows}, indent=1))
    print(f"saved {options.json}")
    for suite in saved.keys() & results.keys():
        for regression in report.regressions(results[suite], [Result(**r) for r in saved[suite]]):
            print("slower:", regression)
    if options.publish:
        importlib.import_module(".publish", __package__).publish(machine(), results)


main()
