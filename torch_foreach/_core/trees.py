"""Takes nested containers apart, matches them with each other, and puts them together again.

PyTorch's pytree registry says how each class does so. Its `TreeSpec` is of no use here, as two
mappings must match in any order, and a list must match a tuple.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .private_torch import PYTREE_NODES, pytree_kind

MAPPINGS = (Mapping, torch.nn.ParameterDict)
_LEAVES = (Tensor, int, float, complex, str, bytes, type(None))


class Tree(NamedTuple):
    """A container without its leaves."""

    kind: Any  # its class in the registry
    context: Any  # what else the registry needs to make one
    keys: list[Any] | None  # if it is a mapping
    fields: list[str] | None  # its items as errors name them, if it is neither that nor a sequence
    branches: list["Tree | None"]  # None for a leaf
    size: int  # leaves, at any depth
    is_nested: bool
    is_tensors: bool  # every leaf is known to be one, which spares looking at them again

    @property
    def is_plain(self) -> bool:
        return self.kind is tuple and not self.is_nested


def plain(size: int, is_tensors: bool = True) -> Tree:
    """That of a flat list, whose results are a tuple."""
    return Tree(tuple, None, None, None, [None] * size, size, False, is_tensors)


def is_container(value: Any) -> bool:
    if isinstance(value, _LEAVES):
        return False
    if isinstance(value, (list, tuple, *MAPPINGS)) or pytree_kind(value) in PYTREE_NODES:
        return True
    return hasattr(value, "__iter__") and not hasattr(value, "shape")


def flatten(value: Any, opens: Callable[[Any], bool] = is_container) -> tuple[Tree, list[Any]]:
    """A container's tree and its leaves, None among them."""
    tree, leaves = _flatten(value, opens)
    is_flat_list = isinstance(value, (list, deque)) and not tree.is_nested
    return plain(tree.size, tree.is_tensors) if is_flat_list else tree, leaves


def _flatten(value: Any, opens: Callable[[Any], bool]) -> tuple[Tree, list[Any]]:
    keys, fields = list(value.keys()) if isinstance(value, MAPPINGS) else None, None
    if keys is not None and not _is_registered_by_key(value, keys):
        value = {key: value[key] for key in keys}
    elif pytree_kind(value) not in PYTREE_NODES:
        value = tuple(value)
    kind = pytree_kind(value)
    items, context = PYTREE_NODES[kind].flatten_fn(value)
    items = list(items)
    if keys is None and not isinstance(value, (list, tuple, deque)):
        fields = _fields(value, len(items))

    if all([isinstance(item, Tensor) for item in items]):
        size = len(items)
        return Tree(kind, context, keys, fields, [None] * size, size, False, True), items
    branches: list[Tree | None] = []
    leaves: list[Any] = []
    for item in items:
        branch, own = _flatten(item, opens) if opens(item) else (None, [item])
        branches.append(branch)
        leaves += own
    is_nested = any([branch is not None for branch in branches])
    return Tree(kind, context, keys, fields, branches, len(leaves), is_nested, False), leaves


def _is_registered_by_key(mapping: Any, keys: list[Any]) -> bool:
    """Whether pytree knows it as its values, in the order of its keys. Any other gives a dict."""
    if type(mapping) in (dict, OrderedDict, defaultdict):
        return True
    if pytree_kind(mapping) not in PYTREE_NODES:
        return False
    items = list(PYTREE_NODES[pytree_kind(mapping)].flatten_fn(mapping)[0])
    return len(items) == len(keys) and all([mapping[k] is items[at] for at, k in enumerate(keys)])


def _fields(value: Any, count: int) -> list[str]:
    with_keys = PYTREE_NODES[pytree_kind(value)].flatten_with_keys_fn
    if with_keys is None or torch.compiler.is_dynamo_compiling():
        return [f"[{at}]" for at in range(count)]
    return [str(key) for key, _ in with_keys(value)[0]]


