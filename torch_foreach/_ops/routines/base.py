"""`Routine`: the ways into a kernel of csrc/routines, its registration, and its autograd node."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._core.arguments import rebuilt, tensor_lists, with_keys
from ..._core.explain import note_handover
from ..._core.native import native
from ..._core.private_torch import below_autograd, in_forward_mode, in_func_transform
from ..._core.route import fixed
from ..library import LIBRARY, delivered

Lists = Sequence[Sequence[Tensor]]
Runner = Callable[[Lists, Sequence[Any]], Sequence[Tensor]]


class Outline(NamedTuple):
    """What a derivative gets in place of a tensor that was not saved."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def _is_absent(tensors: Any) -> bool:
    return type(tensors) is tuple and not tensors


class Routine:
    """A subclass states its schema, PyTorch's form of it, and its derivative.

    Here an argument or result that is one tensor is a list of one.
    """

    arguments: ClassVar[str]  # as in a schema, tensors first
    returns: ClassVar[str] = "Tensor[]"
    differentiable: ClassVar[int] = 1  # this many lists, from the first, take gradients
    saves: ClassVar[tuple[str, ...]] = ()  # the lists that `backward` reads, and maybe "result"
    entrywise: ClassVar[bool] = True  # each result comes from the same entry of each list
    per_entry: ClassVar[tuple[int, ...]] = ()  # the options that have a value for each entry

    def reference(self, entries: Sequence[int], *arguments: Any) -> Iterator[Tensor]:
        """Yields these results from PyTorch's own ops."""
        raise NotImplementedError

    def backward(
        self, grads: list[Any], results: list[Any], wanted: list[bool], *arguments: Any
    ) -> Sequence[Any]:
        """For each differentiable list, its gradients; or None if they are not wanted."""
        raise NotImplementedError

    def __init__(self, name: str) -> None:
        self.name = name
        fields = [field.split() for field in self.arguments.split(", ")]
        self.names = tuple(field for kind, field in fields if kind.startswith("Tensor"))
        self._single = [kind == "Tensor" for kind, _ in fields[: len(self.names)]]
        self._defaults = [
            ast.literal_eval(field.partition("=")[2] or "None") for _, field in fields
        ]
        self._register()

    def __call__(self, lists: Sequence[Any], options: Sequence[Any], out: Any = None) -> Any:
        """The list API's way in. The lists may be any containers."""
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling and (out is None or (type(out) in (list, tuple) and out)):
            results = native.routine(self.name, self.names, tuple(lists), options, out or (), False)
            if results is not NotImplemented:
                return out or self._completed(results, lists, options)
        # One tensor, or an empty tuple that stands for no list, is matched with nothing.
        lists = list(lists)
        given = [k for k, x in enumerate(lists) if not self._single[k] and not _is_absent(x)]
        names = [self.names[k] for k in given]
        structure, flat = tensor_lists(self.name, names, [lists[k] for k in given])
        for k, tensors in zip(given, flat, strict=True):
            lists[k] = tensors
        results = tuple(with_keys(structure, self._run, lists, options))
        return delivered(
            self.name, results if self.returns == "Tensor" else rebuilt(structure, results), out
        )

    def _run(self, lists: Lists, options: Sequence[Any]) -> Sequence[Tensor]:
        if torch.compiler.is_dynamo_compiling() or native.is_observed():
            return self._operator(lists, [fixed(option) for option in options])
        return self._with_autograd(self._kernel, lists, options)

    def _kernel(self, lists: Lists, options: Sequence[Any]) -> Sequence[Tensor]:
        results = native.routine(self.name, self.names, tuple(lists), options, (), True)
        if results is NotImplemented:  # an option is of a type that only PyTorch takes
            return self._handed(lists, options, "its arguments are unusual")
        return self._completed(results, lists, options)

    def _completed(self, results: Any, lists: Lists, options: Sequence[Any]) -> tuple[Tensor, ...]:
        """Fills in what the kernel handed over; see Note [Routines hand over]."""
        if type(results) is tuple:
            return results
        entries = [entry for entry, result in enumerate(results) if result is None]
        found = self.reference(entries, *lists, *options)
        for entry in entries:
            try:
                results[entry] = next(found)
            except (RuntimeError, TypeError, IndexError, ValueError) as error:
                where = f"{self.names[0]}[{entry}]: " if self.entrywise else ""
                error.args = (f"foreach.{self.name}: {where}{error}",)
                raise
        return tuple(results)

    def _handed(self, lists: Lists, options: Sequence[Any], reason: str) -> Sequence[Tensor]:
        count = 1 if self.returns == "Tensor" else len(lists[self._single.index(False)])
        if self.entrywise and any(len(tensors) not in (0, count) for tensors in lists):
            lengths = dict(zip(self.names, map(len, lists), strict=True))
            raise RuntimeError(f"foreach.{self.name}: the lists differ in length: {lengths}")
        note_handover(self.name, count, reason)
        return self._completed([None] * count, lists, options)

    def _with_autograd(self, run: Runner, lists: Lists, options: Sequence[Any]) -> Sequence[Tensor]:
        if in_forward_mode() or in_func_transform():
            return self._handed(lists, options, "forward mode or a torch.func transform")
        inputs = list(chain(*lists[: self.differentiable]))
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in inputs):
            return run(lists, options)
        makes_complex = any(isinstance(x, torch.dtype) and x.is_complex for x in options)
        if makes_complex or any(
            x.is_complex() or x.layout != torch.strided or x.is_nested for x in chain(*lists)
        ):
            return self._handed(lists, options, "the gradient of a complex or sparse tensor")
        return _Node.apply((self, run, lists, options), *inputs)

    def _operator(self, lists: Lists, options: Sequence[Any]) -> Sequence[Tensor]:
        tensors = [x[0] if single else x for x, single in zip(lists, self._single, strict=True)]
        result = getattr(torch.ops.foreach, self.name).default(*tensors, *options)
        return [result] if self.returns == "Tensor" else result

    def _register(self) -> None:
        def unboxed(arguments: Sequence[Any]) -> tuple[Lists, Sequence[Any]]:
            pairs = zip(arguments, self._single, strict=False)
            options = [*arguments, *self._defaults[len(arguments) :]][len(self.names) :]
            return [[x] if single else x for x, single in pairs], options

        def kernel(run: Runner) -> Callable[..., Any]:
            def boxed(*arguments: Any) -> Any:
                lists, options = unboxed(arguments)
                results = run(tensor_lists(self.name, self.names, lists, self.names)[1], options)
                return results[0] if self.returns == "Tensor" else list(results)

            return boxed

        def redispatch(lists: Lists, options: Sequence[Any]) -> Sequence[Tensor]:
            with below_autograd():
                return self._operator(lists, options)

        def into(*arguments: Any, out: Any) -> None:
            self(*unboxed(arguments), [out] if self.returns == "Tensor" else out)

        name, tags = self.name, (torch.Tag.pt2_compliant_tag,)
        LIBRARY.define(f"{name}({self.arguments}) -> {self.returns}", tags=tags)
        # It is the fake kernel too, as the routine hands over meta tensors.
        LIBRARY.impl(name, kernel(self._kernel), "CompositeExplicitAutograd")
        LIBRARY.impl(name, kernel(functools.partial(self._with_autograd, redispatch)), "Autograd")
        for key in ("Batched", "FuncTorchDynamicLayerFrontMode"):
            LIBRARY.impl(
                name, kernel(functools.partial(self._handed, reason="a torch.func transform")), key
            )
        written = self.returns.replace("Tensor", "Tensor(a!)")
        LIBRARY.define(f"{name}.out({self.arguments}, *, {written} out) -> ()", tags=tags)
        LIBRARY.impl(f"{name}.out", into, "CompositeImplicitAutograd")


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Routine, Runner, Lists, Any], *inputs: Tensor) -> Any:
        routine, run, lists, options = call
        results = tuple(run(lists, options))
        ctx.routine, ctx.options = routine, options
        columns = dict(zip((*routine.names, "result"), (*lists, results), strict=True))
        ctx.columns = [
            len(column)
            if name in routine.saves
            else [Outline(x.shape, x.dtype, x.device) for x in column]
            for name, column in columns.items()
        ]
        ctx.save_for_backward(*chain(*(columns[name] for name in columns if name in routine.saves)))
        ctx.set_materialize_grads(False)
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(
            *(
                y
                for entry, y in enumerate(results)
                if not y.is_floating_point()
                or (routine.entrywise and not any(needs[entry :: len(results)]))
            )
        )
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        routine, saved = ctx.routine, iter(ctx.saved_tensors)
        *lists, results = (
            [next(saved) for _ in range(column)] if isinstance(column, int) else column
            for column in ctx.columns
        )
        if not routine.entrywise:
            return (None, *routine.backward(list(grads), results, [True], *lists, *ctx.options)[0])

        count, needs = len(grads), ctx.needs_input_grad[1:]
        entries = [entry for entry, grad in enumerate(grads) if grad is not None]

        def picked(column: Sequence[Any]) -> list[Any]:
            return [column[entry] for entry in entries] if column else []

        options = [picked(x) if k in routine.per_entry else x for k, x in enumerate(ctx.options)]
        wanted = [
            any(picked(needs[k * count : (k + 1) * count])) for k in range(routine.differentiable)
        ]
        found = routine.backward(
            picked(grads), picked(results), wanted, *map(picked, lists), *options
        )
        gradients: list[Tensor | None] = [None] * len(needs)
        for k, column in enumerate(found):
            for entry, gradient in zip(entries, column or (), strict=False):
                gradients[k * count + entry] = gradient
        return (None, *gradients)
