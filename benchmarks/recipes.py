"""The recipes of docs/recipes.md, each against its tool as it comes, over whole runs."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from .harness import HERE, OURS, Result

WHOLE, UPDATE = "whole run", "update"
# The example, the arguments of its `compare`, the package that it needs, and the update's target.
RECIPES = {
    "SB3 PPO": ("sb3", ["PPO"], "stable_baselines3", "4x"),
    "SB3 SAC": ("sb3", ["SAC"], "stable_baselines3", "4x"),
    "Trainer": ("hf_trainer", [], "transformers", ""),
    "Lightning": ("lightning_trainer", [], "lightning", ""),
    "SLERP": ("merge", ["SLERP"], "torch", ""),
    "TIES": ("merge", ["TIES"], "torch", ""),
    "DP-SGD": ("dp_sgd", [], "torch", ""),
}


def result(case: str, recipe: str, seconds: dict[str, float], target: str = "") -> Result:
    """The race is with the tool as it comes. What `fused=True` would give it is a note."""
    fused = seconds.pop("fused", None)
    notes = {} if fused is None else {"over `fused=True`": f"{fused / seconds[OURS]:.2f}x"}
    return Result(case, recipe, seconds, target, notes)


def run(wanted: Any) -> Iterator[Result]:
    sys.path.append(str(HERE.parent / "examples"))  # they are scripts, which import each other
    for recipe, (example, arguments, package, target) in RECIPES.items():
        if not (wanted(WHOLE, recipe) or wanted(UPDATE, recipe)):
            continue
        if not importlib.util.find_spec(package):
            print(f"skipped {recipe}, which needs {package}")
            continue
        runs = importlib.import_module(example).compare(*arguments, quiet=True)
        if wanted(WHOLE, recipe):
            yield result(WHOLE, recipe, {k: x.total_seconds for k, x in runs.items()})
        if wanted(UPDATE, recipe) and runs[OURS].update_seconds:
            yield result(UPDATE, recipe, {k: x.update_seconds for k, x in runs.items()}, target)
