"""Runs entries whose placements match on their local shards, and makes DTensors of the results."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._graph import Graph
from .._route import Outputs
from . import _reductions
from ._call import Call
from ._private_torch import laid_out_like, replicated
from ._rewrite import has_noise, has_reductions, salted
from ._sharding import Sharding, shardings_of

_GOLDEN = 0x9E3779B97F4A7C15  # spreads small integers over all the bits of a key


def run(call: Call, leads: list[Tensor]) -> Outputs:
    graph, call = call.graph, call.on_shards()
    if not (graph.returns or has_noise(graph) or has_reductions(graph)):
        return call.run()
    shardings = shardings_of(leads)
    if has_noise(graph):
        # Replicas must round alike, and different shards must not.
        salts = {sharding: sharding.shard * _GOLDEN % 2**62 for sharding in set(shardings)}
        call = call.with_graph(salted(graph), "M", [[salts[sharding] for sharding in shardings]])
    outputs = _reductions.run(call, leads, shardings) if has_reductions(graph) else call.run()
    return [
        [_wrapped(graph, *entry) for entry in zip(output, leads, shardings, strict=True)]
        for output in outputs
    ]


def _wrapped(graph: Graph, result: Tensor, lead: Tensor, sharding: Sharding) -> Tensor:
    if not isinstance(lead, DTensor):
        return result
    if not sharding.dims or result.dim() == 0:
        return replicated(lead.device_mesh, result)
    # A shard's strides cannot tell the global ones where it is one element thick, or empty.
    stride = lead.stride()
    if "format" in graph.attributes or not lead.is_contiguous():
        (name,) = graph.attributes.get("format", ["preserve_format"])
        model = torch.empty_strided(lead.shape, stride, device="meta")
        stride = torch.empty_like(model, memory_format=getattr(torch, name)).stride()
    return laid_out_like(lead, result, stride)
