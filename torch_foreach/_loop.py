"""Runs a graph entry by entry with PyTorch's own ops: the meaning that the kernels reproduce."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from . import _reference
from ._arguments import entry_count
from ._graph import NUMBERS, Graph, Node
from ._private_torch import has_values, in_forward_mode, in_func_transform, is_fake, memory_of
from ._table import OPS

# Note [Graphs in order]
# A graph reads everything before it writes, but a plain function sees its own write to one argument
# through any other on the same memory. So the trace of a user's function keeps each read on its
# side of each write, and an entry whose tensors share memory stores as it goes. These are those.
IN_ORDER: set[Graph] = set()

_REHEARSED: set[tuple[Any, ...]] = set()
_STAND_INS: dict[Any, Any] = {torch.bool: True, torch.int64: 1, torch.int32: 1}
_STAND_INS |= {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}


def _number(value: Any) -> Any:
    """A tensor's one value, or any of its kind when only dtypes and shapes are wanted."""
    if not isinstance(value, Tensor):
        return _STAND_INS.get(type(value), value)
    return value.item() if has_values(value) else _STAND_INS.get(value.dtype, 1.0)


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if type(value) is float else None)


def entry_of(forms: str, values: Sequence[Any], entry: int) -> list[Any]:
    def pick(form: str, value: Any) -> Any:
        item = value[entry] if form in "LM" or (form in "TW" and value.dim() == 1) else value
        return _number(item) if form in "WNM" else item

    return [pick(form, value) for form, value in zip(forms, values, strict=True)]


def _inputs(node: Node, values: list[Any]) -> list[Any]:
    """An op's inputs, with its parameters as numbers, which is how PyTorch takes them."""
    count = OPS[node.head].operands
    return [values[i] if k < count else _number(values[i]) for k, i in enumerate(node.inputs)]


def _scaled(node: Node, values: list[Any]) -> Tensor | None:
    """An op whose parameter is a tensor that must not be read as a number: it has a gradient, or
    a value for each member of a batch."""
    op = OPS[node.head]
    *operands, factor = (values[i] for i in node.inputs)
    if not isinstance(factor, Tensor) or op.name not in ("add", "sub", "addcmul", "addcdiv", "exp"):
        return None
    if not factor.requires_grad and not in_func_transform() and not in_forward_mode():
        return None
    dtype = _reference.elementwise(op.name, *operands, 1).dtype
    k = 1 if op.operands > 1 else 0
    operands[k] = factor * operands[k]
    return _reference.elementwise(op.name, *operands, 1).to(dtype)


def _noise(key: Any, like: Tensor) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(_number(key)) if has_values(like) else None
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device=like.device)


def _evaluate_node(graph: Graph, node: Node, values: list[Any]) -> Any:
    if node.head in NUMBERS:
        return node.number
    if node.reduces:
        keepdim = "keepdim" in graph.attributes
        return _reference.reduction(
            node.head, *_inputs(node, values), dims=graph.dims, keepdim=keepdim
        )
    if node.head == "sign" and graph.name.rstrip("_") != "sign":  # a trace has one op for both
        x = values[node.inputs[0]]
        if isinstance(x, Tensor) and x.is_complex():
            return x.sgn()
    if node.head in OPS:
        scaled = _scaled(node, values)
        return (
            _reference.elementwise(node.head, *_inputs(node, values)) if scaled is None else scaled
        )
    value, other = values[node.inputs[0]], _tensor(values[node.inputs[-1]])
    match node.head:
        case "to":
            return other.to(getattr(torch, node.literal))
        case "widen":
            return other.float() if other.is_floating_point() and other.itemsize < 4 else value
        case "highest" | "lowest":
            is_float = other.is_floating_point() or other.is_complex()
            limit = torch.finfo(other.dtype).max if is_float else 0
            return limit if node.head == "highest" else -limit
        case "noise":
            return _noise(value, other)
        case "dither" if (
            other.is_floating_point() and other.itemsize < 4 and not value.requires_grad
        ):
            info, noise = torch.finfo(other.dtype), _noise(values[node.inputs[1]], value)
            inputs = value.float(), noise, info.eps, info.smallest_normal * info.eps
            return _reference.elementwise("round_stochastic", *inputs).to(other.dtype)
        case "like" if not isinstance(value, Tensor):
            return torch.full_like(other, value)
        case "like" if value.shape != other.shape:
            shape = torch.broadcast_shapes(value.shape, other.shape)
            return value.to(other.device, other.dtype).expand(shape).clone()
        case "like":
            return value.to(other.device, other.dtype)
        case "assign" if not torch.can_cast(_tensor(value).dtype, other.dtype):
            raise RuntimeError(
                f"the result is {_tensor(value).dtype}, which cannot be cast to {other.dtype}"
            )
    return _tensor(value).to(other.dtype)


