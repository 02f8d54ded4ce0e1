"""Runs entries one by one through DTensor's own ops, which communicate as they see fit."""

from .._loop import entry_of, run_entry
from .._route import Outputs
from ._call import Call
from ._rewrite import unscaled
from ._sharding import everywhere

# PyTorch reduces one dimension at most with these, and DTensor cannot flatten uneven shards.
_FLATTENING = ("prod", "argmin", "argmax", "bitwise_all", "bitwise_any")


def loop(call: Call) -> Outputs:
    graph, forms, values, entries = call
    if {"T", "W"} & set(forms) and call.is_traced:  # so their values cannot be read
        graph, forms = unscaled(graph), forms.replace("W", "T")
    rows = [run_entry(graph, entry_of(forms, values, p), entry) for p, entry in enumerate(entries)]
    return list(zip(*rows, strict=True))


def run(call: Call) -> Outputs:
    if not any(node.head in _FLATTENING for node in call.graph.nodes):
        return loop(call)
    rows = []
    for position in range(len(call.entries)):
        own = call.row(position)
        gathered = {a: everywhere(x) for a, x in own.items()}
        rows.append([y for (y,) in loop(call.part([position]).with_rows({0: gathered}))])
        for a in call.graph.writes:
            own[a].copy_(gathered[a])
    return list(zip(*rows, strict=True))
