"""From an optimiser's groups to the arguments of its fused update."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.native import native
from .._core.private_torch import version_of
from . import _mending, _rounding, _safe_state, _shares, _sparse, _storage
from ._formats import COUNT, LOW, MASTER_BITS, MASTER_DTYPE, PACKED_KEYS, PARTS, part_for
from ._options import Group, plain
from ._reading import DRAWING_PARTS, MARKED, STATE_KEYS, learn
from ._rounding import ENTRIES

if TYPE_CHECKING:
    from ._base import FusedOptimizer

# The lists and scalars for one call of `Rule.update`. Its first lists are `param`, `grad`, `ema`
# and the master bits.
Batch = tuple[tuple[Any, ...], dict[str, Any]]
Job = tuple[Any, Batch]  # with the update to call


class Pending(NamedTuple):
    """What collecting leaves for the step to finish, or to undo."""

    added: list[tuple[Tensor, str, int | None]]  # new state, with its parameter's version
    rows: dict[int, list[_sparse.Rows]]  # by the identity of what stands for the parameter


WHOLE = "whole.group"  # in a part of a group
_PLAIN = frozenset((float, int, bool, type(None), *MARKED))  # far quicker than `isinstance`
_MOST_READINGS = 64
_NAMES = "option.names"  # so that a reading fits no group with further options


def jobs_of(optimizer: "FusedOptimizer", groups: list[Group], pending: Pending) -> list[Job]:
    """For the parameters of these groups that have a gradient. It makes any missing state."""
    jobs = (_jobs_by_rule if optimizer.other_rules else _jobs)(optimizer, groups, pending)
    if pending.added and not is_dynamo_compiling():  # DeepSpeed shows it one group at a time
        _shares.check(optimizer, optimizer.param_groups)
    return jobs


def _jobs_by_rule(optimizer: "FusedOptimizer", groups: list[Group], pending: Pending) -> list[Job]:
    parts: dict[str | None, dict[Any, Group]] = {}
    places: dict[str | None, dict[Any, list[int]]] = {}
    members = [(at, param) for at, group in enumerate(groups) for param in group["params"]]
    for place, (at, param) in enumerate(members):
        if param.grad is not None:
            name, key = (
                optimizer.rule_for(param, groups[at].get(WHOLE, groups[at])),
                (at, param.dtype),
            )
            if key not in parts.setdefault(name, {}):
                parts[name][key] = {k: x for k, x in groups[at].items() if k != WHOLE} | {
                    "params": []
                }
            parts[name][key]["params"].append(param)
            places.setdefault(name, {}).setdefault(key, []).append(place)
    jobs = []
    for name, own in parts.items():
        with optimizer._using(name):
            found = _jobs(optimizer, list(own.values()), pending)
        jobs += renumbered(found, [place for each in places[name].values() for place in each])
    return jobs


def _jobs(optimizer: "FusedOptimizer", groups: list[Group], pending: Pending) -> list[Job]:
    batches = None if is_dynamo_compiling() else _collect(optimizer, groups)
    if batches is None and not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # or no later step could write new state
            batches = _collect_slowly(optimizer, groups, pending)
    elif batches is None:
        batches = _collect_slowly(optimizer, groups, pending)
    update = optimizer._rule.update
    return [(update, batch) for batch in batches]


def renumbered(jobs: list[Job], places: list[int]) -> list[Job]:
    """For jobs of some of the parameters, so that each draws the random bits of its own place."""
    for _, (_, options) in jobs:
        if ENTRIES in options:
            options[ENTRIES] = [places[at] for at in options[ENTRIES]]
    return jobs


def has_totals(optimizer: "FusedOptimizer", groups: list[Group]) -> bool:
    """Whether a step of these groups would take a total over the list."""
    for group in groups:
        # One parameter for each rule.
        chosen = (
            {optimizer.rule_for(x, group): x for x in group["params"]}
            if optimizer.other_rules
            else {}
        )
        for name, own in (
            {k: group | {"params": [x]} for k, x in chosen.items()} or {None: group}
        ).items():
            with optimizer._using(name):
                if _safe_state.graph_of(optimizer, own).has_totals:
                    return True
    return False


def part_of(batch: Batch, entries: list[int]) -> Batch:
    def pick(value: Any) -> Any:
        return [value[at] for at in entries] if isinstance(value, (list, tuple)) else value

    return tuple([pick(x) for x in batch[0]]), {key: pick(x) for key, x in batch[1].items()}


def _options(optimizer: "FusedOptimizer", group: Group) -> Group:
    """The update's keywords for one group, as far as they follow from the group alone."""
    keywords, options = optimizer._rule.keywords, optimizer.options(group.get(WHOLE, group))
    for key, value in options.items():
        if type(value) not in _PLAIN:
            is_vector = isinstance(value, Tensor) and value.dim()
            options[key] = value.reshape(()) if is_vector else plain(value)
    if "maximize" not in keywords and group.get("maximize"):
        options["grad.negated"] = True
    if packed := _storage.packed_keys(optimizer, group):
        options[PACKED_KEYS] = " ".join(packed)
    return options