def _shared_out(tree: Tree, leaves: Sequence[Any]) -> list[tuple[Tree | None, Sequence[Any]]]:
    """Each branch, with its own leaves."""
    parts, start = [], 0
    for branch in tree.branches:
        end = start + (1 if branch is None else branch.size)
        parts.append((branch, leaves[start:end]))
        start = end
    return parts


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    if tree.is_nested:
        parts = _shared_out(tree, leaves)
        leaves = [own[0] if branch is None else unflatten(branch, own) for branch, own in parts]
    return PYTREE_NODES[tree.kind].unflatten_fn(leaves, tree.context)


def _step(tree: Tree, at: int) -> str:
    if tree.keys is not None:
        return f"[{tree.keys[at]!r}]"
    if isinstance(tree.context, type) and hasattr(tree.context, "_fields"):  # a named tuple
        return f".{tree.context._fields[at]}"
    return f"[{at}]" if tree.fields is None else tree.fields[at]


def path(tree: Tree, leaf: int) -> str:
    """The whole key of a leaf, such as "['encoder'][0].weight"."""
    at, (branch, own) = next(
        pair for pair in enumerate(_shared_out(tree, range(tree.size))) if leaf in pair[1][1]
    )
    return _step(tree, at) + ("" if branch is None else path(branch, leaf - own[0]))


def matched(
    op: str, names: tuple[str, str], tree: Tree, leaves: Sequence[Any], like: Tree
) -> list[Any]:
    """The leaves in the order of `like`'s. Errors call the two containers by `names`."""
    both_have_keys = all([t.keys is not None or t.fields is not None for t in (tree, like)])
    if tree.is_nested or like.is_nested or both_have_keys:
        return _matched(op, names, tree, leaves, like)
    check_lengths(op, names, tree.size, like.size)
    return list(leaves)


def check_lengths(op: str, names: tuple[str, str], own: int, wanted: int) -> None:
    if own != wanted:
        raise RuntimeError(
            f"foreach.{op}: {names[0]} has {own} entries, but {names[1]} has {wanted}"
        )


def _matched(
    op: str, names: tuple[str, str], tree: Tree | None, leaves: Sequence[Any], like: Tree
) -> list[Any]:
    if tree is None and leaves[0] is None:
        return [None] * like.size
    if tree is None or _sort(tree) != _sort(like):
        found = f"one {type(leaves[0]).__name__}" if tree is None else _sort(tree)
        raise TypeError(f"foreach.{op}: {names[0]} is {found}, but {names[1]} is {_sort(like)}")
    if tree.fields is not None and (tree.kind, tree.context) != (like.kind, like.context):
        raise TypeError(f"foreach.{op}: {names[0]} has other fields than {names[1]}")
    order = _order(op, names, tree, like)
    if not tree.is_nested and not like.is_nested:
        return list(leaves) if isinstance(order, range) else [leaves[at] for at in order]

    parts, found_leaves = _shared_out(tree, leaves), []
    for at, wanted in enumerate(like.branches):
        branch, own = parts[order[at]]
        if wanted is None:  # a container here is a bad leaf, unless its entry is skipped
            found_leaves.append(own[0] if branch is None else unflatten(branch, own))
        else:
            step = _step(like, at)
            found_leaves += _matched(op, (names[0] + step, names[1] + step), branch, own, wanted)
    return found_leaves


def _sort(tree: Tree) -> str:
    if tree.fields is not None:
        return f"a {tree.kind.__name__}"
    return "a sequence" if tree.keys is None else "a mapping"


def _order(op: str, names: tuple[str, str], tree: Tree, like: Tree) -> Sequence[int]:
    """Where `tree` has each of `like`'s items."""
    if tree.keys is None or like.keys is None or tree.keys == like.keys:
        check_lengths(op, names, len(tree.branches), len(like.branches))
        return range(len(like.branches))
    places = {key: at for at, key in enumerate(tree.keys)}
    for key in like.keys:
        if key not in places:
            raise KeyError(f"foreach.{op}: {names[0]} lacks the key {key!r}")
    if len(places) != len(like.keys):
        extra = [key for key in places if key not in like.keys]
        raise KeyError(f"foreach.{op}: {names[0]} has the key {extra[0]!r}, which {names[1]} lacks")
    return [places[key] for key in like.keys]
