"""Cuts a graph whose values differ in shape, or span the list, into graphs that the engine runs.

A call of the engine sweeps one shape. So a value is kept in a tensor between calls if it is a
reduction over some dimensions, or is needed at another shape than its own. Values of the sweep's
own shape are computed again wherever they are needed, so nothing of that size is kept,
unless autograd or a transform must find a maximum among its values.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .graph import ROLES, STAGED, TOTALS, Graph, Node, reachable
from .rewrite import Rewrite

Shape = tuple[int, ...]
Kind = tuple[Shape, ...] | None  # a value's shape in each sort of entry; None for a scalar

# The functions that `stage` statements name.
FUNCTIONS: dict[str, Callable[..., Sequence[torch.Tensor]]] = {}


class Stage(NamedTuple):
    graph: Graph | None  # None for a statement that Python runs, which is then the one it keeps
    takes: list[int]  # the nodes of the original graph that are its further arguments
    keeps: list[int]  # those that it returns, for later stages
    outputs: list[int]  # or else the outputs of the whole that it returns
    is_full_size: bool


def dims_of(node: Node) -> tuple[bool, list[int]]:
    """Whether an `along` keeps its dimensions, and which they are."""
    keeps, *dims = map(int, node.literal.split(","))
    return bool(keeps), dims


def size_of(node: Node, shape: Sequence[Any]) -> Any:
    if node.literal in ("numel", "ndim"):
        return math.prod(shape) if node.literal == "numel" else len(shape)
    if not -len(shape) <= int(node.literal) < len(shape):
        raise IndexError(f"shape[{node.literal}] is out of range for {len(shape)} dimensions")
    return shape[int(node.literal)]


def _reduced(node: Node, shape: Shape) -> Shape:
    (keeps, dims), rank = dims_of(node), max(len(shape), 1)
    for dim in dims:
        if not -rank <= dim < rank:
            raise IndexError(f"dim {dim} is out of range for {len(shape)} dimensions")
    gone = {dim % rank for dim in dims}
    if len(gone) < len(dims):
        raise RuntimeError(f"dim={tuple(dims)} names a dimension twice")
    return tuple(1 if d in gone else n for d, n in enumerate(shape) if keeps or d not in gone)


def _check_identities(graph: Graph, shapes: list[Any]) -> None:
    wholes = {i for node in graph.nodes if node.head != "along" for i in node.inputs}
    for index, node in enumerate(graph.nodes):
        own = graph.nodes[node.inputs[0]] if node.head == "along" else node
        if own.head in ("min", "max", "argmin", "argmax") and (shape := shapes[own.inputs[0]]):
            is_whole = index in wholes or index in graph.returns
            dims = dims_of(node)[1] if node.head == "along" else range(len(shape) * is_whole)
            if any(shape[dim] == 0 for dim in dims):
                raise RuntimeError(f"{own.head} is given no elements, and it has no identity")


def shapes_in(graph: Graph, given: dict[int, Shape]) -> list[Shape | None]:
    """Those of every node in one entry. Raises if they do not go together."""
    shapes: list[Any] = []
    for index, node in enumerate(graph.nodes):
        sources = [shapes[i] for i in node.shaping if shapes[i] is not None]
        if node.head in ROLES:
            shapes.append(given.get(graph.arguments.index(index)))
        elif node.head == "along":
            shapes.append(_reduced(node, shapes[graph.nodes[node.inputs[0]].inputs[0]]))
        elif node.head in ("unpack", "pack"):
            shapes.append(shapes[node.inputs[node.head == "unpack"]])
        elif len(set(sources)) > 1:
            shapes.append(tuple(torch.broadcast_shapes(*sources)))
        else:
            shapes.append(sources[0] if sources else None)
            if node.head == "size":
                size_of(node, shapes[node.inputs[0]] or ())
    _check_identities(graph, shapes)
    for argument, node_index in graph.writes.items():
        value, target = shapes[node_index], given.get(argument, ())
        if value is None or argument in graph.packable:
            continue
        if value != target and torch.broadcast_shapes(value, target) != target:
            raise RuntimeError(
                f"{graph.names[argument]} has shape {target}, and cannot be given {value}"
            )
    return shapes


def idle_reductions(
    graph: Graph, shapes: list[Shape | None], dtypes: Sequence[Any]
) -> frozenset[int]:
    """Those over dimensions of one element, such as a 1 by 1 filter's."""
    alongs = {i: graph.nodes[n.inputs[0]] for i, n in enumerate(graph.nodes) if n.head == "along"}
    return frozenset(
        index
        for index, reduction in alongs.items()
        if shapes[index] == shapes[reduction.inputs[0]]
        and getattr(dtypes[reduction.inputs[0]], "is_floating_point", False)
        and reduction.head in ("sum", "mean", "prod", "min", "max", "norm", "var")
    )