def _flattened(optimizer: "FusedOptimizer", group: Group, dtypes: list[torch.dtype]) -> Group:
    """All that `native.collect` needs to know about these parts of a group."""
    options = _options(optimizer, group)
    if "first" in optimizer._rule.keywords:
        options.setdefault("first", 0)
    if drawing := [str(x) for x in dtypes if _rounding.applies(optimizer, group, x)]:
        options |= _rounding.options_for(optimizer, group)
        options |= {ENTRIES: None, DRAWING_PARTS: " ".join(drawing)}
    if (bits := optimizer._keyword(group, "master_bits")) is not None:
        options[MASTER_BITS] = f"{bits:d}"
    keys = _storage.keys_of(optimizer, group, mastered=False)
    return options | {STATE_KEYS: " ".join(keys)}


def _collect(optimizer: "FusedOptimizer", groups: list[Group]) -> list[Batch] | None:
    """One native call for all groups, which joins those that run the same graph. None for rare
    cases: new or old-style state, complex or sparse tensors, a list as an option."""
    kind = optimizer.rounding, optimizer.seed, optimizer.master_bits, optimizer.state_dtype
    readings = optimizer._readings.setdefault(kind, [])
    while optimizer._reads_plainly:
        found = native.collect(optimizer.state, groups, readings)
        if not isinstance(found, tuple):
            return found
        group, dtype = found[0], PARTS[found[1]]
        _mend(optimizer)
        is_seeded = "rounding_seed" not in group and _rounding.seed_for(optimizer, group)
        if is_seeded and _rounding.applies(optimizer, group, dtype):
            break  # its seed is yet to be computed
        read = functools.partial(_flattened, optimizer, dtypes=[dtype])
        reading = learn(optimizer._rule, group, dtype, read)
        if reading is None or len(readings) == _MOST_READINGS:
            optimizer._reads_plainly = False
        else:
            readings.append(reading)
    return _collect_flattened(optimizer, groups)


def _mend(optimizer: "FusedOptimizer") -> None:
    """When no reading fits, the optimiser may have been loaded, or its parameters converted."""
    _mending.mend_all(optimizer)
    _mending.fold_master_bits(optimizer)


def _collect_flattened(optimizer: "FusedOptimizer", given: list[Group]) -> list[Batch] | None:
    """A subclass may compute its options in any way, so the engine gets the results as groups."""
    groups, readings = [], optimizer._readings.setdefault(optimizer._active[0], [])
    dtypes = optimizer._readings.setdefault(PARTS, [PARTS[0]])  # those that have been met
    for group in given:
        options = _flattened(optimizer, group, dtypes)
        groups.append(options | {"params": group["params"], _NAMES: " ".join(options)})
    while isinstance(found := native.collect(optimizer.state, groups, readings), tuple):
        group, dtype = found[0], PARTS[found[1]]
        _mend(optimizer)
        if dtype not in dtypes:
            dtypes.append(dtype)
            return _collect_flattened(optimizer, given)
        reading = learn(
            optimizer._rule, group, dtype, lambda g: {key: g[key] for key in g[_NAMES].split()}
        )
        if reading is None:
            return None
        readings[:] = [*readings[-len(PARTS) * len(groups) - _MOST_READINGS :], reading]
    return found


def _collect_slowly(
    optimizer: "FusedOptimizer", groups: list[Group], pending: Pending
) -> list[Batch]:
    batches, offset = [], 0
    zeros = _storage.zeros_for(optimizer, groups, lambda param: param.grad is not None)
    for group in groups:
        options = _options(optimizer, group)
        for entries in _runs(group["params"]):
            own, param = dict(options), group["params"][entries[0]]
            if _rounding.applies(optimizer, group, param.dtype):
                own |= _rounding.options_for(optimizer, group)
                own[ENTRIES] = [offset + at for at in entries]
            dtype = _storage.master_dtype(optimizer, param, group)
            batches.append(_batch(optimizer, group, entries, dtype, own, zeros, pending))
        offset += len(group["params"])
    return batches


def _runs(params: list[Tensor]) -> list[list[int]]:
    """The places of those with a gradient, for each call. One whose gradient is sparse goes alone:
    it steps on copies of its rows, which would hide any memory that it shares with another."""
    runs: dict[tuple[int, torch.dtype], list[int]] = {}
    turn = 0
    for at, param in enumerate(params):
        if param.grad is not None:
            is_sparse = param.grad.layout != torch.strided
            runs.setdefault((turn + is_sparse, part_for(param.dtype)), []).append(at)
            turn += 2 * is_sparse
    return list(runs.values())


