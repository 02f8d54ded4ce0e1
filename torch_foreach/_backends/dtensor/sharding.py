"""How a tensor is spread over its mesh, and how the ranks share what each found in its shard."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from ..._core.call import LIST, Call
from .private_torch import all_reduce, placing_of, shard_of


class Sharding(NamedTuple):
    mesh: DeviceMesh | None  # None for an ordinary tensor
    dims: tuple[int, ...]  # those of the mesh along which ranks hold different elements

    @property
    def is_here(self) -> bool:
        return self.mesh is None or self.mesh.get_coordinate() is not None

    @property
    def shard(self) -> int:
        """Which shard this rank holds. Replicas have the same."""
        coordinate = self.mesh.get_coordinate() if self.mesh is not None else None
        if self.mesh is None or coordinate is None:
            return 0
        index = 0
        for dim in self.dims:
            index = index * self.mesh.size(dim) + coordinate[dim]
        return index


def is_partial(x: Tensor) -> bool:
    return isinstance(x, DTensor) and any(p.is_partial() for p in x.placements)


def is_whole(x: Tensor) -> bool:
    """Whether this rank holds all of it."""
    return not isinstance(x, DTensor) or all(p.is_replicate() for p in x.placements)


def local(x: Tensor) -> Tensor:
    return shard_of(x) if isinstance(x, DTensor) else x


def on_shards(call: Call) -> Call:
    def shards(tensors: Sequence[Tensor]) -> list[Tensor]:
        try:
            return list(map(shard_of, tensors))
        except AttributeError:
            return list(tensors if set(map(type, tensors)) == {Tensor} else map(local, tensors))

    pairs = zip(call.forms, call.values, strict=True)
    return call._replace(values=[shards(v) if form is LIST else v for form, v in pairs])


def whole(x: Tensor) -> Tensor:
    """All of it as an ordinary tensor, which keeps any gradient."""
    if isinstance(x, DTensor) and (x.requires_grad or not is_whole(x)):
        return x.full_tensor()
    return local(x)


def everywhere(x: Tensor) -> Tensor:
    """All of it on every rank, and still a DTensor if it was one."""
    if isinstance(x, DTensor) and not is_whole(x):
        return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)
    return x


def shardings_of(tensors: Sequence[Tensor | None]) -> list[Sharding]:
    """Neighbours are usually alike, and comparing placements is cheaper than reading them."""
    result: list[Sharding] = []
    placings = [placing_of(x) if isinstance(x, DTensor) else (None, ()) for x in tensors]
    for (mesh, placements), run in groupby(placings):
        dims = tuple(dim for dim, p in enumerate(placements) if not p.is_replicate())
        result += [Sharding(mesh, dims)] * len(list(run))
    return result


# Note [One all-reduce]
# Each rank writes its bytes into its own row of a table of zeros, and the tables are summed. So
# one collective carries any mix of dtypes and reductions exactly, and every rank then merges the
# same numbers in the same order, with the engine's own care for overflow and NaN.
def exchange(found: Sequence[tuple[Sharding, Tensor]]) -> list[Tensor]:
    """For each 1-D tensor, a matrix with a row from each distinct shard."""
    tables = [values.unsqueeze(0) for _, values in found]
    by_mesh: dict[DeviceMesh, list[int]] = {}
    for k, (sharding, _) in enumerate(found):
        if sharding.mesh is not None and sharding.dims:
            by_mesh.setdefault(sharding.mesh, []).append(k)
    for mesh, members in by_mesh.items():
        spanned, groups = _groups(mesh, sorted({dim for k in members for dim in found[k][0].dims}))
        parts = [found[k][1].to(mesh.device_type).view(torch.uint8) for k in members]
        sizes, widths = [mesh.size(dim) for dim in spanned], [len(part) for part in parts]
        table = parts[0].new_zeros(math.prod(sizes), sum(widths))
        table[Sharding(mesh, spanned).shard] = torch.cat(parts)
        for group in groups:
            table = all_reduce(table, group)
        for k, block in zip(members, table.view(*sizes, -1).split(widths, -1), strict=True):
            sharding, values = found[k]
            rows = block[tuple(slice(None) if dim in sharding.dims else 0 for dim in spanned)]
            aligned = rows.flatten().clone()
            tables[k] = aligned.view(values.dtype).view(-1, len(values))
    return tables


def _groups(mesh: DeviceMesh, dims: list[int]) -> tuple[tuple[int, ...], list[dist.ProcessGroup]]:
    """Dimensions of the mesh that include these, and the groups that span them.

    Making a group needs every rank of the job, so only those that exist will do.
    """
    if len(dims) > 1 and mesh.size() == dist.get_world_size():
        assert dist.group.WORLD is not None
        return tuple(range(mesh.ndim)), [dist.group.WORLD]
    return tuple(dims), [mesh.get_group(dim) for dim in dims]