def _write_directly(graph: Graph, arguments: list[Any]) -> bool:
    """Runs a lone in-place op as one, which spares a temporary and suits sparse tensors."""
    steps = graph.nodes[len(graph.arguments) :]
    if list(graph.writes) != [0] or graph.returns or graph.arguments[-1] >= len(arguments):
        return False
    heads = [node.head for node in steps]
    if heads[-2:] == ["like", "assign"] and set(heads[:-2]) <= {"int"}:
        source = steps[0].number if len(steps) == 3 else arguments[steps[0].inputs[0]]
        if isinstance(source, Tensor) and (source.dim() or graph.name == "copy_"):
            arguments[0].copy_(source)
        else:
            arguments[0].zero_() if len(steps) == 3 and source == 0 else arguments[0].fill_(source)
        return True
    if len(steps) != 2 or heads[0] not in OPS or steps[0].inputs[0] != 0:
        return False
    if _scaled(steps[0], arguments) is not None:
        return False
    return _reference.in_place(heads[0], *_inputs(steps[0], arguments))


def _stores(graph: Graph) -> dict[int, int]:
    """For each node that is an argument, writes one or reads the write back, that argument."""
    stores = {node: argument for argument, node in enumerate(graph.arguments)}
    for index, (head, inputs, _) in enumerate(graph.nodes):
        if head == "assign" and inputs[1] in stores:
            stores[index] = stores[inputs[1]]
        elif head == "as" and inputs[0] in stores and graph.nodes[inputs[0]].head == "assign":
            stores[index] = stores[inputs[0]]
    return stores


def tensors_share_memory(row: Sequence[Any]) -> bool:
    memories = [memory_of(x) for x in row if isinstance(x, Tensor)]
    return len(set(memories)) < len(memories)


def _evaluate_in_order(graph: Graph, arguments: list[Any]) -> list[Tensor]:
    """See Note [Graphs in order]. It reads copies, which no later write can change."""
    stores = _stores(graph)
    values: list[Any] = [None] * len(graph.nodes)

    def load(nodes: Sequence[int]) -> None:
        for node in stores.keys() & nodes:
            value = arguments[stores[node]]
            values[node] = value.clone() if isinstance(value, Tensor) else value

    for index, node in enumerate(graph.nodes):
        if index not in stores or node.head == "assign":
            load(node.inputs)
            values[index] = _evaluate_node(graph, node, values)
            if index in stores:
                arguments[stores[index]].copy_(values[index])
    load(graph.returns)
    return [_tensor(values[node]).clone() for node in graph.returns]