def _batch(
    optimizer: "FusedOptimizer",
    group: Group,
    entries: list[int],
    master_dtype: torch.dtype | None,
    options: Group,
    zeros: _storage.Zeros,
    pending: Pending,
) -> Batch:
    rule, mastered = optimizer._rule, master_dtype is not None
    keys = _storage.keys_of(optimizer, group, mastered)
    rows = [_row(optimizer, group, at, keys, zeros, pending) for at in entries]
    first, params, grads, *columns = [[row[k] for row in rows] for k in range(len(rows[0]))]
    state = dict(zip(keys, columns, strict=True))
    lists = (params, grads, None, *[state.pop(key, None) for key in (LOW, *rule.tensors)])
    if "first" in rule.keywords and "first" not in options:
        options["first"] = first
    if mastered:
        options[MASTER_BITS] = "24" if optimizer._keyword(group, "master_bits") == 24 else "32"
        options[MASTER_DTYPE] = master_dtype
    return lists, options | state


def _row(
    optimizer: "FusedOptimizer",
    group: Group,
    index: int,
    keys: tuple[str, ...],
    zeros: _storage.Zeros,
    pending: Pending,
) -> list[Any]:
    """Whether a parameter's state is new; the parameter, its gradient and its state."""
    name, param = type(optimizer).__name__, group["params"][index]
    grad = param.grad
    if grad.layout != torch.strided:
        refuse_sparse(optimizer, index)
    if param.is_complex() and not optimizer._takes_complex:
        raise RuntimeError(f"foreach.{name}: {name} does not support complex parameters")
    state = optimizer.state[param] if keys else {}
    label = f"foreach.{name}: params[{index}]"
    ruled = [key for key in keys if key not in (COUNT, LOW)]
    missing = [key for key in ruled if state.get(key) is None]
    lost = [key for key in missing if key not in optimizer._optional_state]
    if lost and len(missing) < len(ruled):
        raise RuntimeError(
            f"foreach.{name}: the state of params[{index}] lacks {lost[0]!r}; "
            "to start it afresh, clear all of it"
        )
    for key in keys:
        if state.get(key) is None:
            entry = param, key, version_of(param)
            state[key] = _storage.new_state(optimizer, key, param, group, zeros)
            pending.added.append(entry)
        elif not isinstance(state[key], Tensor):
            state[key] = optimizer.initial_state(key, param, group).fill_(state[key])
    _mending.mend(label, param, state)
    if LOW in keys and state[LOW].dtype != _storage.low_dtype(optimizer, group):
        raise RuntimeError(
            f"foreach.{name}: master_bits has changed since params[{index}] got its state; "
            "to convert it, call load_state_dict(state_dict())"
        )
    tensors = [param, *[state[key] for key in keys]]
    rows: list[_sparse.Rows] = []
    if grad.layout != torch.strided:
        grad, tensors, rows = _densely(optimizer, group, label, grad, tensors)
    tensors = [as_real(x) for x in (tensors[0], grad.resolve_conj(), *tensors[1:])]
    if rows:
        pending.rows[id(tensors[0])] = rows
    return [1 if missing else 0, *tensors]


def _densely(
    optimizer: "FusedOptimizer",
    group: Group,
    label: str,
    grad: Tensor,
    tensors: list[Tensor],
) -> tuple[Tensor, list[Tensor], list[_sparse.Rows]]:
    """A sparse gradient, the parameter and its state: just the touched rows, if those will do."""
    grad = grad.to_sparse()
    _sparse.check(grad, label)
    if torch.is_grad_enabled() or not grad.dim() or not optimizer.steps_rows(group):
        return _sparse.made_dense(grad), tensors, []
    if not all(_sparse.has_rows(x, grad) for x in tensors if x.dim()):
        if not optimizer._equals_dense_step:
            raise RuntimeError(
                f"{label} has state, such as 8-bit blocks, that spans its sparse rows"
            )
        return _sparse.made_dense(grad), tensors, []
    indices, values = _sparse.merged(grad)
    rows = {at: _sparse.rows_of(x, indices) for at, x in enumerate(tensors) if x.dim()}
    copies = [rows[at].copies if at in rows else x for at, x in enumerate(tensors)]
    return values, copies, list(rows.values())


def refuse_sparse(optimizer: "FusedOptimizer", index: int) -> None:
    if not optimizer.accepts_sparse:
        name = type(optimizer).__name__
        raise RuntimeError(
            f"foreach.{name}: params[{index}] has a sparse gradient, "
            f"and {name} does not support sparse gradients"
        )


def stored_gradients(groups: list[Group]) -> list[Tensor]:
    return [x for group in groups for p in group["params"] if (x := p.grad) is not None]


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x
