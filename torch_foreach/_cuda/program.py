"""Lowers a graph to typed steps and passes, as in Note [Passes] in csrc/plan/lower.cpp."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._graph import NUMBERS, Graph, Node
from .._table import OPS, REDUCTION
from .dtypes import NUMBER_DTYPES, Place, Signature, Typed, compute_type, infer, wide_type

# Ops whose one parameter is a factor of this operand.
_SCALED_OPERAND = {"add": 1, "sub": 1, "addcmul": 1, "addcdiv": 1, "exp": 0}
_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


class Step(NamedTuple):
    """A row of the op table, with its inputs in one dtype, or one of these:

    argument  the argument numbered `literal`
    constant  the number `literal`
    cast      its input, converted
    spread    its scalar input, in every element
    noise     uniform values in [0, 1), from an integer key
    """

    op: str
    inputs: tuple[int, ...]
    dtype: torch.dtype
    place: Place
    stage: int  # how many passes must finish before its value is known
    literal: Any = None

    @property
    def reduces(self) -> bool:
        return self.op in OPS and OPS[self.op].kind == REDUCTION


class Sink(NamedTuple):
    step: int
    dtype: torch.dtype  # the step's value is converted as it is stored
    argument: int | None  # None for an output


@dataclass(frozen=True, eq=False)
class Pass:
    steps: list[Step]  # those of the whole program; the other fields index them
    scalars: list[int]  # that it reads, the host's first
    elements: list[int]  # that it computes, in order
    reductions: list[int]
    sinks: list[Sink]


@dataclass(frozen=True, eq=False)
class Program:
    steps: list[Step]
    passes: list[Pass]
    sinks: list[Sink]  # outputs first


@functools.cache
def lower(graph: Graph, signature: Signature, default_dtype: torch.dtype) -> Program | None:
    """None where the loop must decide. Promotion depends on the default dtype, so it is a key."""
    try:
        return _Lowering(graph, signature).program()
    except (RuntimeError, TypeError):
        return None


class _Lowering:
    def __init__(self, graph: Graph, signature: Signature) -> None:
        self.graph, self.signature, self.types = graph, signature, infer(graph, signature)
        self.steps: list[Step] = []
        self.known: dict[str, int] = {}  # by repr, which tells -0.0 from 0.0
        self.values: list[int] = []  # a step for each node
        for index, node in enumerate(graph.nodes):
            self.values.append(self.node(index, node))

    def program(self) -> Program:
        sinks = [Sink(self.values[n], self.types[n].dtype, None) for n in self.graph.returns]
        sinks += [self.write(self.values[n], a) for a, n in self.graph.writes.items()]
        live = self.needed(sink.step for sink in sinks)
        reductions = [i for i in live if self.steps[i].reduces]
        swept = [sink for sink in sinks if self.steps[sink.step].place == Place.ELEMENTS]
        stages = [self.steps[i].stage for i in reductions]
        count = max(stages + [self.steps[sink.step].stage + 1 for sink in swept], default=0)
        passes = [
            self.one_pass(
                [i for i in reductions if self.steps[i].stage == stage],
                swept if stage == count else [],
            )
            for stage in range(1, count + 1)
        ]
        return Program(self.steps, passes, sinks)

    def one_pass(self, reductions: list[int], sinks: list[Sink]) -> Pass:
        operands = [i for r in reductions for i in self.steps[r].inputs]
        needed = self.needed([*operands, *(sink.step for sink in sinks)], Place.ELEMENTS)
        at = {place: [i for i in needed if self.steps[i].place == place] for place in Place}
        scalars = at[Place.HOST] + at[Place.DEVICE]
        return Pass(self.steps, scalars, at[Place.ELEMENTS], reductions, sinks)

    def needed(self, roots: Iterable[int], through: Place = Place.HOST) -> list[int]:
        """The roots and their inputs, and so on through steps in this place or a later one."""
        found = set(roots)
        for index in reversed(range(len(self.steps))):
            if index in found and self.steps[index].place >= through:
                found.update(self.steps[index].inputs)
        return sorted(found)

    def write(self, value: int, argument: int) -> Sink:
        dtype, place, _ = self.signature[argument]
        step = self.steps[value]
        if place == Place.ELEMENTS and step.op == "cast" and step.dtype == dtype:
            value = step.inputs[0]
        return Sink(self.spread(value) if place == Place.ELEMENTS else value, dtype, argument)

    def node(self, index: int, node: Node) -> int:
        dtype = self.types[index].dtype
        if index in self.graph.arguments:
            argument = self.graph.arguments.index(index)
            return self.add(
                Step("argument", (), dtype, self.signature[argument].place, 0, argument)
            )
        if node.head in NUMBERS:
            return self.constant(node.number)
        inputs = [self.values[i] for i in node.inputs]
        if node.head in OPS:
            return (self.reduce if node.reduces else self.apply)(node, inputs, self.types[index])
        value = inputs[0]
        match node.head:
            case "highest" | "lowest":
                of = self.types[node.inputs[0]].dtype
                limit = torch.finfo(of).max if of.is_floating_point else 0
                return self.constant(limit if node.head == "highest" else -limit)
            case "noise":
                return self.noise(value)
            case "dither" if compute_type(dtype) != dtype and self.is_swept(value):
                return self.dither(value, inputs[1], dtype)
            case "like" if self.is_swept(inputs[1]):
                return self.spread(self.cast(value, dtype))
            case "widen":
                return value
            case "assign" if dtype.is_floating_point and self.steps[value].dtype.is_floating_point:
                return value
        return self.cast(value, dtype)

    def apply(self, node: Node, inputs: list[int], typed: Typed) -> int:
        name, count = node.head, OPS[node.head].operands
        is_swept, common = any(map(self.is_swept, inputs)), typed.common
        is_float = common.is_floating_point
        compute = torch.float64 if is_float and not is_swept else compute_type(common)
        if name == "pow" and is_float and (exponent := self.steps[inputs[1]]).op == "constant":
            name = _POWERS.get(exponent.literal, name)
            inputs = inputs[: OPS[name].operands]
        elif name == "bitwise_not" and common == torch.bool:
            name = "logical_not"
        elif name == "mul" and not self.is_swept(inputs[0]):
            inputs = inputs[::-1]  # list ops take the list first
        inputs = [
            i if name == "where" and k == 0 else self.cast(i, compute) for k, i in enumerate(inputs)
        ]

        # PyTorch takes a parameter as a number, and the host must not wait for one from the device.
        for parameter in (self.steps[i] for i in inputs[count:]):
            if parameter.op == "constant" or (is_swept and parameter.place == Place.HOST):
                continue
            if name not in _SCALED_OPERAND:
                raise NotImplementedError
            k = _SCALED_OPERAND[name]
            inputs[k] = self.emit("mul", [inputs[k], inputs[count]], compute)
            inputs[count] = self.cast(self.constant(1), compute)
        return self.emit(name, inputs, compute if typed.dtype.is_floating_point else typed.dtype)

    def reduce(self, node: Node, inputs: list[int], typed: Typed) -> int:
        count = OPS[node.head].operands
        operands, parameters = inputs[:count], inputs[count:]
        if not all(map(self.is_swept, operands)) or any(self.steps[i].place for i in parameters):
            raise NotImplementedError
        inputs = [self.cast(i, compute_type(typed.common)) for i in operands] + parameters
        dtype = wide_type(typed.dtype) if typed.dtype.is_floating_point else typed.dtype
        stage = 1 + max(self.steps[i].stage for i in inputs)
        return self.add(Step(node.head, tuple(inputs), dtype, Place.DEVICE, stage))

    def dither(self, value: int, key: int, dtype: torch.dtype) -> int:
        info = torch.finfo(dtype)
        grid = [self.constant(x) for x in (info.eps, info.eps * info.smallest_normal)]
        inputs = [self.cast(i, torch.float32) for i in (value, self.noise(key), *grid)]
        return self.cast(self.emit("round_stochastic", inputs, torch.float32), dtype)

    def noise(self, key: int) -> int:
        return self.emit("noise", [self.cast(key, torch.int64)], torch.float32, Place.ELEMENTS)

    def spread(self, value: int) -> int:
        if self.is_swept(value):
            return value
        return self.emit("spread", [value], self.steps[value].dtype, Place.ELEMENTS)

    def cast(self, value: int, dtype: torch.dtype) -> int:
        step = self.steps[value]
        if step.dtype == dtype:
            return value
        if step.op == "constant":
            number = torch.tensor(step.literal, dtype=step.dtype, device="cpu").to(dtype).item()
            return self.add(step._replace(dtype=dtype, literal=number))
        return self.emit("cast", [value], dtype)

    def constant(self, number: bool | int | float) -> int:
        return self.add(Step("constant", (), NUMBER_DTYPES[type(number)], Place.HOST, 0, number))

    def is_swept(self, value: int) -> bool:
        return self.steps[value].place == Place.ELEMENTS

    def emit(
        self, op: str, inputs: list[int], dtype: torch.dtype, place: Place = Place.HOST
    ) -> int:
        place = max(place, *(self.steps[i].place for i in inputs))
        stage = max(self.steps[i].stage for i in inputs)
        return self.add(Step(op, tuple(inputs), dtype, place, stage))

    def add(self, step: Step) -> int:
        index = self.known.setdefault(repr(step), len(self.steps))
        if index == len(self.steps):
            self.steps.append(step)
        return index
