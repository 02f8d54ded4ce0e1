"""Reductions that give one tensor for the whole list."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ._call import Call
from ._private_torch import replicated
from ._reductions import merge, order_of
from ._sharding import Sharding, exchange, shardings_of, whole


def _only_mesh(shardings: Sequence[Sharding]) -> DeviceMesh | None:
    """A result is replicated on its entries' mesh. With several, it is an ordinary tensor."""
    meshes = {sharding.mesh for sharding in shardings}
    return meshes.pop() if len(meshes) == 1 else None


def total(call: Call, leads: list[Tensor]) -> Tensor:
    """One native total for each sharding, and one all-reduce for each mesh."""
    groups: dict[Sharding, list[int]] = {}
    last = None
    for position, sharding in enumerate(shardings_of(leads)):
        if sharding is not last:  # hashing a mesh is Python
            positions, last = groups.setdefault(sharding, []), sharding
        positions.append(position)
    call = call.on_shards()
    parts = [
        (sharding, call.part(positions).run()[0][0].reshape(1))
        for sharding, positions in groups.items()
        if sharding.is_here
    ]
    if not parts:
        return torch.zeros(())
    tables = exchange(parts)
    dtype = functools.reduce(torch.promote_types, [table.dtype for table in tables])
    joined = torch.cat([table.to(tables[0].device, dtype).flatten() for table in tables])
    (reduction,) = call.graph.returns
    result = merge(call.graph.nodes[reduction].head, order_of(call, reduction), joined).to(dtype)
    mesh = _only_mesh(list(groups))
    return result if mesh is None else replicated(mesh, result)


def stack(results: Sequence[Tensor]) -> Tensor:
    """`torch.stack` for 0-d tensors with any placements, on any meshes."""
    values = [whole(result) for result in results]
    stacked = torch.stack([value.to(values[0].device) for value in values])
    mesh = _only_mesh(shardings_of(results))
    return stacked if mesh is None else DTensor.from_local(stacked, mesh)