class _Cutter:
    def __init__(
        self, graph: Graph, kinds: list[Kind], dtypes: Sequence[Any], is_tracked: bool
    ) -> None:
        self.graph, self.nodes, self.kinds, self.dtypes = graph, graph.nodes, kinds, dtypes
        self.is_tracked = is_tracked
        self.kept: dict[int, Kind] = {}  # with the shape that is swept for each
        self.needs: list[set[tuple[Kind, bool]]] = [set() for _ in graph.nodes]

    def need(self, index: int, sweep: Kind, may_reduce: bool = False) -> None:
        """This value must be had in such a sweep."""
        self.needs[index].add((sweep, may_reduce))

    def fits(self, index: int, sweep: Kind, may_reduce: bool) -> bool:
        node = self.nodes[index]
        if node.reduces:
            return may_reduce and self.kinds[node.inputs[0]] == sweep
        is_free = node.head in ("widen", "assign")  # which only give a dtype
        return node.head not in STAGED and (is_free or self.kinds[index] in (None, sweep))

    def meet_needs(self) -> None:
        """Finds what must be kept. A node's needs all come from later ones."""
        for index, node in reversed(list(enumerate(self.nodes))):
            for need in self.needs[index] if node.inputs else ():
                if self.fits(index, *need):
                    for source in node.inputs:
                        self.need(source, *need)
                else:
                    self.keep(index)

    def keep(self, index: int) -> None:
        pending = [index]
        while pending and (index := pending.pop()) not in self.kept:
            node = self.nodes[index]
            at = node.inputs[0] if node.head == "along" else index
            own = self.nodes[at]
            self.kept[index] = sweep = self.kinds[own.inputs[0] if own.reduces else index]
            if node.head in (*TOTALS, "stage"):
                pending.append(node.inputs[0])
            elif node.head != "size":
                for source in own.inputs:
                    self.need(source, sweep)
                if self.is_tracked and self.graph.selects(at) and self.nodes[own.inputs[0]].inputs:
                    pending.append(own.inputs[0])  # see Note [Finding the maximum again]

    def cone(self, roots: Iterable[int], own: Sequence[int] = ()) -> set[int]:
        """What a call for these values computes or takes. It computes `own`, though kept."""
        found = set(roots)
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            if index in found and (index in own or index not in self.kept):
                is_along = node.head == "along"
                found.update(self.nodes[node.inputs[0]].inputs if is_along else node.inputs)
        return found

    def stage(self, keeps: list[int], outputs: list[int], writes: dict[int, int]) -> Stage:
        returns = [self.graph.returns[k] for k in outputs]
        cone, new = self.cone([*keeps, *returns, *writes.values()], keeps), Rewrite(self.graph)
        takes: list[int] = []
        wide: dict[int, int] = {}  # the arguments that hold narrow values in float32
        over: dict[str, list[str]] = {}

        def taken(index: int) -> int:
            takes.append(index)
            value = new.add("list" if self.kinds[index] else "scalar", literal=f"kept{index}")
            if not self.is_widened(index):
                return value
            wide[index] = value
            dtype = str(self.dtypes[index]).removeprefix("torch.")
            return new.add("assign", value, new.add("to", value, literal=dtype))

        def made(index: int) -> int:
            """Widened, as the engine too would not have rounded it."""
            node = self.nodes[index]
            if node.head == "along":
                keepdim, dims = dims_of(node)
                over.update({"dims": list(map(str, dims))} | ({"keepdim": []} if keepdim else {}))
                node = self.nodes[node.inputs[0]]
            if not node.inputs:
                return new.moved[index]
            inputs = [new.moved[i] for i in node.inputs]
            if node.reduces and self.is_widened(index):
                inputs[0] = wide.get(node.inputs[0]) or new.add("widen", inputs[0])
            value = new.add(node.head, *inputs, literal=node.literal)
            return new.add("widen", value) if self.is_widened(index) and not node.reduces else value

        def replace(index: int, node: Node) -> int | None:
            if index not in cone or (index in keeps and node.head == "along"):
                return 0  # nothing uses it
            return (
                taken(index) if index in self.kept and index not in keeps and node.inputs else None
            )

        new.copy(replace)
        results = [*map(made, keeps), *[new.moved[node] for node in returns]]
        graph = new.finish(results, [(new.moved[node], a) for a, node in writes.items()], over)
        return Stage(graph, takes, keeps, outputs, False)

    def is_widened(self, index: int) -> bool:
        dtype = self.dtypes[index]
        return dtype is not None and dtype.is_floating_point and dtype.itemsize < 4

    def keeping_stages(self) -> list[tuple[Stage, Kind]]:
        """Values that are ready together, and sweep one shape, share a call."""
        depths: dict[int, int] = {}
        together: dict[tuple[int, Any], list[int]] = {}
        for index in sorted(self.kept):
            node = self.nodes[index]
            sources = () if node.head == "size" else self.cone([index], [index]) - {index}
            depths[index] = 1 + max([depths.get(i, 0) for i in sources], default=0)
            key = index if node.head in STAGED else self.kept[index]
            together.setdefault((depths[index], key), []).append(index)
        stages: list[tuple[Stage, Kind]] = []
        for _, keeps in sorted(together.items(), key=lambda item: (item[0][0], item[1])):
            if self.nodes[keeps[0]].head in (*TOTALS, "size", "stage"):
                stages.append((Stage(None, [], keeps, [], False), None))
            else:
                stages.append((self.stage(keeps, [], {}), self.kept[keeps[0]]))
        return stages


