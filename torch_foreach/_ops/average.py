"""`average`: the weighted mean of several models."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from .._core import trees
from .._core.arguments import Structure, lasting, rebuilt, tensor_lists, with_keys
from .._core.private_torch import in_func_transform
from .._tracing.fuse import kernel
from .api import FUNCTIONS
from .library import delivered
from .types import Results, Tensors
from .weights import is_weight

_MODELS_IN_A_PASS = 30  # each takes two of a program's arguments
_MODELS_WITH_GRADIENTS = 4  # and twice as many with each derivative


@kernel
def _average(like: Any, carried: Any, *models: Any, keep: Any, **shares: Any) -> Any:
    total: Any = None if carried is None else carried * keep
    for x, share in zip(models, shares.values(), strict=True):
        term = share * x.emit("widen", x)
        total = term if total is None else total + term
    return total if like is None else total.to(like.dtype)


@kernel
def _average_(total: Any, model: Any, *, keep: Any, share: Any) -> None:
    total.copy_(total * keep + share * model.emit("widen", model))


class _Mean:
    """Its tensors are in dicts, by their place among the leaves of the first model."""

    def __init__(self, learns_shares: bool) -> None:
        self._learns_shares = learns_shares
        self._first, self._tree = "", trees.plain(0)
        self._shapes: dict[int, torch.Size] = {}
        self._dtypes: dict[int, torch.dtype] | None = None  # of the entries that are averaged
        self._copies: dict[int, Tensor] = {}  # of those that are not
        self._totals: dict[int, Tensor] | None = None

    def entries(self, label: str, model: Any) -> dict[int, Tensor]:
        """Checks a model against the earlier ones."""
        if not trees.is_container(model):
            raise TypeError(f"foreach.average: {label} must be a list of tensors, or a state dict")
        tree, leaves = trees.flatten(model)
        if self._first:
            leaves = trees.matched("average", (label, self._first), tree, leaves, self._tree)
        if not self._first or (self._tree.is_plain and not tree.is_nested and not tree.is_plain):
            self._first, self._tree = label, tree
        entries = dict(enumerate(leaves))
        if not tree.is_tensors:
            entries = {at: x for at, x in entries.items() if x is not None}
        for at, x in entries.items():
            if not isinstance(x, Tensor):
                raise TypeError(
                    f"foreach.average: {label}{trees.path(self._tree, at)} must be a tensor, "
                    f"not {type(x).__name__}"
                )
            if x.shape != self._shapes.setdefault(at, x.shape):
                raise RuntimeError(
                    f"foreach.average: {label}{trees.path(self._tree, at)} has shape "
                    f"{tuple(x.shape)}, but the first model's has {tuple(self._shapes[at])}"
                )
        return entries

    def check_out(self, out: Any) -> None:
        """Finds the usual faults of `out` before the models have been used up."""
        structure, (outs,) = tensor_lists("average", ["out"], [out])
        tree, leaves = trees.flatten(rebuilt(structure, outs))
        outs = trees.matched("average", ("out", self._first), tree, leaves, self._tree)
        for at, shape in self._shapes.items():
            x, label = outs[at], "foreach.average: out"
            if isinstance(x, Tensor) and x.numel() and x.shape != shape:
                raise RuntimeError(
                    f"{label}{trees.path(self._tree, at)} has shape {tuple(x.shape)}, "
                    f"but the result has {tuple(shape)}"
                )
            if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    f"{label}{trees.path(self._tree, at)} requires grad; "
                    "use torch.no_grad(), or fe.weights(model)"
                )

    def is_tracked(self, models: Iterable[dict[int, Tensor]]) -> bool:
        return torch.is_grad_enabled() and (
            self._learns_shares or any([x.requires_grad for own in models for x in own.values()])
        )

    def count(self, model: dict[int, Tensor]) -> None:
        """Notes a model whose weight is not 0. Its None entries are the result's."""
        if self._dtypes is None:
            self._dtypes = {at: x.dtype for at, x in model.items() if is_weight(x)}
            self._copies = {at: x.clone() for at, x in model.items() if at not in self._dtypes}
        elif len(model) < self._tree.size:
            self._dtypes = {at: dtype for at, dtype in self._dtypes.items() if at in model}
            self._copies = {at: x for at, x in self._copies.items() if at in model}

    def muted(self, model: dict[int, Tensor]) -> dict[int, Tensor]:
        """A model of weight 0 in a form that adds nothing, and yet leaves the gradients right."""
        finite = FUNCTIONS["nan_to_num"](list(model.values()), 0.0, 0.0, 0.0)
        return dict(zip(model, finite, strict=True))

    def is_complete(self, model: dict[int, Tensor]) -> bool:
        return len(model) == self._tree.size or all([at in model for at in self._dtypes or ()])

    def add(
        self, terms: list[tuple[dict[int, Tensor], Any]], keep: float = 1.0, like: Any = None
    ) -> None:
        """`total = keep * total + sum(share * model)`, in the dtypes of `like` if given."""
        places = list(self._dtypes or ())
        models = [[model[at] for at in places] for model, _ in terms]
        totals = None if self._totals is None else [self._totals[at] for at in places]
        like = None if like is None else [like[at] for at in places]
        structure = Structure(self._tree, places)
        in_place = totals and len(terms) == 1 and like is None and not in_func_transform()
        if in_place and not self.is_tracked([self._totals or {}, terms[0][0]]):
            with_keys(structure, _average_, totals, models[0], keep=keep, share=terms[0][1])
        else:
            shares = {f"share{m}": share for m, (_, share) in enumerate(terms)}
            totals = with_keys(structure, _average, like, totals, *models, keep=keep, **shares)
        self._totals = dict(zip(places, totals or (), strict=True))

    def result(self, is_rounded: bool) -> Any:
        totals, dtypes = self._totals or {}, self._dtypes or {}
        if not is_rounded:  # one at a time, so that each sum is freed before the next is rounded
            totals = {at: totals.pop(at).to(dtype) for at, dtype in dtypes.items()}
        found = self._copies | totals
        return trees.unflatten(self._tree, [found.get(at) for at in range(self._tree.size)])