def evaluate(graph: Graph, arguments: list[Any]) -> list[Tensor]:
    """Runs one entry, writes included, and returns its outputs."""
    if _write_directly(graph, arguments):
        return []
    given = dict(zip(graph.arguments, arguments, strict=True))
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
        # Autograd must not save what is about to be overwritten.
        given |= {
            graph.arguments[a]: arguments[a].clone() for a in graph.writes.keys() & graph.read
        }
    values: list[Any] = []
    for index, node in enumerate(graph.nodes):
        values.append(given[index] if index in given else _evaluate_node(graph, node, values))

    taken = list(arguments)

    def fresh(node: int) -> Tensor:
        value = _tensor(values[node])
        if "format" in graph.attributes:
            value = value.clone(memory_format=getattr(torch, graph.attributes["format"][0]))
        elif any(value is other for other in taken):
            value = value.clone()
        taken.append(value)
        return value

    outputs = [fresh(node) for node in graph.returns]
    for argument, value in [(a, fresh(node)) for a, node in graph.writes.items()]:
        if graph.role(argument) == "out" and arguments[argument].shape != value.shape:
            arguments[argument].resize_(value.shape)
        arguments[argument].copy_(value)
    return outputs


def run_entry(graph: Graph, arguments: list[Any], entry: int) -> list[Tensor]:
    if (
        not graph.returns
        and "out" not in map(graph.role, graph.writes)
        and any(map(is_fake, arguments))
    ):
        return []  # a tracer has nothing to learn from a call that only writes
    try:
        if graph in IN_ORDER and tensors_share_memory(arguments):
            return _evaluate_in_order(graph, arguments)
        return evaluate(graph, arguments)
    except (RuntimeError, TypeError, IndexError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (f"foreach.{graph.name}: entry {entry}: {error.args[0]}", *error.args[1:])
        raise


def loop(
    graph: Graph, forms: str, values: Sequence[Any], entries: Sequence[int] | None = None
) -> list[Sequence[Tensor]]:
    entries = range(entry_count(forms, values)) if entries is None else entries
    rows = [run_entry(graph, entry_of(forms, values, entry), entry) for entry in entries]
    return [[row[k] for row in rows] for k in range(len(graph.returns))]


def _miniature(value: Any, shape: tuple[int, ...]) -> Any:
    if not isinstance(value, Tensor):
        return value
    ones = torch.ones(shape, dtype=value.dtype, device=value.device)
    if value.layout == torch.strided:
        return ones
    blocked = value.layout in (torch.sparse_bsr, torch.sparse_bsc)
    return ones.to_sparse(layout=value.layout, blocksize=(1, 1) if blocked else None)


def is_rehearsable(x: Tensor) -> bool:
    return has_values(x) and not x.is_nested and not x.is_mkldnn


def rehearse(graph: Graph, arguments: list[Any], entry: int) -> None:
    """Runs the entry on tiny tensors, so that what PyTorch refuses is refused now."""
    if not all(is_rehearsable(x) for x in arguments if isinstance(x, Tensor)):
        return
    shapes = _shrunk([getattr(x, "shape", ()) for x in arguments])
    kinds = tuple(
        (x.dtype, x.layout, x.device, shape) if isinstance(x, Tensor) else type(x)
        for x, shape in zip(arguments, shapes, strict=True)
    )
    if (graph, kinds) not in _REHEARSED:
        run_entry(graph, list(map(_miniature, arguments, shapes)), entry)
        _REHEARSED.add((graph, kinds))


def _shrunk(shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The smallest shapes that are empty, and that broadcast, just where these do."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    sizes = [sorted({0, 1, *column}) for column in columns]
    return [
        tuple(sizes[len(shape) - 1 - dim].index(size) for dim, size in enumerate(shape))
        for shape in shapes
    ]


def with_scalars_read(graph: Graph, forms: str, values: Sequence[Any]) -> list[Any]:
    """Copies scalars that are tensors, so that no write can change them during the call."""

    def read(argument: int, form: str, value: Any) -> Any:
        if form in "TW":
            return value.clone()
        is_scalars = (
            form == "L" and graph.role(argument) == "scalar" and argument not in graph.writes
        )
        return [item.clone() for item in value] if is_scalars else value

    return [read(a, *pair) for a, pair in enumerate(zip(forms, values, strict=True))]