def _elements(kind: Kind) -> int:
    return -1 if kind is None else sum(map(math.prod, kind))


def cut(
    graph: Graph, shapes: list[list[Shape | None]], dtypes: Sequence[Any], is_tracked: bool
) -> list[Stage]:
    """For entries with these shapes of the nodes, and dtypes where all entries agree on them."""
    kinds: list[Any] = [None if row[0] is None else row for row in zip(*shapes, strict=True)]
    targets = {a: kinds[graph.arguments[0 if a in graph.packable else a]] for a in graph.writes}
    returned = [kinds[node] for node in graph.returns]
    main = max([*targets.values(), *returned], key=_elements)
    outputs: dict[Kind, list[int]] = {main: []}
    writes: dict[Kind, dict[int, int]] = {main: {}}
    cutter = _Cutter(graph, kinds, dtypes, is_tracked)
    # Random numbers follow the order of a sweep, which is another in a reduction along dimensions.
    # So do 8-bit blocks.
    for index in reachable(
        graph.nodes, [i for i, n in enumerate(graph.nodes) if n.head == "along"]
    ):
        if graph.nodes[index].draws or graph.nodes[index].head == "unpack":
            cutter.keep(index)
    for k, (node, kind) in enumerate(zip(graph.returns, returned, strict=True)):
        outputs.setdefault(kind or main, []).append(k)
        cutter.need(node, kind or main, may_reduce=(kind or main) == main)
    for a, node in graph.writes.items():
        while (targets[a] or main) != main and graph.nodes[node].head == "assign":
            node = graph.nodes[node].inputs[0]  # the write converts it anyway
        writes.setdefault(targets[a] or main, {})[a] = node
        # Smaller tensors are written last, from values that were kept before anything was.
        cutter.need(node, main, True) if (targets[a] or main) == main else cutter.keep(node)
    cutter.meet_needs()

    stages = cutter.keeping_stages()
    stages += [(cutter.stage([], own, {}), kind) for kind, own in outputs.items() if kind != main]
    stages.append((cutter.stage([], outputs[main], writes.pop(main)), main))
    stages += [(cutter.stage([], [], own), kind) for kind, own in writes.items()]
    largest = max((kind for _, kind in stages), key=_elements)
    return [stage._replace(is_full_size=kind == largest and bool(kind)) for stage, kind in stages]