def _shares(names: Sequence[Any] | None, weights: Any) -> tuple[list[Any], list[bool]]:
    """Each weight over the sum of all, as tensors if any needs a gradient; and which are not 0."""
    if isinstance(weights, trees.MAPPINGS):
        like = trees.flatten(dict.fromkeys(range(len(weights)) if names is None else names))[0]
        weights = trees.matched("average", ("weights", "models"), *trees.flatten(weights), like)
    given = list(weights)
    if names is not None and len(given) != len(names):
        raise ValueError(f"foreach.average: got {len(names)} models and {len(given)} weights")
    numbers = [float(w.detach() if isinstance(w, Tensor) else w) for w in given]
    total = math.fsum(numbers)
    if total == 0 or not math.isfinite(total):
        raise ValueError(f"foreach.average: the weights add up to {total}")
    counts = [number != 0 for number in numbers]
    if not any([isinstance(w, Tensor) and w.requires_grad for w in given]):
        return [number / total for number in numbers], counts
    wide = [torch.as_tensor(w, dtype=torch.float64, device="cpu").reshape(()) for w in given]
    stacked = torch.stack(wide)
    return list(stacked / stacked.sum()), counts


def _of_collection(models: dict[Any, Any], weights: Any) -> Any:
    """Many models in each pass."""
    if not models:
        raise ValueError("foreach.average: got 0 models")
    shares, counts = _shares(list(models), [1.0] * len(models) if weights is None else weights)
    mean = _Mean(isinstance(shares[0], Tensor))
    entries = [mean.entries(f"models[{name!r}]", model) for name, model in models.items()]
    is_tracked, terms = mean.is_tracked(entries), []
    for model, share, is_counted in zip(entries, shares, counts, strict=True):
        if is_counted:
            mean.count(model)
            terms.append((model, share))
        elif is_tracked:
            terms.append((mean.muted(model), share))
    step = _MODELS_WITH_GRADIENTS if is_tracked else _MODELS_IN_A_PASS
    terms = [term for term in terms if mean.is_complete(term[0])]  # a muted one may not be
    for start in range(0, len(terms), step):
        is_last = start + step >= len(terms)
        mean.add(terms[start : start + step], like=entries[counts.index(True)] if is_last else None)
    return mean.result(is_rounded=True)


def _of_iterator(models: Iterator[Any], weights: Any, out: Any) -> Any:
    """A pass for each model, which is let go before the next is asked for."""
    shares, counts = ([], []) if weights is None else _shares(None, weights)
    mean = _Mean(bool(shares) and isinstance(shares[0], Tensor))
    seen, muted = 0, []
    for model in models:  # not through `enumerate` or `zip`, which hold on to their last item
        if weights is not None and seen == len(shares):
            raise ValueError(f"foreach.average: got more models than the {seen} weights")
        entries = mean.entries(f"models[{seen}]", model)
        if seen == 0 and out is not None:  # now, and not after the last model
            mean.check_out(out)
        if weights is None:  # a running mean, as the count is not known
            mean.count(entries)
            mean.add([(entries, 1 / (seen + 1))], keep=seen / (seen + 1))
        elif counts[seen]:
            mean.count(entries)
            mean.add([(entries, shares[seen])])
        elif mean.is_tracked([entries]):
            muted.append((mean.muted(entries), shares[seen]))
        seen += 1
        del model, entries
    if seen == 0 or seen < len(shares):
        raise ValueError(f"foreach.average: got {seen} models and {len(shares)} weights")
    for term in muted:
        if mean.is_complete(term[0]):
            mean.add([term])
    return mean.result(is_rounded=False)


def average(
    models: Iterable[Tensors] | Mapping[Any, Tensors],
    weights: Iterable[SupportsFloat] | Mapping[Any, SupportsFloat] | None = None,
    *,
    out: Tensors | None = None,
) -> Results:
    """The weighted mean of several state dicts, or other containers of tensors.

    Integer and bool entries are copied from the first model whose weight is not 0.

    Args:
        models: An iterator is read one model at a time, so only that one and the sum are held.
        weights: They are divided by their sum, and equal by default. A mapping goes by the keys of
            `models`, or else by index. A model of weight 0 has no effect, even if it holds NaN.
        out: Tensors to write the mean to, such as `fe.weights(model)`. It may be one of the models.

    >>> fe.average([{"w": torch.zeros(2)}, {"w": torch.ones(2)}], weights=[1, 3])
    {'w': tensor([0.7500, 0.7500])}
    """
    out = lasting(out)
    if isinstance(models, Sized):
        named = dict(models) if isinstance(models, Mapping) else dict(enumerate(models))
        return delivered("average", _of_collection(named, weights), out)
    return delivered("average", _of_iterator(iter(models), weights, out), out)
